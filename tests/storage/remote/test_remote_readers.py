"""Each reader gives from a bucket what it gives from the same files on disk, and fetches no more than it needs."""

import itertools
import json
import os
import time

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from processes import eventually, run_script, stoker_threads
from remote_kit import BY_POSITION, FORMATS, heedless_of_cost, listed, plain, read_records, stored, total_bytes

import stoker


@pytest.mark.parametrize("form", FORMATS)
def test_rows_come_as_from_disk_in_order_mixed_and_under_a_small_budget(bucket, tmp_path, form):
    local, remote = stored(bucket, tmp_path, form, sizes=(130, 1, 25))
    expected = listed(local)
    assert len(expected) == 156 + 3 * (form == "txt")
    assert listed(remote()) == expected
    assert listed(remote().take(40), memory="3MB", executor="inline") == expected[:40]  # It may fetch row by row.
    assert listed(remote(), memory="3MB", executor="threads", workers=1) == expected
    assert listed(remote().shuffle(20)) == listed(local.shuffle(20))
    for start, count in (5, 100), (135, 15):
        assert listed(remote().skip(start).take(count).shuffle(20)) == listed(local.skip(start).take(count).shuffle(20))


@pytest.mark.parametrize("form", BY_POSITION)
def test_a_full_shuffle_of_small_rows_warns_and_comes_as_from_disk(bucket, tmp_path, form):
    local, remote = stored(bucket, tmp_path, form)
    with pytest.warns(UserWarning, match=r"a request for each \w+ of about .* kB.* buffer_size=.* local_cache="):
        shuffled = remote().shuffle()
    assert listed(shuffled) == listed(local.shuffle())
    assert plain(shuffled[7]) == plain(local.shuffle()[7])


@pytest.mark.parametrize("form", ["varying", "jsonl.gz"])
def test_an_emptied_shard_is_an_error_as_on_disk(bucket, tmp_path, form):
    write, read = FORMATS[form]
    for number in 0, 2:
        write(path := tmp_path / f"a-{number}-of-3", [number, number + 1], np.zeros((2, 9), np.uint8))
        bucket.put(path.name, path.read_bytes())
    bucket.put("a-1-of-3", b"")
    for more in [{}, {"index": tmp_path / "index"}][: 1 + (form == "varying")]:
        with read(f"{bucket.url}/a-*", storage_options=bucket.options, **more).ignore_errors().loader() as loader:
            assert [row["id"] for row in loader] == [0, 1, 2, 3]
            assert ["a-1-of-3: has 0 bytes" in str(skipped.error) for skipped in loader.skipped] == [True]


def test_a_full_shuffle_of_large_records_needs_no_warning(bucket, tmp_path):
    local, remote = stored(bucket, tmp_path, "varying", sizes=(2, 1), width=9_000_000)
    assert listed(remote().shuffle()) == listed(local.shuffle())
    assert listed(remote()) == listed(local)


@pytest.mark.parametrize("form", ["tar", "packed.h5"])
def test_worker_processes_fetch_for_themselves(bucket, tmp_path, form):
    local, remote = stored(bucket, tmp_path, form)
    with heedless_of_cost():
        assert listed(remote().shuffle(), executor="processes") == listed(local.shuffle())


@pytest.mark.parametrize("form", ["tfrecord", "varying", "tar", "txt", "parquet", "npy"])
def test_resuming_goes_straight_to_its_place(bucket, tmp_path, form):
    local, remote = stored(bucket, tmp_path, form, sizes=(150, 600), width=10_000)
    with local.loader() as loader:  # The data may move between a disk and a bucket.
        rows = iter(loader)
        list(itertools.islice(rows, 700))
        state = json.loads(json.dumps(loader.state_dict()))
        rest = list(map(plain, rows))
    with remote().loader() as loader:
        loader.load_state_dict(state)
        bucket.fetched()
        assert list(map(plain, loader)) == rest
    # A row group is decoded from its start, and holds 200 of the 750 rows.
    assert bucket.fetched() < total_bytes(tmp_path) * (0.3 if form == "parquet" else 0.12)


@pytest.mark.parametrize("way", ["tfrecord", "varying", "tar", "tgz", "parquet", "txt", "indexed", "mixed"])
def test_each_of_four_ranks_fetches_only_its_share(bucket, tmp_path, way):
    local, remote = stored(bucket, tmp_path, way if way in FORMATS else "varying", sizes=[36] * 8, width=40_000)
    options = {"index": tmp_path / "index"} if way == "indexed" else {}
    if options:
        len(read_records(tmp_path / "files", **options))
    found = []
    for rank in range(4):
        bucket.fetched()
        rows = remote(**options).distribute(rank, 4)
        found += listed(rows.shuffle(10) if way == "mixed" else rows)
        assert bucket.fetched() <= 1.1 * total_bytes(tmp_path) / 4
    assert sorted(map(repr, found)) == sorted(map(repr, listed(local)))


