"""`to_torch` under Accelerate and the Trainer, on two ranks: each sample comes once, and a run resumes exactly."""

import copy
from collections import Counter
from itertools import islice

import pytest
import torch
from accelerate_kit import accelerator, in_step, numbers, prepared, sample, trainer
from planner.ranks.rank_kit import write_files
from torch.utils.data import DataLoader, IterableDataset

import stoker

both_ways = pytest.mark.parametrize("dispatch", [None, False], ids=["dispatched", "sharded"])


@pytest.fixture(params=["positions", "stream"])
def source(request, tmp_path):
    """22 rows, which fill no last step. By file, one rank would get twice as many as the other."""
    return 22 if request.param == "positions" else write_files(tmp_path, [7, 8, 7])


def epochs_of(rows, count):
    with rows.loader() as loader:
        return [list(loader) for _ in range(count)]


def in_order(ranks):
    """The rows of each step, rank after rank."""
    return [row for step in zip(*ranks, strict=True) for batch in step for row in batch]


@both_ways
@pytest.mark.parametrize("workers", [0, 2])
def test_the_ranks_get_the_plain_pipeline_in_order_with_or_without_distribute(ranks, source, dispatch, workers):
    def work(rank):
        ways = [(False, None), (True, None), (True, "drop"), (True, "pad")]
        loaders = [prepared(rank, numbers(source, *way).to_torch(), dispatch, num_workers=workers) for way in ways]
        if isinstance(source, int):
            assert [len(loader) for loader in loaders] == [3] * 4
        return [in_step(loader) + in_step(loader) for loader in loaders]

    first, second = epochs_of(numbers(source), 2)
    assert first != second
    assert [in_order(way) for way in zip(*ranks.run(2, work), strict=True)] == [first + second] * 4


@both_ways
@pytest.mark.parametrize("count", [1, 8, 9, 21])
def test_gathering_for_metrics_leaves_out_the_row_that_evens_the_last_step(ranks, dispatch, count):
    def work(rank):
        made, rows = accelerator(rank, dispatch_batches=dispatch), stoker.range(count).distribute()
        loaders = [made.prepare(DataLoader(each.to_torch(), 4)) for each in (rows, rows.filter(lambda n: True))]
        return [[n for batch in loader for n in made.gather_for_metrics(batch).tolist()] for loader in loaders]

    assert ranks.run(2, work) == [[list(range(count))] * 2] * 2


@both_ways
def test_batches_of_the_pipeline_and_counts_within_a_rank_are_kept(ranks, dispatch):
    def work(rank):
        return in_step(
            prepared(rank, stoker.range(99).distribute().batch(3).skip(1).take(2).to_torch(), dispatch, None)
        )

    assert in_order(ranks.run(2, work)) == list(range(6, 18))


@pytest.mark.parametrize("options", [{"split_batches": True}, {"drop_last": True}], ids=str)
@both_ways
def test_split_batches_and_drop_last_are_obeyed(ranks, source, dispatch, options):
    def work(rank):
        made = accelerator(rank, dispatch_batches=dispatch, split_batches="split_batches" in options)
        data = numbers(source, True).to_torch()
        return in_step(made.prepare(DataLoader(data, 4, drop_last="drop_last" in options)))

    got, [whole] = ranks.run(2, work), epochs_of(numbers(source), 1)
    assert (len(got[0][0]), in_order(got)) == ((2, whole) if "split_batches" in options else (4, whole[:16]))


def test_without_dispatch_a_rank_makes_only_its_own_rows(ranks, tmp_path):
    files = write_files(tmp_path, [8, 8])

    def work(rank):
        def noted(number, log):
            with (tmp_path / f"{log}-{rank}").open("a") as file:
                print(number, file=file)
            return number

        by_position = stoker.range(16).map(lambda n: noted(n, "positions"))
        endless = numbers(files, True).map(lambda n: noted(n, "stream"), executor="inline").repeat()
        return {
            "positions": in_step(prepared(rank, by_position.to_torch(), False)),
            "stream": in_step(islice(prepared(rank, endless.to_torch(), False), 2)),
        }

    got = ranks.run(2, work)
    for log in ("positions", "stream"):
        assert sorted(in_order([own[log] for own in got])) == list(range(16))
        for rank, own in enumerate(got):
            assert set(map(int, (tmp_path / f"{log}-{rank}").read_text().split())) == set(in_order([own[log]]))


@both_ways
def test_a_dataset_that_wraps_a_distributed_one_gets_all_rows(ranks, dispatch):
    class Negated(IterableDataset):
        def __init__(self, data):
            self.data = data

        def __iter__(self):
            return (-n for n in self.data)

    def work(rank):
        return in_step(prepared(rank, Negated(stoker.range(16).distribute().to_torch()), dispatch))

    assert in_order(ranks.run(2, work)) == [-n for n in range(16)]


