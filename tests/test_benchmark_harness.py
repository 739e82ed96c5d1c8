"""The benchmark harness prints its table, and refuses to compare contenders whose data differ."""

import functools
import importlib
import sys
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the harness reads /proc")


@pytest.fixture
def benchmarks(monkeypatch):
    """The folder is not installed. Spawned processes inherit the path."""
    monkeypatch.syspath_prepend(Path(__file__).parent.parent)
    importlib.import_module("benchmarks.__main__")
    return sys.modules["benchmarks"]


def multiples(job, factor):
    from benchmarks.contract import Variant

    return [Variant(name, lambda: [np.arange(job.rows) * factor]) for name in ("one way", "another")]


def race(benchmarks, folder, factor):
    contenders = (
        benchmarks.contract.Contender("Stoker", functools.partial(multiples, factor=1), "subject"),
        benchmarks.contract.Contender("rival", functools.partial(multiples, factor=factor)),
    )
    workload = benchmarks.throughput.Throughput("toy", 10, 10, contenders, must=1, goal=2)
    return workload.measure(benchmarks.contract.Options(folder, rounds=2))


def test_the_warm_up_is_not_scored(benchmarks, tmp_path):
    scores = race(benchmarks, tmp_path, factor=1)
    assert [[epoch.rows for epoch in score.epochs] for score in scores] == [[10, 10], [10, 10]]


def test_a_contender_with_other_data_fails_the_run(benchmarks, tmp_path):
    with pytest.raises(benchmarks.contract.BenchmarkError, match="Stoker and rival differ in values"):
        race(benchmarks, tmp_path, factor=2)


@pytest.mark.parametrize(
    ("x", "y", "ordered", "difference"),
    [
        ([1, 2, 3], [4, 5, 6], True, None),
        ([3, 2, 1], [6, 5, 4], False, None),
        ([3, 2, 1], [6, 5, 4], True, "order"),
        ([3, 2, 1], [4, 5, 6], False, "values"),
        ([1, 1, 3], [4, 4, 6], False, "values"),
        ([1, 2], [4, 5], False, "rows"),
        ([1.0, 2.0, 3.0], [4, 5, 6], True, "layout"),
    ],
)
def test_digests_tell_data_apart(benchmarks, x, y, ordered, difference):
    digests = {
        "a": benchmarks.digest.digest([{"x": np.array([1, 2, 3]), "y": np.array([4, 5, 6])}], ordered=True),
        "b": benchmarks.digest.digest([{"y": np.array(y), "x": np.array(x)}], ordered=ordered),
    }
    if difference is None:
        benchmarks.digest.require_same(digests)
    else:
        with pytest.raises(benchmarks.contract.BenchmarkError, match=f"differ in {difference}"):
            benchmarks.digest.require_same(digests)


def test_the_command_prints_a_row_for_each_workload(benchmarks, tmp_path, capsys):
    names = ["shuffled", "tiny", "footprint"]
    benchmarks.__main__.main([*names, "--only", "stoker", "--scale", "0.001", "--rounds", "1", "--data", str(tmp_path)])
    out = capsys.readouterr().out
    table = [line.strip("| ").split(" | ") for line in out.splitlines() if line.startswith("|")]
    assert [row[0] for row in table[2:]] == [f"`{name}`" for name in names]
    assert {len(row) for row in table} == {8}
    assert "A trial at scale 0.001" in out
