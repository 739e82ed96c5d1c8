"""`shuffle(n)` mixes files through the operators before it, and leaves the elements as they were."""

import gzip
import io
import itertools
import queue
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import stoker
from stoker.planner.mix_files import mixing_less

FILES, ROWS = 32, 200


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sorted")
    for file in range(FILES):
        numbers = np.arange(ROWS) + file * ROWS
        np.save(folder / f"{file:02}.npy", numbers)
        (folder / f"{file:02}.txt").write_text("".join(f"{n}\n" for n in numbers))
    return folder


def stream(folder):
    return stoker.read_text(f"{folder}/*.txt").map(int)


def table(folder):
    return stoker.read_npy(f"{folder}/*.npy")


def files_at_the_start(dataset):
    return {int(n) // ROWS for element in dataset.shuffle(20).take(60) for n in np.ravel(element)}


@pytest.mark.parametrize(
    "before",
    [
        lambda rows: rows.batch(64).map(np.copy).unbatch(),
        lambda rows: rows.batch(64).unbatch().flat_map(lambda n: [n]).filter(bool),
        lambda rows: rows.batch(8).batch(2).unbatch().unbatch(),
        lambda rows: rows.map(np.atleast_1d).padded_batch(8).unbatch(),
        lambda rows: rows.map(np.atleast_1d).bucket(len, max_tokens=4),
        lambda rows: rows.map(np.atleast_1d).pack(2).map(lambda row: row["tokens"]),
        lambda rows: rows.batch(4).unbatch().distribute(1, 2),
    ],
)
@pytest.mark.parametrize("source", [stream, table])
def test_files_are_mixed_through_groups_whose_members_do_not_matter(folder, source, before):
    assert len(files_at_the_start(before(source(folder)))) >= 14


CALLS = queue.SimpleQueue()
SLICES = [
    lambda rows: rows.skip(100),
    lambda rows: rows.take(6000),
    lambda rows: rows.shard(3, 1),
    lambda rows: rows.skip(ROWS).map(int).take(5810).shard(2, 0).skip(7),
]
BY_POSITION = [
    *SLICES,
    lambda rows: rows.enumerate(),
    lambda rows: stoker.zip(rows, rows),
    lambda rows: rows.batch(7),
    lambda rows: rows.batch(2).flat_map(lambda pair: [pair]),
    lambda rows: rows.batch(4).batch(2).unbatch(),
    lambda rows: rows.sliding_window(3).unbatch(),
]


@pytest.mark.parametrize("before", [lambda rows: rows, lambda rows: rows.distribute(3, 16), *BY_POSITION])
def test_files_with_random_access_are_mixed_through_anything(folder, before):
    assert len(files_at_the_start(before(table(folder)))) >= 14


@pytest.mark.parametrize("before", SLICES)
def test_a_stream_is_mixed_through_slices(folder, before):
    assert len(files_at_the_start(before(stream(folder)))) >= 14


@pytest.mark.parametrize("before", SLICES)
def test_such_a_stream_resumes_anywhere_and_has_another_order_in_each_epoch(folder, before):
    def listed(elements):
        return [np.ravel(element).tolist() for element in elements]

    dataset = before(stream(folder)).shuffle(20)
    with dataset.loader() as loader:
        whole, second = listed(loader), listed(loader)
    assert {row[-1] // ROWS for row in whole[:60]} != {row[-1] // ROWS for row in second[:60]}
    for count in (1, len(whole) // 2, len(whole) - 25):
        with dataset.loader() as loader, before(stream(folder)).shuffle(20).loader() as again:
            head = listed(itertools.islice(loader, count))
            again.load_state_dict(loader.state_dict())
            assert head + listed(again) == whole


@pytest.mark.parametrize("before", SLICES)
def test_a_function_before_such_a_slice_is_called_once_for_each_row_that_is_kept(folder, before):
    def shout(text):
        CALLS.put(text)
        return text

    with before(stoker.read_text(f"{folder}/*.txt").map(shout)).shuffle(20).loader(executor="threads") as loader:
        kept = sorted(map(str, loader))
    assert sorted(CALLS.get() for _ in range(CALLS.qsize())) == kept


def test_the_files_are_counted_once_and_only_as_far_as_a_skip_reaches(folder, monkeypatch):
    opened, kind = [], type(stoker.read_text(f"{folder}/*.txt")._node)
    open_split = kind.open_split
    monkeypatch.setattr(
        kind, "open_split", lambda self, split, *a, **k: opened.append(split) or open_split(self, split, *a, **k)
    )
    dataset = stream(folder).skip(2 * ROWS + 5).shuffle(20)
    assert sorted(dataset) == sorted(dataset) == list(range(2 * ROWS + 5, FILES * ROWS))
    assert sorted(opened) == sorted([0, 1, 2, *range(2, FILES), *range(2, FILES)])


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "tar"])
def test_slices_of_damaged_files_keep_the_same_rows_with_and_without_a_shuffle(tmp_path, kind):
    for file in range(6):
        path, numbers = tmp_path / f"{file}.{kind}", list(range(1000 * file, 1000 * file + 1000))
        if kind == "parquet":
            pq.write_table(pa.table({"cls": numbers}), path, row_group_size=250, write_page_checksum=True)
        elif kind == "tar":
            with tarfile.open(path, "w") as archive:
                for n in numbers:
                    member = tarfile.TarInfo(f"{n}.cls")
                    member.size = len(str(n))
                    archive.addfile(member, io.BytesIO(str(n).encode()))
        else:
            path.write_bytes(gzip.compress("".join(f'{{"cls": {n}}}\n' for n in numbers).encode()))
    data = (path := tmp_path / f"1.{kind}").read_bytes()
    path.write_bytes(data[:500] + bytes(200) + data[700:] if kind == "parquet" else data[: len(data) // 2 + 99])
    read = {"parquet": stoker.read_parquet, "tar": stoker.read_webdataset, "jsonl.gz": stoker.read_jsonl}[kind]
    rows = read(tmp_path).map(lambda row: int(row["cls"]))
    for part in (rows.skip(2500), rows.take(2500), rows.shard(3, 2), rows.skip(10**6), rows.take(0)):
        with part.ignore_errors().loader() as plain, part.shuffle(20).ignore_errors().loader() as mixed:
            assert sorted(mixed) == list(plain)
            assert len(mixed.skipped) == len(plain.skipped)
    with pytest.raises(stoker.DataError):
        list(rows.skip(2500).shuffle(20))


@pytest.mark.parametrize(
    "before", [lambda rows: rows.skip(103), lambda rows: rows.take(250), lambda rows: rows.shard(3, 1)]
)
def test_records_that_only_seem_to_be_of_one_size_are_counted_right(tmp_path, before):
    sizes = [8] * 40 + [32] * 10 + [8] * 40  # A long one takes as much of the file as two short ones.
    for file in range(4):
        records = [f"{file} {n}".ljust(size).encode() for n, size in enumerate(sizes)]
        stoker.write_tfrecord(records, tmp_path / f"{file}.tfrecord")
    rows = before(stoker.read_tfrecord(tmp_path, parse=False))
    assert sorted(rows.shuffle(20)) == sorted(rows)


def test_a_mixed_slice_of_parquet_knows_its_length(tmp_path):
    pq.write_table(pa.table({"n": range(1000)}), tmp_path / "a.parquet", row_group_size=100)
    with stoker.read_parquet(tmp_path).skip(150).take(700).shard(3, 0).shuffle(5).batch(10).loader() as loader:
        batches = [batch["n"] for batch in loader]
        assert len(loader) == len(batches) == 24
    assert len(set(batches[0] // 100)) > 3


@pytest.mark.filterwarnings("ignore:cache.. after shuffle")
def test_a_cache_that_was_begun_in_another_order_is_not_finished_in_this_one(folder, tmp_path, monkeypatch):
    def cached():
        return stoker.read_text(f"{folder}/*.txt").take(6000).shuffle(20).cache(tmp_path)

    with monkeypatch.context() as unmixed:
        unmixed.setattr("stoker.planner.mix_files._MOST_COUNTED_BYTES", 0)
        with cached().loader(executor="inline") as loader:
            assert max(map(int, itertools.islice(loader, 500))) < 600
    for _ in range(2):
        assert sorted(map(int, cached())) == list(range(6000))
    assert len(list(tmp_path.iterdir())) == 2


def test_a_stream_that_is_too_large_to_count_first_is_mixed_only_behind_a_skip(folder, monkeypatch):
    monkeypatch.setattr("stoker.planner.mix_files._MOST_COUNTED_BYTES", 1000)
    assert files_at_the_start(stream(folder).take(6000)) == {0}
    assert len(files_at_the_start(stream(folder).skip(ROWS))) >= 14


@pytest.mark.parametrize("source", [stream, table])
def test_a_failed_element_costs_no_whole_batch_behind_a_shuffle_of_batches(folder, source):
    batches = source(folder).map(lambda n: 1 // int(n != 70) * n).batch(8).shuffle(20).ignore_errors()
    assert sorted(np.concatenate(list(batches))) == [n for n in range(FILES * ROWS) if n != 70]


@pytest.mark.filterwarnings("ignore:The split cannot be pushed", "ignore:There are fewer files")
@pytest.mark.parametrize(
    "before", [lambda rows: rows, lambda rows: rows.batch(5).unbatch(), lambda rows: rows.skip(0).take(FILES * ROWS)]
)
@pytest.mark.parametrize("source", [stream, table])
@pytest.mark.parametrize("world", [3, FILES + 1])
def test_each_rank_may_shuffle_its_share_with_a_seed_of_its_own(folder, source, before, world):
    rows, seen = before(source(folder)), []
    for rank in range(world):
        with rows.distribute(rank, world).shuffle(20, seed=42 + rank).batch(500).loader() as loader:
            loader.set_epoch(1)
            seen += loader
    assert sorted(np.concatenate(seen)) == list(range(FILES * ROWS))


def on_two_ranks_and_then_three(make, steps):
    """The batches of an epoch whose world size changes after `steps`, rank after rank."""

    def loader(rank, world):
        return make().distribute(rank, world).shuffle(20).batch(10).loader()

    seen, states = [], []
    for old in (loader(rank, 2) for rank in range(2)):
        seen += itertools.islice(old, steps)
        states.append(old.state_dict())
    for new in (loader(rank, 3) for rank in range(3)):
        new.load_state_dict(states)
        seen += new
    return seen


@pytest.mark.filterwarnings("ignore:The split cannot be pushed")
def test_ranks_that_share_such_a_stream_resume_at_another_world_size(folder):
    seen = on_two_ranks_and_then_three(lambda: stream(folder).skip(300), 70)
    assert len({n // ROWS for n in np.concatenate(seen[:3] + seen[70:73])}) >= 14
    assert sorted(np.concatenate(seen)) == list(range(300, FILES * ROWS))


@pytest.mark.parametrize(
    "before", [*BY_POSITION, lambda rows: rows.batch(7).unbatch().filter(bool).split([0.5, 0.5])[0]]
)
@pytest.mark.parametrize("source", [stream, table])
def test_the_shuffle_changes_no_element(folder, source, before):
    def elements(dataset):
        return sorted(np.ravel(element).tolist() for element in dataset)

    dataset = before(source(folder))
    shuffled = dataset.shuffle(20)
    assert elements(shuffled) == elements(shuffled) == elements(dataset)


def test_a_new_world_size_gets_each_remaining_row_once(folder):
    assert sorted(np.concatenate(on_two_ranks_and_then_three(lambda: table(folder), 7))) == list(range(FILES * ROWS))


# What release 0.1.0 saved after it had given these elements.
STREAM = {
    "format": "stoker.state",
    "version": 1,
    "cursor": {
        "draws": 10,
        "emitted": 10,
        "gaps": [],
        "held": "eJzjYGZkZGQgDAACTAAP",
        "input": {
            "emitted": 8,
            "held": "eJxjYIAAAAAIAAE=",
            "input": {
                "base": 0,
                "input": {"encoding": "utf-8", "line": 1, "offset": 0, "row": 0},
                "next": 0,
                "part": 0,
            },
            "notes": [{"position": 8}],
            "until": 1,
        },
        "slots": 5,
    },
    "done": 0,
    "epoch": 0,
    "pipeline": ["read_text(32 files, 30890 bytes, content ad36f0e9)", "batch(64)", "unbatch", "shuffle(5)"],
    "rank": 0,
    "world_size": 1,
    "checksum": 708485578,
}
TABLE = {
    "format": "stoker.state",
    "version": 1,
    "cursor": {
        "draws": 10,
        "emitted": 10,
        "gaps": [],
        "held": "eJzjYGZkZGQgDAACTAAP",
        "input": {
            "emitted": 8,
            "held": "eJxjYIAAAAAIAAE=",
            "input": {"position": 0},
            "notes": [{"position": 8}],
            "until": 1,
        },
        "slots": 5,
    },
    "done": 0,
    "epoch": 0,
    "pipeline": [
        "by position: read_npy(32 files, 55296 bytes, content e4b35cab)",
        "batch(64)",
        "unbatch",
        "shuffle(5)",
    ],
    "rank": 0,
    "world_size": 1,
    "checksum": 552672265,
}
GIVEN = [4, 0, 3, 7, 5, 2, 6, 9, 10, 1]


@pytest.mark.parametrize(("source", "state"), [(stream, STREAM), (table, TABLE)])
def test_a_state_of_the_first_release_finishes_its_epoch_in_the_old_order(folder, source, state):
    dataset = source(folder).batch(64).unbatch().shuffle(5)
    with dataset.loader() as loader, dataset.loader() as again:
        loader.load_state_dict(state)
        part = list(itertools.islice(loader, 50))
        again.load_state_dict(loader.state_dict())
        assert sorted([*GIVEN, *part, *again]) == list(range(FILES * ROWS))
        assert len({n // ROWS for n in itertools.islice(again, 60)}) >= 14


@pytest.mark.parametrize("source", [stream, table])
def test_a_seed_of_its_own_is_also_right_for_a_buffer_that_is_written_before_distribute(folder, source):
    shares = (source(folder).shuffle(20, seed=rank).distribute(rank, 3) for rank in range(3))
    assert sorted(itertools.chain(*shares)) == list(range(FILES * ROWS))


def test_ranks_with_seeds_of_their_own_resume_from_the_list_of_all_states(folder):
    def loaders(world, seed=42):
        return [stream(folder).distribute(r, world).shuffle(20, seed=seed + r).loader() for r in range(world)]

    old, new = loaders(2), loaders(2)
    seen = [n for loader in old for n in itertools.islice(loader, 70)]
    states = [loader.state_dict() for loader in old]
    for loader in new:
        loader.load_state_dict(states)
    assert sorted(itertools.chain(seen, *new)) == list(range(FILES * ROWS))
    for loader in (loaders(2, 7)[0], loaders(3)[0]):
        with pytest.raises(stoker.StateError, match="seed=4"):
            loader.load_state_dict(states)


def test_counts_that_were_made_before_damage_was_looked_for_are_not_used_once_it_is(tmp_path):
    for file in range(4):
        data = bytearray(gzip.compress("".join(f"{1000 * file + n}\n" for n in range(1000)).encode()))
        data[-6] ^= file == 1
        (tmp_path / f"{file}.txt.gz").write_bytes(data)
    rows = stoker.read_text(tmp_path).map(int)
    with rows.skip(2500).shuffle(20).loader() as loader:
        next(iter(loader))
        state = loader.state_dict()
    assert sorted(rows.skip(2500).shuffle(20).ignore_errors()) == list(rows.skip(2500).ignore_errors())
    with rows.skip(2500).shuffle(20).ignore_errors().loader() as loader:
        loader.load_state_dict(state)
        assert set(loader) <= set(range(2500, 4000))


def test_resuming_does_not_count_what_was_skipped_again(folder, monkeypatch):
    with stream(folder).skip(2 * ROWS + 5).shuffle(20).loader() as loader:
        seen, state = list(itertools.islice(loader, 100)), loader.state_dict()
    monkeypatch.delattr("stoker.formats.file_stream.counts_before")
    with stream(folder).skip(2 * ROWS + 5).shuffle(20).loader() as loader:
        loader.load_state_dict(state)
        assert sorted([*seen, *loader]) == list(range(2 * ROWS + 5, FILES * ROWS))


@pytest.mark.filterwarnings("ignore:cache.. after shuffle", "ignore:The split cannot be pushed")
@pytest.mark.parametrize("before", [lambda rows: rows.skip(10), lambda rows: rows.batch(4).unbatch()])
def test_a_ranks_cache_from_the_first_release_is_not_served_beside_a_share_that_is_dealt_otherwise(
    folder, tmp_path, before
):
    def share(rank):
        return before(stream(folder)).distribute(rank, 2).shuffle(20)

    list(stoker.Dataset(mixing_less(share(0)._node)).cache(tmp_path))
    assert sorted([*share(0).cache(tmp_path), *share(1).cache(tmp_path)]) == list(before(stream(folder)))
