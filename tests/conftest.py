import os
from pathlib import Path

import psutil
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Keeps indexes out of the user's real cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("STOKER_CACHE_DIR", str(folder))
    return folder


@pytest.fixture(scope="session")
def samples():
    if not os.environ.get("STOKER_SAMPLES"):
        pytest.skip("STOKER_SAMPLES does not name a folder of real files")
    return Path(os.environ["STOKER_SAMPLES"])


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="session")
def lacking():
    """Skips a test for what this machine lacks. Where everything should be there, as in CI, it fails instead."""
    return pytest.fail if os.environ.get("STOKER_TEST_EVERYTHING") else pytest.skip


@pytest.fixture(scope="session")
def loopback_only(lacking):
    """For tests of cloud clients and clusters, which may try outside addresses on their own."""
    if [name for name, interface in psutil.net_if_stats().items() if interface.isup] != ["lo"]:
        lacking("needs a network namespace with only loopback; tests/loopback-only makes one with unshare and ip")
