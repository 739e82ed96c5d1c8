"""The same promises on CUDA, ROCm, XPU and MPS. Each test skips where there is no such device."""

import numpy as np
import pytest
import torch
from devices_kit import assert_same, pictures

import stoker
from stoker import transforms as T

ROWS = np.arange(64 * 65536, dtype=np.float32).reshape(64, 65536)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA or ROCm device")


@pytest.fixture(params=["cuda", "xpu", "mps"])
def accelerator(request):
    if not getattr(torch, request.param).is_available():
        pytest.skip(f"needs a device of the type {request.param}")
    return request.param


@pytest.mark.parametrize("placement", ["host", "device", "auto"])
def test_batches_arrive_with_the_hosts_values_and_draws(accelerator, placement):
    host = pictures(40).map(T.Cast("float32", True)).map(T.RandomResizedCrop(8)).map(T.Normalize(0.5, 0.2)).batch(8)
    got = list(host.to_device(accelerator, placement=placement).loader())
    assert {leaf.device.type for batch in got for leaf in batch.values()} == {accelerator}
    assert_same(got, list(host.loader()), 1e-2)  # A GPU may multiply matrices in fewer bits.


@needs_cuda
def test_a_slow_step_on_a_stream_of_its_own_reads_every_batch_intact():
    def slowly_doubled(batch):
        torch.cuda._sleep(2_000_000)
        return batch * 2

    dataset, results = stoker.from_arrays(ROWS).batch(2).map(slowly_doubled, device_ok=True).to_device("cuda"), []
    with torch.cuda.stream(torch.cuda.Stream()):
        for number, batch in enumerate(dataset):
            torch.cuda._sleep(20_000_000 * (number % 2))
            results.append(batch + 0)
    torch.cuda.synchronize()
    assert_same(torch.cat(results), 2 * ROWS)


@needs_cuda
def test_a_tensor_that_a_map_has_made_on_the_gpu_is_waited_for():
    def late(n):
        torch.cuda._sleep(2_000_000)
        return torch.full((65536,), n, device="cuda")

    dataset = stoker.range(16).map(late, executor="threads").map(lambda x: x * 2, device_ok=True).to_device("cuda")
    assert [batch.unique().item() for batch in dataset] == list(range(0, 32, 2))


@needs_cuda
def test_workers_run_while_cuda_is_live_in_the_parent():
    live = torch.ones(1, device="cuda")
    dataset = stoker.range(64).map(lambda n: np.full(4, n, np.float32)).batch(8).to_device("cuda")
    with dataset.loader(executor="processes", workers=2) as loader:
        assert torch.cat([batch[:, 0] * live for batch in loader]).tolist() == list(range(64))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA or ROCm devices")
def test_a_name_with_no_number_is_the_current_device():
    with torch.cuda.device(1):
        assert {batch.device.index for batch in stoker.range(8).batch(2).to_device("cuda")} == {1}
