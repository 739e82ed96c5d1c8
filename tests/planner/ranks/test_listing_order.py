"""Ranks that list the same files in different orders get each row once, or an error."""

import itertools
import json
import warnings
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np
import pytest
from programs import through_json
from rank_kit import joined, read_numbers
from readers_kit import BY_POSITION, READERS, written

import stoker
from stoker.planner.split_between_ranks import split_between_ranks
from stoker.system.groups import HostGroup

COUNTS = [7, 3, 7, 1, 11]
EVERY = list(range(sum(COUNTS)))


def listings(paths):
    """One rank's is sorted, and the others' are not."""
    return [paths, paths[::-1], Random(0).sample(paths, len(paths))]


def flat(elements):
    return [n for element in elements for n in np.ravel(element).tolist()]


BEFORE = {
    "nothing": lambda ds: ds,
    "a filter": lambda ds: ds.filter(lambda n: n >= 0),
    "a buffer": lambda ds: ds.shuffle(4),
    "batches": lambda ds: ds.batch(2),
    "two passes": lambda ds: ds.repeat(2),
    "more data": lambda ds: ds.concatenate(ds),
}


@pytest.mark.parametrize("reader", READERS)
def test_every_reader_gives_each_row_once(tmp_path, reader):
    paths, read = written(reader, tmp_path, COUNTS)
    for name, before in BEFORE.items():
        seen = [flat(before(read(own)).distribute(rank, 3).loader()) for rank, own in enumerate(listings(paths))]
        assert joined(seen) == sorted(flat(before(read(paths)).loader())), name


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.filterwarnings("ignore:.*fewer")
def test_files_of_one_name_and_size_are_told_apart_by_their_folders(tmp_path, reader):
    paths, read = written(reader, tmp_path, [2] * 4, first=10, name="{}/data")
    orders = [lambda ds: ds] + [lambda ds: ds.shuffle()] * (reader in (*BY_POSITION, "tfrecord", "webdataset"))
    for order, world in itertools.product(orders, [3, 5]):
        lists = [Random(rank).sample(paths, 4) for rank in range(world)]
        seen = [order(read(own)).distribute(rank, world).loader() for rank, own in enumerate(lists)]
        assert joined(seen) == list(range(10, 18))


@pytest.mark.parametrize(
    "before",
    [
        lambda ds: ds.concatenate(ds.map(lambda n: n + 100)).shuffle(),
        lambda ds: stoker.mix([ds, stoker.range(100, 109)], stop="all"),
        lambda ds: ds.enumerate().map(lambda number, n: n),
        lambda ds: ds.map(abs).cache(),
    ],
)
def test_operators_with_random_access_may_come_between(tmp_path, before):
    paths, read = written("npy", tmp_path, COUNTS)
    seen = [before(read(own)).distribute(rank, 3).loader() for rank, own in enumerate(listings(paths))]
    assert joined(seen) == sorted(before(read(paths)))


def test_a_cache_of_each_ranks_share_holds_each_row_once(tmp_path):
    paths, read = written("npy", tmp_path, COUNTS)
    shares = [read(own).distribute(rank, 3).cache(tmp_path / "cache") for rank, own in enumerate(listings(paths))]
    assert joined(shares) == joined(share.shuffle() for share in shares) == EVERY


def test_a_rank_reads_its_share_in_the_order_of_its_list(tmp_path):
    paths, read = written("npy", tmp_path, COUNTS)
    listed = list(read(paths[::-1]))
    for world in (1, 2, 3):
        for rank in range(world):
            dataset = read(paths[::-1]).distribute(rank, world)
            expected = [n for n in listed if n % world == rank]
            assert list(dataset) == [dataset[n] for n in range(len(dataset))] == expected
    assert flat(read(paths[::-1]).batch(2).distribute(0, 1)) == listed


def test_the_sides_of_a_zip_stay_paired_however_their_names_sort(tmp_path):
    inputs, read = written("npy", tmp_path, COUNTS)
    targets = [tmp_path / f"{9 - number}.npy" for number in range(len(inputs))]
    for source, target in zip(inputs, targets, strict=True):
        np.save(target, -np.load(source))
    sides = zip(listings(inputs), listings(targets), strict=True)
    seen = [stoker.zip(read(x), read(y)).distribute(rank, 3) for rank, (x, y) in enumerate(sides)]
    assert joined(seen) == [(n, -n) for n in EVERY]


def test_take_still_means_the_first_rows_of_the_list(tmp_path):
    paths, read = written("npy", tmp_path, COUNTS)
    assert joined(read(paths[::-1]).take(11).distribute(rank, 2) for rank in range(2)) == EVERY[-11:]


@pytest.mark.parametrize("before", BEFORE)
def test_an_unsorted_list_resumes_through_any_world_sizes(tmp_path, before):
    paths, read = written("npy", tmp_path, COUNTS)
    rows = BEFORE[before](read(paths[::-1]))
    for worlds in [(1, 3, 2), (2, 1, 3), (3, 3, 1)]:
        seen, states = [], None
        for world, steps in zip(worlds, (2, 1, None), strict=True):
            loaders = [rows.distribute(rank, world).loader() for rank in range(world)]
            for loader in loaders:
                if states:
                    loader.load_state_dict(states)
                seen += flat(itertools.islice(loader, steps))
            states = [through_json(loader.state_dict()) for loader in loaders]
        assert sorted(seen) == sorted(flat(rows.loader()))


# What release 0.1.0 gave two ranks in the first three steps of epoch 1, their states, and what it gave after.
RELEASED = json.loads(Path(__file__).with_name("states_of_0.1.0.json").read_text())