def test_no_byte_is_fetched_twice_where_a_header_lies_across_two_requests(bucket, tmp_path):
    records = [bytes((8 << 20) - 16 - 5), b"across", b"last"]
    stoker.write_tfrecord(records, tmp_path / "r")
    url = bucket.put("r", (tmp_path / "r").read_bytes())
    assert list(stoker.read_tfrecord(url, parse=False, storage_options=bucket.options)) == records
    assert bucket.fetched() == (tmp_path / "r").stat().st_size


def test_only_the_chosen_columns_of_parquet_are_fetched(bucket, tmp_path):
    _, remote = stored(bucket, tmp_path, "parquet", sizes=(300,), width=20_000)
    assert listed(remote(columns=["id"])) == [{"id": n} for n in range(300)]
    assert bucket.fetched() < total_bytes(tmp_path) / 20


def test_folders_of_a_bucket_are_parquet_columns(bucket, tmp_path):
    for year in (2023, 2024):
        (tmp_path / f"run=1/year={year}").mkdir(parents=True)
        pq.write_table(pa.table({"n": [year - 2000]}), tmp_path / f"run=1/year={year}/0.parquet")
    url, expected = bucket.upload(tmp_path), [{"n": 23, "year": 2023}, {"n": 24, "year": 2024}]
    for pattern in ("run=1", "run=1/", "run=1/*/*.parquet"):
        assert listed(stoker.read_parquet(f"{url}/{pattern}", storage_options=bucket.options)) == expected


def test_requests_overlap_across_the_ends_of_small_files(bucket, tmp_path):
    local, remote = stored(bucket, tmp_path, "tfrecord", sizes=[2] * 12)
    rows = remote()

    def hold_the_first_until_others_come(request):
        if "part-000" in request.path:
            assert eventually(lambda: len({other.path for other in bucket.proxy.requests}) >= 4)

    bucket.fetched()
    bucket.proxy.fault = hold_the_first_until_others_come
    assert list(map(plain, rows)) == listed(local)
    assert len(bucket.proxy.requests) == 12


def test_a_reader_that_has_had_to_wait_looks_further_ahead(bucket, tmp_path):
    _, remote = stored(bucket, tmp_path, "tfrecord", sizes=[1] * 40)
    rows, arrived, overlaps = remote(), [], []

    def slow(request):
        arrived.append(request)
        time.sleep(0.3)
        overlaps.append(len(arrived) - len(overlaps))

    bucket.proxy.fault = slow
    assert rows.count() == 40
    assert max(overlaps) > 6


def test_neighbouring_records_share_a_request(bucket, tmp_path):
    _, remote = stored(bucket, tmp_path, "varying", sizes=(2000,), width=200)
    rows = remote(index=tmp_path / "index").batch(500)
    assert len(rows) == 4
    bucket.fetched()
    assert np.concatenate([batch["id"] for batch in rows]).tolist() == list(range(2000))
    assert len(bucket.proxy.requests) <= 4


def test_what_is_fetched_ahead_stays_inside_the_budget(bucket, tmp_path):
    _, remote = stored(bucket, tmp_path, "tfrecord", sizes=[100] * 4, width=100_000)
    bucket.proxy.delay = 0.005  # A reader that has to wait looks further ahead.
    with remote().loader(memory="8MB") as loader:
        for taken, _ in enumerate(loader):
            assert bucket.proxy.sent_bytes() - taken * 100_000 < 8_000_000
    assert taken == 399


def test_a_glance_at_the_first_row_fetches_little(bucket, tmp_path):
    _, remote = stored(bucket, tmp_path, "tfrecord", sizes=[10] * 8)
    assert remote().peek()["id"] == 0
    assert {request.path[-12:] for request in bucket.proxy.requests if not request.query} == {"000.tfrecord"}


def test_whole_files_load_and_pair_up(bucket):
    for n in range(5):
        bucket.put(f"a/{n}.json", b"[%d]" % n)
        bucket.put(f"b/{n}.txt", b"text %d" % n)
    pairs = stoker.read_files({"a": f"{bucket.url}/a", "b": f"{bucket.url}/b/*.txt"}, storage_options=bucket.options)
    assert listed(pairs) == [{"a": [n], "b": f"text {n}"} for n in range(5)]
    assert stoker.load(f"{bucket.url}/a/3.json", storage_options=bucket.options) == [3]
    names = stoker.list_files(f"{bucket.url}/a", storage_options=bucket.options)
    for executor in ("threads", "processes"):  # A listed name keeps the way to its object.
        assert listed(names.map(stoker.load, executor=executor)) == [[n] for n in range(5)]


def test_local_and_remote_files_mix_in_one_list(bucket, tmp_path):
    local, _ = stored(bucket, tmp_path, "varying")
    paths = [f"file://{tmp_path}/files/part-000.varying", f"{bucket.url}/part-001.varying"]
    rows = read_records([*paths, tmp_path / "files/part-002.varying"], storage_options=bucket.options)
    assert listed(rows) == listed(local)
    assert listed(rows.shuffle()) == listed(local.shuffle())