def dispatched_and_refused(ranks, make):
    """The rows of `make(rank)` when rank 0 dispatches them, and the errors when each rank reads the whole."""

    def work(rank):
        dispatched = in_step(prepared(rank, make(rank).to_torch(), None))
        try:
            list(prepared(rank, make(rank).to_torch(), False))
        except stoker.PipelineError as error:
            return dispatched, str(error)
        return dispatched, ""

    batches, errors = zip(*ranks.run(2, work), strict=True)
    return in_order(batches), "".join(errors)


def test_ranks_that_each_read_the_whole_must_list_the_files_in_one_order(ranks, tmp_path):
    files = write_files(tmp_path, [4, 4])
    rows, errors = dispatched_and_refused(ranks, lambda rank: numbers(files[::-1] if rank else files, True))
    assert sorted(rows) == list(range(8))
    assert "different orders" in errors


def test_ranks_that_each_read_the_whole_must_shuffle_it_alike(ranks):
    rows, errors = dispatched_and_refused(ranks, lambda rank: stoker.range(12).distribute().shuffle(4, seed=rank))
    assert sorted(rows) == list(range(12))
    assert "the same seed" in errors


@both_ways
def test_a_split_between_jobs_stands(ranks, dispatch):
    def work(rank):
        return in_step(prepared(rank, stoker.range(24).distribute(1, 3).to_torch(), dispatch))

    assert in_order(ranks.run(2, work)) == list(range(1, 24, 3))


