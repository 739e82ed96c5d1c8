import pytest


@pytest.fixture(params=["memory", "disk"])
def path(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None