@pytest.mark.parametrize("damage", ["header", "payload", "cut"])
def test_a_damaged_object_loses_the_same_records_as_a_damaged_file(bucket, tmp_path, damage):
    local, remote = stored(bucket, tmp_path, "tfrecord", sizes=(100,))
    path = tmp_path / "files/part-000.tfrecord"
    data = bytearray(path.read_bytes())
    data[len(data) // 2 + (damage != "header") * 100] ^= 0xFF
    path.write_bytes(data[:-5] if damage == "cut" else data)
    url = bucket.put(path.name, path.read_bytes())
    assert listed(remote().ignore_errors()) == listed(local.ignore_errors())
    with pytest.raises(stoker.DataError, match=f"{url}, record 50 "):
        listed(remote())


def test_a_cache_of_remote_rows_is_found_again_until_an_object_changes(bucket, tmp_path):
    local, remote = stored(bucket, tmp_path, "tfrecord")
    assert listed(remote().cache(tmp_path / "cache")) == listed(local)
    bucket.fetched()
    assert listed(remote().cache(tmp_path / "cache")) == listed(local)
    assert bucket.fetched() < total_bytes(tmp_path) / 4
    bucket.put("part-001.tfrecord", (tmp_path / "files/part-002.tfrecord").read_bytes())
    assert len(listed(remote().cache(tmp_path / "cache"))) == 90


def test_no_thread_outlasts_a_pass_that_is_dropped(bucket, tmp_path):
    _, remote = stored(bucket, tmp_path, "tfrecord")
    for _ in range(20):
        next(iter(remote()))
    assert eventually(lambda: not stoker_threads())


@pytest.mark.parametrize("form", ["tfrecord", "parquet"])
def test_a_script_ends_cleanly_with_requests_under_way(bucket, tmp_path, form):
    stored(bucket, tmp_path, form, sizes=[20] * 20)
    bucket.proxy.delay = 0.02
    script = f"""
        import sys, stoker
        rows = iter(stoker.read_{form}(sys.argv[1], storage_options={bucket.options}))
        for _ in range(50):
            next(rows)
    """
    ended = run_script(script, bucket.url)
    assert (ended.returncode, ended.stderr) == (0, "")


def test_a_fork_can_read_through_an_asynchronous_file_system():
    ended = run_script("""
        import os, fsspec.asyn, stoker

        class Letters(fsspec.asyn.AsyncFileSystem):
            protocol = "letters"

            async def _info(self, path):
                return {"name": path, "type": "file", "size": 4}

            async def _cat_file(self, path, start, end):
                return b"a\\nb\\n"[start:end]

        fsspec.register_implementation("letters", Letters)
        lines = stoker.read_text("letters://host/a.txt")
        print(*lines, flush=True)
        os.wait() if os.fork() else print(*lines)
    """)
    assert ended.stdout == "a b\n" * 2, ended.stderr


def test_forks_of_a_process_that_has_read_can_read_too(bucket):
    script = f"""
        import os, sys, stoker
        from stoker.storage.remote import obstore_reader
        obstore_reader.is_worthwhile = lambda *_: True
        lines = stoker.read_text(sys.argv[1], storage_options={bucket.options})
        while "obstore" not in sys.modules:
            list(lines)
        for generation in range(3):
            print(*lines, flush=True)
            if os.fork():
                os.wait()
                print(*lines, flush=True)
                break
    """
    ended = run_script(script, bucket.put("a.txt", b"a\nb\n"))
    assert ended.stdout == "a b\n" * 6, ended.stderr


@pytest.mark.parametrize("form", ["tfrecord", "tar", "parquet", "csv", "packed.h5", "npy"])
def test_inspect_shows_an_object_as_it_shows_a_file(bucket, tmp_path, form):
    stored(bucket, tmp_path, form, sizes=(30,))
    variables = {f"AWS_{name.upper()}": value for name, value in bucket.options.items() if isinstance(value, str)}
    shown = []
    for folder in (bucket.url, str(tmp_path / "files")):
        script = "from stoker.cli import main; main()"
        ended = run_script(script, "inspect", f"{folder}/part-000.{form}", env=os.environ | variables)
        assert ended.returncode == 0, ended.stderr
        shown.append(ended.stdout.replace(folder, ""))
    assert shown[0] == shown[1]


def test_an_image_folder_is_read_from_a_bucket(bucket):
    for name in ("cat/1.jpg", "cat/2.png", "dog/3.jpg", "dog/notes.txt"):
        bucket.put(name, name.encode())
    images = stoker.read_image_folder(bucket.url, storage_options=bucket.options)
    expected = [(b"cat/1.jpg", 0), (b"cat/2.png", 0), (b"dog/3.jpg", 1)]
    assert [(row["image"], row["label"]) for row in images] == expected