def released_pipeline(name, folder):
    paths, _ = written("tfrecord", folder, [9, 9, 9], first=10, name="{}/data")
    by_index = read_numbers(paths[::-1], index=folder / "index")
    return {
        "by index": lambda *place: by_index.distribute(*place),
        "in batches": lambda *place: by_index.batch(2).distribute(*place),
        "through a buffer": lambda *place: by_index.distribute(*place).repeat(2).shuffle(3),
        "of one name": lambda *place: read_numbers(paths[::-1]).distribute(*place),
        "even": lambda *place: by_index.distribute(*place, even="drop"),
    }[name]


@pytest.mark.parametrize("name", RELEASED)
def test_states_of_the_first_release_give_each_remaining_sample_once(tmp_path, name):
    make, saved = released_pipeline(name, tmp_path), RELEASED[name]

    def resumed(world, states, steps=None):
        loaders = [make(rank, world).loader() for rank in range(world)]
        for loader in loaders:
            loader.load_state_dict(states)
        return [flat(itertools.islice(own, steps)) for own in loaders], [own.state_dict() for own in loaders]

    states = [rank["state"] for rank in saved]
    assert resumed(2, states)[0] == [rank["rest"] for rank in saved]
    first, states = resumed(3, states, 1)
    whole = sorted(flat(make(0, 1).loader()))
    assert joined([*(rank["given"] for rank in saved), *first, *resumed(1, states)[0]]) == whole


class Photos:
    def __init__(self, names):
        self.names = names

    def __len__(self):
        return len(self.names)

    def __getitem__(self, number):
        return self.names[number]


UNSORTABLE = {
    "names": lambda paths: stoker.from_sequence([str(path) for path in paths]).distribute(),
    "pairs": lambda paths: stoker.from_sequence([(path, 0) for path in paths]).shuffle().distribute(),
    "a dataset of names": lambda paths: stoker.from_sequence(Photos(paths)).distribute(),
    "take": lambda paths: read_numbers(paths).shuffle().concatenate(stoker.list_files(paths).take(2)).distribute(),
    "a split by position": lambda paths: read_numbers(paths).split([0.5, 0.5])[0].distribute(),
    "a split by id": lambda paths: read_numbers(paths).distribute().flat_map(range).split([0.5, 0.5])[0],
    "a cached stream": lambda paths: read_numbers(paths).cache().distribute(),
}


@pytest.mark.parametrize("make", UNSORTABLE.values(), ids=UNSORTABLE)
def test_where_the_order_has_a_meaning_a_process_group_shows_that_it_differs(ranks, tmp_path, make):
    paths, _ = written("tfrecord", tmp_path, COUNTS)

    def work(rank):
        for shared in (paths, paths[::-1], paths):  # As a program may that shuffles the list itself.
            make(shared).explain()
        try:
            make(Random(rank).sample(paths, len(paths))).explain()
        except stoker.PipelineError as error:
            return str(error)

    (message,) = filter(None, ranks.run(2, work))
    assert "in different orders" in message


def test_lists_that_sorting_settles_are_not_refused_under_a_process_group(ranks, tmp_path):
    paths, read = written("npy", tmp_path, COUNTS)
    assert joined(ranks.run(3, lambda rank: list(read(listings(paths)[rank]).distribute()))) == EVERY


def numbers():
    return stoker.range(77)


SEEDED = {
    "shuffle": lambda seed: numbers().shuffle(seed=seed).map(abs),
    "a buffer and skip": lambda seed: numbers().shuffle(9, seed, reshuffle_each_iteration=False).skip(3),
    "a buffer and a cache": lambda seed: numbers().shuffle(9, seed).cache(),
    "split": lambda seed: numbers().split([0.5, 0.5], seed=seed)[0],
    "a split of a stream": lambda seed: numbers().filter(bool).split([0.5, 0.5], seed=seed)[0],
    "mix": lambda seed: stoker.mix([numbers(), numbers()], seed=seed),
    "sample": lambda seed: numbers().sample([1] * 77, 50, replacement=False, seed=seed),
}


@pytest.mark.parametrize("seeded", SEEDED.values(), ids=SEEDED)
def test_a_process_group_shows_that_a_seed_before_the_split_differs_between_ranks(ranks, seeded):
    def work(rank):
        with warnings.catch_warnings(action="ignore"):
            for seed in (5, 6, 5):
                if rank == 0:  # A preview.
                    seeded(seed + 1).distribute().explain()
                seeded(seed).shuffle(4, seed=rank).distribute().shuffle(4, seed=rank).explain()
            try:
                seeded(6 + rank).distribute().explain()
            except stoker.PipelineError as error:
                return str(error)

    (message,) = filter(None, ranks.run(2, work))
    assert "the same seed" in message


def test_ranks_with_seeds_of_their_own_vote_on_one_subject(tmp_path):
    paths, read = written("text", tmp_path, COUNTS)

    def subject(rank, size):
        dataset = read(paths).distribute(rank, 2, even="drop").shuffle(size, seed=rank)
        return split_between_ranks(dataset._node).subject

    assert subject(0, 4) == subject(1, 4) != subject(1, 5)


def test_a_rank_goes_on_when_the_one_that_kept_the_store_has_finished(ranks):
    def work(rank):
        def gone(*_):
            raise RuntimeError("Connection was likely closed.")

        with mock.patch.object(HostGroup, "store", return_value=mock.Mock(check=gone)):
            return list(numbers().shuffle(seed=99).distribute())

    assert joined(ranks.run(2, work)) == list(range(77))
