"""Random pipelines give what a naive interpreter gives, however they run and wherever they are resumed."""

import itertools
import warnings
from random import Random

import pytest
from naive import interpret, outcome, plain
from programs import blocks, build, loader_of, number, random_program, random_settings, through_json

from stoker.plan.tree import why_no_random_access
from stoker.runtime.chunk_sizer import ChunkSizer
from stoker.runtime.tuner import Choice, Tuner
from stoker.system import limits


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("programs"))


def programs(block, count):
    return ((random_program(random), random) for random in map(Random, range(1000 * block, 1000 * block + count)))


@pytest.mark.parametrize("block", blocks(0))
def test_every_executor_worker_count_and_chunk_size(block, folder):
    grid = [("inline", None), (None, None), ("threads", 1), ("threads", 2), ("threads", 5)]
    for program, _ in programs(block, 16):
        dataset, expected = build(program, folder), outcome(interpret(program))
        for (executor, workers), chunk_rows in itertools.product(grid, [None, 1, 3, 64]):
            with loader_of(dataset, executor=executor, workers=workers, chunk_rows=chunk_rows) as loader:
                assert outcome(loader) == expected, (program, executor, workers, chunk_rows)


@pytest.mark.parametrize("block", blocks(0))
def test_worker_processes(block, folder):
    for program, _ in programs(block, 16):
        dataset, expected = build(program, folder), outcome(interpret(program))
        for workers, chunk_rows in [(1, None), (3, 1), (2, 5)]:
            with loader_of(dataset, executor="processes", workers=workers, chunk_rows=chunk_rows) as loader:
                assert outcome(loader) == expected, (program, workers, chunk_rows)


@pytest.mark.parametrize("block", blocks(60))
def test_tasks_that_stop_after_every_row(block, folder, monkeypatch):
    """As they do where rows turn out much slower or larger than those before."""
    monkeypatch.setattr(ChunkSizer, "_set_most_bytes", lambda sizer: setattr(sizer, "most_bytes", 1))
    for program, _ in programs(block, 40):
        dataset, expected = build(program, folder), outcome(interpret(program))
        for executor in ("threads", "processes"):
            with loader_of(dataset, executor=executor, workers=2, chunk_rows=9) as loader:
                assert outcome(loader) == expected, (program, executor)


@pytest.mark.parametrize("block", blocks(50))
def test_a_tuner_that_changes_its_mind_at_every_chunk(block, folder, monkeypatch):
    whims, ran = Random(block), set()

    def observe(tuner, cost):
        bounds = tuner.bounds
        ran.add((cost.remote, min(tuner.choice.width, 2)))
        if bounds.most_processes and not tuner.refusal and whims.random() < 0.4:
            tuner.choice = Choice(whims.randint(1, bounds.most_processes), processes=True)
        else:
            tuner.choice = Choice(whims.randint(bounds.least_threads, min(bounds.most_threads, 4)))
        tuner.deepening = whims.choice([1, 2, 8])

    def resize(sizer, cost, **_):
        sizer.rows = sizer.row_multiple * whims.choice([1, 1, 2, 3, 9])

    monkeypatch.setattr(Tuner, "observe", observe)
    monkeypatch.setattr(ChunkSizer, "observe", resize)
    monkeypatch.setattr(limits, "cores", lambda: 3)
    for program, _ in programs(block, 25):
        with loader_of(build(program, folder)) as loader:
            for epoch in range(2):
                loader.set_epoch(epoch)
                assert outcome(loader) == outcome(interpret(program, epoch)), (program, epoch)
    assert ran >= {(False, 0), (False, 1), (False, 2), (True, 1), (True, 2)}


@pytest.mark.parametrize("block", blocks(10))
def test_later_epochs_and_a_tight_budget(block, folder):
    for program, random in programs(block, 50):
        settings = random_settings(random)
        memory = 70_000_000 if settings["executor"] == "processes" else 100_000  # The first holds a worker or two.
        with loader_of(build(program, folder), memory=memory, **settings) as loader:
            for epoch in (0, 1, 7):
                loader.set_epoch(epoch)
                assert outcome(loader) == outcome(interpret(program, epoch)), (program, epoch)


@pytest.mark.parametrize("block", blocks(20))
def test_resuming_at_every_position(block, folder):
    for program, random in programs(block, 16):
        dataset, expected = build(program, folder), outcome(interpret(program, 1))
        with loader_of(dataset, **random_settings(random)) as loader:
            loader.set_epoch(1)
            states = [loader.state_dict()]
            outcome(states.append(loader.state_dict()) for _ in loader)
        for position, state in enumerate(states):
            with loader_of(dataset, **random_settings(random)) as loader:
                loader.load_state_dict(through_json(state))
                assert outcome(loader) == expected[position:], (program, position)


@pytest.mark.parametrize("block", blocks(30))
def test_resuming_again_and_again(block, folder):
    for program, random in programs(block, 30):
        dataset, expected = build(program, folder), outcome(interpret(program))
        seen, state = [], None
        while True:
            with loader_of(dataset, **random_settings(random)) as loader:
                if state:
                    loader.load_state_dict(state)
                wanted = random.randint(1, 4)
                part = outcome(itertools.islice(loader, wanted))
                state = through_json(loader.state_dict())
            seen += part
            if len(part) < wanted or len(seen) >= len(expected):
                break
        assert seen == expected, program


@pytest.mark.parametrize("block", blocks(40))
def test_the_look_family_agrees_with_iteration(block, folder):
    indexed = 0
    for program, _ in programs(block, 80):
        try:
            expected = [plain(element) for element in interpret(program)]
        except ArithmeticError:
            continue
        dataset = build(program, folder)
        assert dataset.count() == len(expected), program
        if expected:
            assert plain(dataset.peek()) == expected[0], program
        if why_no_random_access(dataset._node) is None:
            indexed += 1
            assert [plain(dataset[i]) for i in range(len(expected))] == expected, program
        assert dataset.explain().startswith(repr(dataset).removeprefix("<stoker.Dataset ")[:-1])
    assert indexed > 8


@pytest.mark.parametrize("block", blocks(60))
def test_previews_and_inner_passes_on_one_rank_change_no_epoch(block, folder):
    def look(dataset, random):
        other = random.choice([dataset.take(2), dataset.map(number), dataset.map(number).batch(3), dataset.shard(2, 0)])
        outcome(itertools.islice(other, random.choice([1, 3, None])))

    for program, random in programs(block, 20):
        with warnings.catch_warnings(action="ignore"):  # Some of these ranks must read everything.
            dataset, twin = (build(program, folder).distribute(1, 2) for _ in range(2))
        with twin.loader() as loader:
            expected = [loader.set_epoch(epoch) or outcome(loader) for epoch in range(3)]
        if any(element[:1] == ("error",) for epoch in expected for element in epoch if isinstance(element, tuple)):
            continue  # A pass that fails early does not count.
        for source in dataset, loader_of(dataset, **random_settings(random)):
            for epoch in expected:
                look(dataset, random)
                if len(epoch) > 4:
                    outcome(itertools.islice(source, 3))
                seen, inner = [], random.randrange(1, len(epoch) + 2)
                for step, element in enumerate(source):
                    seen.append(plain(element))
                    if step == inner:
                        outcome(itertools.islice(source, random.choice([2, None])))
                        look(dataset, random)
                assert seen == epoch, program
