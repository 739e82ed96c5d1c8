import os
from pathlib import Path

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