@both_ways
@pytest.mark.parametrize("distribute", [False, True])
def test_the_state_is_that_of_the_batches_received_at_every_step(ranks, source, dispatch, distribute):
    def work(rank):
        data, whole, states = numbers(source, distribute).to_torch(), [], []
        loader = prepared(rank, data, dispatch)
        for _ in range(2):
            for batch in loader:
                whole.append(batch.tolist())
                next(iter(data))  # A look changes nothing.
                states.append([None, None])
                torch.distributed.all_gather_object(states[-1], data.state_dict())
        whole += in_step(loader)
        for step, saved in enumerate(states, 1):
            data = numbers(source, distribute).to_torch()
            data.load_state_dict(saved[0] if step % 2 else saved)
            loader = prepared(rank, copy.deepcopy(data), dispatch, num_workers=int(step == 4))
            assert [batch for _ in range(3 - step // 3) for batch in in_step(loader)] == whole[step:], step
        return whole

    assert in_order(ranks.run(2, work)) == [n for epoch in epochs_of(numbers(source), 3) for n in epoch]


@both_ways
@pytest.mark.parametrize("workers", [0, 1])
def test_a_look_is_no_epoch_and_skipped_batches_are_those_of_the_epoch_given(ranks, dispatch, workers):
    def work(rank):
        loader = prepared(rank, numbers(22, True).to_torch(), dispatch, num_workers=workers)
        if rank == 0 or dispatch is None:  # Dispatching takes all ranks.
            next(iter(loader))
        first = in_step(loader)
        loader.set_epoch(3)
        return first + in_step(skip(loader)) + in_step(loader)

    def skip(loader):
        from accelerate import skip_first_batches

        return skip_first_batches(loader, 1)

    epochs = epochs_of(numbers(22), 5)
    assert in_order(ranks.run(2, work)) == epochs[0] + epochs[3][8:] + epochs[4]


@pytest.mark.parametrize("distribute", [False, True])
def test_what_one_rank_reads_alone_beforehand_moves_no_epoch(ranks, source, distribute):
    def work(rank):
        data = numbers(source, distribute).to_torch()
        if rank == 0:
            next(iter(DataLoader(data, num_workers=1))), list(islice(data, 3)), list(data)
        loader = prepared(rank, data, False)
        if rank == 0:
            next(iter(loader))
        torch.distributed.barrier()
        return in_step(loader) + in_step(loader)

    assert in_order(ranks.run(2, work)) == [n for epoch in epochs_of(numbers(source), 2) for n in epoch]


def test_a_long_look_on_one_rank_moves_nothing_and_short_epochs_still_reshuffle(ranks):
    def work(rank):
        loader = prepared(rank, numbers(64, True).to_torch(), False)
        if rank == 0:
            list(islice(loader, 3))
        return in_step(loader), [in_step(islice(loader, 2)) for _ in range(4)]

    (whole, short), epochs = zip(*ranks.run(2, work), strict=True), epochs_of(numbers(64), 4)
    assert in_order(whole) == epochs[0]
    assert [in_order(each) for each in zip(*short, strict=True)] == [epochs[n][:16] for n in (1, 1, 2, 3)]


@both_ways
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_resumes_from_every_step_in_turn(ranks, tmp_path, source, dispatch, workers):
    def work(rank):
        def started(size=4):
            made = accelerator(rank, dispatch_batches=dispatch, use_stateful_dataloader=True)
            return made, made.prepare(DataLoader(numbers(source, True).to_torch(), size, num_workers=workers))

        made, loader = started(5)  # The last step is less than one rank's batch.
        unbroken, seen = in_step(loader) + in_step(loader) + in_step(loader), []
        for step in range(7):
            made, loader = started(5)
            if step:
                made.load_state(tmp_path / f"step-{step - 1}")
            for batch in islice(loader, 1):
                seen.append(batch.tolist())
                for writer in range(2):  # All ranks save to one folder, and any may be the last.
                    if rank == writer:
                        made.save_state(tmp_path / f"step-{step}")
                    torch.distributed.barrier()
        assert seen == unbroken[:7]
        made, loader = started(5)
        made.load_state(tmp_path / "step-3")
        assert in_step(loader) + in_step(loader) == unbroken[4:]
        made, loader = started()
        made.load_state(tmp_path / "step-0")
        with pytest.raises(stoker.StateError, match="batch size"):
            in_step(loader)
        return unbroken

    assert in_order(ranks.run(2, work)) == [n for epoch in epochs_of(numbers(source), 3) for n in epoch]


@pytest.mark.parametrize("known", [True, False])
def test_gathering_for_metrics_counts_rows_where_the_pipeline_batches(ranks, known):
    def work(rank):
        made, rows = accelerator(rank, dispatch_batches=False), stoker.range(20)
        data = (rows if known else rows.filter(lambda n: True)).batch(4).to_torch()
        return [n for batch in made.prepare(DataLoader(data, None)) for n in made.gather_for_metrics(batch).tolist()]

    assert ranks.run(2, work) == [list(range(20))] * 2


def test_a_share_is_not_split_again_as_a_map_style_dataset(ranks, tmp_path):
    def work(rank):
        rows = stoker.range(16)
        share = rows.distribute()
        made, _ = trainer(rank, rows, tmp_path, None, save_strategy="no")
        made.train_dataset = share.map(sample)
        for split in (
            made.train,
            lambda: made.evaluate(share.map(sample)),
            lambda: next(iter(prepared(rank, share, None))),
            lambda: len(prepared(rank, share, True)),
            lambda: torch.utils.data.DistributedSampler(share),
        ):
            with pytest.raises(stoker.PipelineError, match="split it again"):
                split()
        assert [batch.tolist() for batch in DataLoader(share, 8)] == [list(range(rank, 16, 2))]
        return in_step(prepared(rank, rows, None)) + in_step(prepared(rank, stoker.range(24).distribute(1, 3), None))

    assert in_order(ranks.run(2, work)) == [*range(16), *range(1, 24, 3)]


def test_spawned_workers_keep_to_the_rank(ranks):
    def work(rank):
        data = numbers(22, True).to_torch()
        return in_step(prepared(rank, data, False, num_workers=1, multiprocessing_context="spawn"))

    assert in_order(ranks.run(2, work)) == epochs_of(numbers(22), 1)[0]


@pytest.mark.parametrize(
    ("source", "dispatch", "distribute", "accumulate"),
    [
        ("positions", None, True, 4),
        ("positions", False, True, 1),
        ("positions", False, False, 4),
        ("stream", None, True, 1),
        ("stream", None, False, 4),
        ("stream", False, True, 4),
    ],
    indirect=["source"],
)
def test_the_trainer_takes_each_sample_once_an_epoch_and_resumes(
    ranks, tmp_path, source, dispatch, distribute, accumulate
):
    updates = -(-6 // accumulate)  # in an epoch of 6 batches on each rank
    end = {"num_train_epochs": 3} if isinstance(source, int) else {"max_steps": 3 * updates}

    def work(rank):
        def run(step=None, **saving):
            rows = numbers(source, distribute, "drop")
            made, seen = trainer(
                rank, rows, tmp_path, dispatch, gradient_accumulation_steps=accumulate, **end, **saving
            )
            made.train(step and str(tmp_path / f"checkpoint-{step}"))
            return seen

        whole = run(save_steps=1)
        for step, batches in [(1, accumulate), (updates, 6), (2 * updates + 1, 12 + accumulate)]:
            assert run(step, save_strategy="no") == whole[batches:], step
        return whole

    assert in_order(ranks.run(2, work)) == [n for epoch in epochs_of(numbers(source), 3) for n in epoch]


@both_ways
def test_the_trainer_resumes_endless_data_and_predicts_each_row_once(ranks, tmp_path, dispatch):
    files = write_files(tmp_path, [6, 6])

    def work(rank):
        made, whole = trainer(rank, numbers(files, True).repeat(), tmp_path, dispatch, max_steps=6, save_steps=4)
        made.train()
        made, rest = trainer(rank, numbers(files, True).repeat(), tmp_path, dispatch, max_steps=6, save_strategy="no")
        made.train(str(tmp_path / "checkpoint-4"))
        assert rest == whole[4:]
        rows = stoker.range(11).distribute().map(lambda n: sample(n) | {"labels": int(n in (2, 3, 10))})
        assert made.predict(rows.to_torch()).label_ids.nonzero()[0].tolist() == [2, 3, 10]
        return whole

    assert Counter(in_order(ranks.run(2, work))) == dict.fromkeys(range(12), 2)


def test_an_accelerate_that_shares_data_out_in_another_way_is_refused(ranks):
    def work(rank):
        loader = prepared(rank, numbers(22, True).to_torch(), False)
        del loader.dataset.split_batches
        with pytest.raises(stoker.StokerError, match="does not work with Accelerate"):
            in_step(loader)

    ranks.run(2, work)
