"""What a meter counts, on a thread and in a worker."""

import pytest

import stoker
from stoker.runtime.statistics import waited_for_storage


def fetch(number):
    waited_for_storage(0.5, 1000, requests=2)
    return number


@pytest.mark.parametrize("executor", ["inline", "threads", "processes"])
def test_a_wait_for_storage_counts_towards_the_step_that_waited(executor):
    with stoker.range(10).map(abs).map(fetch).loader(executor=executor, workers=1) as loader:
        assert list(loader) == list(range(10))
        meters = {owner.label(): meter.read() for owner, meter in loader._resources.statistics.meters.items()}
    waited = meters["map(fetch)"]
    assert (waited.storage_seconds, waited.storage_bytes, waited.requests) == (5, 10_000, 20)
    assert meters["map(abs)"].storage_bytes == 0
