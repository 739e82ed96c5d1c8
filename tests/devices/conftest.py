import pytest


@pytest.fixture
def gpu(monkeypatch):
    from slow_gpu import SlowGpu

    return SlowGpu(monkeypatch)


@pytest.fixture(params=["torch", "jax", "slow gpu"])
def device(request):
    if request.param == "jax":
        import jax

        return jax.local_devices(backend="cpu")[0]
    if request.param == "slow gpu":
        request.getfixturevalue("gpu")
        return "cuda"
    return "cpu"
