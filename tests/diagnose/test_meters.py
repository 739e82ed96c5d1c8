"""What a meter counts, on a thread and in a worker."""

import pytest
from diagnose_kit import slow, train

import stoker
from stoker.runtime import statistics
from stoker.runtime.chunk import Chunk, Rows, new_tags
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


def test_a_wait_for_another_stage_is_not_the_readers_cost():
    with stoker.range(20).map(slow).shuffle(4).loader(executor="threads", workers=1) as loader:
        stages = {stage.name.partition("(")[0]: stage for stage in train(loader).stages}
    assert stages["shuffle"].seconds < stages["map"].seconds / 2


def test_an_operator_that_was_brief_still_shows_a_long_wait(monkeypatch):
    now, cpu = [0.0], [0.0]
    monkeypatch.setattr(statistics, "perf_counter", lambda: now[0])
    monkeypatch.setattr(statistics, "thread_time", lambda: cpu[0])

    def work(computing, waiting):
        now[0] += computing + waiting
        cpu[0] += computing
        return Chunk(Rows([b"x"], 10), new_tags(1, 0, 0, 0))

    meter = statistics.Meter()
    for computing, waiting in [(1e-5, 0)] * 100 + [(0, 1)] * 50:
        meter.measure(work, computing, waiting)
    totals = meter.read()
    assert (totals.rows, totals.weighed_bytes / totals.weighed_rows) == (150, 10)
    assert totals.seconds == pytest.approx(50.001)
    assert totals.cpu_seconds == pytest.approx(0.001, abs=0.0005)
