"""`executor="ray"` on a real cluster of two nodes, with the output, state and errors of any other executor."""

import gc
import gzip
import io
import itertools
import json
import os
import random
import re
import shutil
import signal
import tarfile
import tempfile
import threading
import time
import traceback
import warnings
from pathlib import Path
from random import Random

import numpy as np
import psutil
import pytest
from naive import interpret, outcome, plain
from processes import eventually, run_script, start_script, stoker_threads
from programs import Parts, TableOfColumns, build, loader_of, random_program, through_json

import stoker

# Ray leaves the files of its logs open, and warns of changes to come.
pytestmark = [
    pytest.mark.filterwarnings("ignore::ResourceWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning:ray"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning:ray"),
]

NODE = {"num_cpus": 1, "object_store_memory": 100 << 20}


@pytest.fixture(scope="module")
def cluster(loopback_only, lacking):
    """Two nodes with a CPU each. This process is connected to the first."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tempfile.mkdtemp(prefix="ray")  # Short, since it holds sockets.
        settings = {
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_TMPDIR": folder,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # With this Ray does not look for an outside address.
            "RAY_AUTH_TOKEN": "for-tests",
            "RAY_memory_monitor_refresh_ms": "0",
            "RAY_worker_niceness": "0",
            "STOKER_CACHE_DIR": f"{folder}/cache",
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        patch.delenv("RAY_ADDRESS", raising=False)
        try:
            import ray
            from ray.cluster_utils import Cluster
        except ImportError:
            lacking("needs ray")
        nodes = Cluster()
        try:
            quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "task_retry_delay_ms": 0}
            nodes.add_node(**NODE, include_dashboard=False, _system_config=quick)
            nodes.add_node(**NODE)
            ray.init(address=nodes.address, log_to_driver=False)
            yield nodes
        finally:
            ray.shutdown()
            nodes.shutdown()
            shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def ray(cluster):
    import ray

    return ray


def on_ray(dataset, **settings):
    with dataset.loader(executor="ray", **settings) as loader:
        return list(loader)


def node_id(_=None):
    import ray

    return ray.get_runtime_context().get_node_id()


def is_idle(ray):
    return ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"] and not stoker_threads()


def test_the_work_is_spread_over_the_nodes_and_the_width_follows_their_cpus(ray, tmp_path):
    def meet(n):
        (tmp_path / node_id()).touch()
        eventually(lambda: len(os.listdir(tmp_path)) == 2)
        return n, node_id(), os.getpid()

    with stoker.range(40).map(meet).loader(executor="ray") as loader:
        numbers, nodes, processes = zip(*loader, strict=True)
        assert "on Ray, up to 3 tasks at once: the cluster has 2 CPUs" in loader.explain()
        assert re.search(r"map\(meet\): 40 rows", loader.explain())
    assert numbers == tuple(range(40))
    assert set(nodes) == {node["NodeID"] for node in ray.nodes() if node["Alive"]}
    assert os.getpid() not in processes


def test_workers_caps_the_tasks_that_run_at_once(ray, tmp_path):
    def alone(n):
        (tmp_path / "busy").touch(exist_ok=False)
        time.sleep(0.005)
        (tmp_path / "busy").unlink()
        return n

    assert on_ray(stoker.range(60).map(alone), workers=1) == list(range(60))


def test_one_map_can_be_sent_while_the_others_stay(ray):
    dataset = stoker.range(8).map(lambda n: os.getpid(), executor="ray")
    pairs = list(dataset.map(lambda there: (there, os.getpid()), executor="threads"))
    assert len(pairs) == 8
    assert all(there != here == os.getpid() for there, here in pairs)


def test_threads_keeps_a_function_here_even_before_a_shuffle_of_batches(ray):
    dataset = stoker.range(8).map(lambda n: os.getpid(), executor="threads").batch(2).shuffle()
    assert np.concatenate(on_ray(dataset)).tolist() == [os.getpid()] * 8


def test_the_report_has_what_was_measured_on_the_cluster(ray):
    def slow(n):
        time.sleep(0.01)
        return n

    with loader_of(stoker.range(100).map(slow), executor="ray", chunk_rows=2) as loader:
        assert len(list(loader)) == 100
        (stage,) = [stage for stage in loader.report().stages if stage.name == "map(slow)"]
    assert stage.placement.startswith("Ray")
    assert stage.seconds >= 0.01 * stage.rows > 0


def test_random_pipelines_give_what_a_naive_interpreter_gives_and_resume_on_threads(ray, tmp_path):
    for draws in map(Random, range(7000, 7016)):
        program = random_program(draws)
        dataset, expected = build(program, str(tmp_path)), outcome(interpret(program))
        with loader_of(dataset, executor="ray", chunk_rows=draws.choice([None, 3, 7])) as loader:
            assert outcome(loader) == expected, program
        with loader_of(dataset, executor="threads") as here, loader_of(dataset, executor="ray") as there:
            whole = outcome(here)
            here.set_epoch(0)
            head = outcome(itertools.islice(there, 3))
            if head == outcome(itertools.islice(here, 3)) != whole:
                state = through_json(there.state_dict())
                rest = outcome(resumed(dataset, here.state_dict(), "threads"))
                assert outcome(resumed(dataset, state, "threads")) == rest, program


@pytest.mark.parametrize("source", [TableOfColumns(range(90)), Parts([range(40), range(40, 45), range(45, 90)])])
def test_sources_of_your_own_resume_on_ray_at_another_world_size(ray, source):
    seen, states = [], None
    for world, steps in ((2, 11), (3, None)):
        saved = []
        for rank in range(world):
            dataset = stoker.from_source(source).distribute(rank, world).shuffle(4)
            with loader_of(dataset, executor="ray", chunk_rows=7) as loader:
                if states:
                    loader.load_state_dict(states)
                seen += [int(np.sum(row["x"])) for row in itertools.islice(loader, steps)]
                saved.append(through_json(loader.state_dict()))
        states = saved
    assert sorted(seen) == list(range(90))


def test_a_short_split_of_your_own_is_read_on_ray_in_one_call(ray):
    class Where:
        def splits(self):
            return ["a", "b", "c"]

        def read(self, split, start):
            return ((split, n, start, os.getpid()) for n in range(start, 3000))

    with stoker.from_source(Where()).loader(executor="ray") as loader:
        rows = list(loader)
    assert [row[:3] for row in rows] == [(split, n, 0) for split in "abc" for n in range(3000)]
    assert os.getpid() not in {row[3] for row in rows}


def resumed(dataset, state, executor):
    with dataset.loader(executor=executor) as loader:
        loader.load_state_dict(state)
        yield from loader


ROWS, FILES = 1200, 3


def payload(n):
    return f"{n:06}" * (400 + n % 7)


def write(kind, folder):
    """Gives a dataset with about 3 MB in each file, which is more than one task reads at first."""
    for file in range(FILES):
        numbers, path = range(file * ROWS, (file + 1) * ROWS), folder / f"{file}.{kind}"
        if kind == "txt":
            path.write_text("".join(f"{payload(n)}\n" for n in numbers))
        elif kind == "txt.gz":
            path.write_bytes(gzip.compress("".join(f"{payload(n)}\n" for n in numbers).encode()))
        elif kind == "csv":
            path.write_text("text\n" + "".join(f"x{payload(n)}\n" for n in numbers))
        elif kind == "jsonl":
            path.write_text("".join(json.dumps({"text": payload(n)}) + "\n" for n in numbers))
        elif kind == "parquet":
            import pyarrow.parquet

            pyarrow.parquet.write_table(pyarrow.table({"text": [*map(payload, numbers)]}), path, row_group_size=500)
        elif kind == "tfrecord":
            stoker.write_tfrecord(stoker.from_sequence([{"text": payload(n).encode()} for n in numbers]), path)
        else:
            with tarfile.open(path, "w") as archive:
                for n in numbers:
                    member = tarfile.TarInfo(f"{n}.txt")
                    member.size = len(payload(n))
                    archive.addfile(member, io.BytesIO(payload(n).encode()))
    return read(kind, str(folder / f"*.{kind}"))


def read(kind, paths, **options):
    if kind == "tfrecord":
        return stoker.read_tfrecord(paths, {"text": stoker.Fixed("bytes")}, **options)
    readers = {"csv": "csv", "jsonl": "jsonl", "parquet": "parquet", "tar": "webdataset"}
    return getattr(stoker, f"read_{readers.get(kind, 'text')}")(paths, **options)


def number_in(row):
    text = row if isinstance(row, str) else row.get("text") or row["txt"]
    return int(text[-6:])


def bytes_read():
    return psutil.Process().io_counters().read_chars


@pytest.mark.parametrize("kind", ["txt", "csv", "jsonl", "parquet", "tfrecord", "tar"])
def test_a_stream_is_read_and_mapped_on_the_cluster_and_not_on_this_host(kind, ray, tmp_path):
    source = write(kind, tmp_path)
    with source.map(number_in).batch(100).loader(executor="ray") as loader:
        assert np.concatenate(list(loader)).tolist() == list(range(ROWS * FILES))
        before = bytes_read()
        assert sum(map(len, loader)) == ROWS * FILES
        assert bytes_read() - before < sum(path.stat().st_size for path in tmp_path.iterdir()) / 10
        assert re.search(r"find \w+, on Ray\n(.*\n)?.* \+ map\(number_in\)\n +on Ray", loader.explain())

    mixed = source.distribute(1, 2).shuffle(50).map(number_in)
    expected = list(mixed.loader(executor="threads"))
    with mixed.loader(executor="ray") as loader:
        assert list(itertools.islice(loader, 700)) == expected[:700]
        state = loader.state_dict()
    assert list(resumed(mixed, state, "ray")) == list(resumed(mixed, state, "threads")) == expected[700:]

    sliced = source.skip(5).shard(2, 1).take(ROWS).shuffle(50).map(number_in)
    assert list(sliced.loader(executor="ray")) == list(sliced.loader(executor="threads"))


def test_a_compressed_stream_is_unpacked_here_and_mapped_there(ray, tmp_path):
    with write("txt.gz", tmp_path).map(number_in).loader(executor="ray") as loader:
        assert list(loader) == list(range(ROWS * FILES))
        assert re.search(r"find lines\n(.*\n)?.* \+ map\(number_in\)\n +on Ray", loader.explain())


@pytest.mark.parametrize("kind", ["tfrecord", "tar"])
def test_with_random_access_only_positions_go_out(kind, ray, tmp_path):
    dataset = write(kind, tmp_path).shuffle().map(number_in)
    expected = list(dataset.loader(executor="threads"))
    before = bytes_read()
    assert on_ray(dataset) == expected != sorted(expected) == list(range(ROWS * FILES))
    assert bytes_read() - before < sum(path.stat().st_size for path in tmp_path.iterdir()) / 10


def test_the_index_travels_with_the_job_and_is_not_built_again(ray, tmp_path, cache_folder):
    dataset = write("tfrecord", tmp_path).shuffle().map(number_in)
    expected = list(dataset)
    shutil.rmtree(cache_folder)
    assert on_ray(dataset) == expected
    assert not cache_folder.exists()
    assert not list(Path(os.environ["RAY_TMPDIR"]).glob("cache/**/*.index"))


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_cache_is_filled_by_the_cluster_once(on_disk, shuffled, ray, tmp_path):
    dataset = stoker.range(20).map(lambda n: (n, os.getpid(), os.urandom(4))).cache(tmp_path if on_disk else None)
    dataset = (dataset.shuffle() if shuffled else dataset).map(lambda row: row)
    rows = sorted(on_ray(dataset))
    assert [(n, process != os.getpid()) for n, process, _ in rows] == [(n, True) for n in range(20)]
    assert sorted(on_ray(dataset)) == rows


def test_a_cache_notices_a_change_to_a_file_that_the_cluster_opened(ray, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = stoker.range(1).map(lambda n: Path(f"{n}.txt").read_text()).cache("cache")
    for text in ("old", "mended"):
        Path("0.txt").write_text(text)
        assert on_ray(dataset) == [text]


def test_the_jobs_of_datasets_within_elements_do_not_pile_up(ray):
    references = ray._private.worker.global_worker.core_worker.get_all_reference_counts
    before = set(references())
    dataset = stoker.range(10).flat_map(lambda n: stoker.range(64).map(lambda m: n + m), executor="threads")
    with dataset.loader(executor="ray") as loader:
        rows = iter(loader)
        assert list(itertools.islice(rows, 10 * 64)) == [n + m for n in range(10) for m in range(64)]
        gc.collect()
        assert eventually(lambda: len(set(references()) - before) < 5)


def test_datasets_within_elements_are_interleaved(ray, tmp_path):
    write("jsonl", tmp_path)
    dataset = stoker.list_files(str(tmp_path)).interleave(lambda path: stoker.read_jsonl(path).map(number_in), 3)
    assert on_ray(dataset) == [file * ROWS + row for row in range(ROWS) for file in range(FILES)]


@pytest.mark.parametrize("kind", ["tfrecord", "tar", "parquet", "jsonl"])
def test_the_cluster_reads_from_a_bucket(kind, ray, bucket, tmp_path):
    local = write(kind, tmp_path)
    remote = read(kind, f"{bucket.upload(tmp_path)}/", storage_options=bucket.options)
    with remote.map(number_in).loader(executor="ray") as loader:
        assert list(loader) == list(range(ROWS * FILES))
        assert re.search(r"find \w+, on Ray", loader.explain())
        there = loader.report().stages
        bucket.fetched()
        list(loader)
        fetched = bucket.fetched()
    with remote.map(number_in).loader(executor="threads") as loader:
        list(loader)
        assert fetched < 1.1 * bucket.fetched()
        assert [stage.name for stage in there] == [stage.name for stage in loader.report().stages]
    assert there[0].placement == "Ray"
    assert there[0].storage_bytes > 0
    if kind in ("tfrecord", "tar"):
        with warnings.catch_warnings(action="ignore"):  # of the cost of so many small requests
            assert on_ray(remote.shuffle().take(50).map(number_in)) == list(local.shuffle().take(50).map(number_in))


@pytest.mark.filterwarnings("ignore:A full shuffle")
def test_nodes_fetch_an_index_too_large_to_travel_and_scan_nothing(ray, bucket, tmp_path, cache_folder, monkeypatch):
    monkeypatch.setattr("stoker.formats.offsets.index.IN_MEMORY_BYTES", 0)
    local = write("tfrecord", tmp_path)
    remote = read("tfrecord", f"{bucket.upload(tmp_path)}/", storage_options=bucket.options, index=f"{bucket.url}-i")
    assert len(remote) == ROWS * FILES
    shutil.rmtree(cache_folder)
    bucket.fetched()
    assert on_ray(remote.shuffle().take(20).map(number_in)) == list(local.shuffle().take(20).map(number_in))
    assert bucket.fetched() < 1_000_000


def test_records_that_only_seem_to_be_of_one_size_are_all_found(ray, tmp_path):
    texts = [b"a" * size for size in [20] * 50 + [10, 30] + [20] * 50]
    stoker.write_tfrecord(stoker.from_sequence([{"text": text} for text in texts]), tmp_path / "a")
    source = stoker.read_tfrecord(tmp_path / "a", {"text": stoker.Fixed("bytes")})
    assert on_ray(source.map(lambda row: row["text"])) == texts


@pytest.mark.parametrize("kind", ["tfrecord", "parquet", "jsonl"])
def test_damage_is_skipped_and_listed_as_on_threads(kind, ray, tmp_path):
    write(kind, tmp_path)
    path = tmp_path / f"1.{kind}"
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 40] = b'\xff"' * 20
    path.write_bytes(data[: -100 if kind != "parquet" else None])
    dataset = getattr(stoker, f"read_{kind}")(str(tmp_path)).ignore_errors()
    with dataset.loader(executor="ray") as there, dataset.loader(executor="threads") as here:
        assert plain(list(there)) == plain(list(here))
        assert [*map(str, there.skipped)] == [*map(str, here.skipped)] != []


@pytest.mark.parametrize("kind", ["npy", "parquet"])
def test_batches_are_writable_and_never_change(kind, ray, tmp_path):
    values = np.arange(400_000, dtype=np.float64)
    if kind == "npy":
        np.save(tmp_path / "a.npy", values)
    else:
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.table({"x": values}), tmp_path / "a.parquet")
    dataset = getattr(stoker, f"read_{kind}")(tmp_path / f"a.{kind}").batch(50_000)
    batches = []
    with dataset.loader(executor="ray") as loader:
        for batch in itertools.chain(loader, loader):
            batches.append(batch if kind == "npy" else batch["x"])
            batches[-1] += 1
        assert "on Ray, up to" in loader.explain()
    np.testing.assert_array_equal(np.concatenate(batches), np.tile(values + 1, 2))


def test_small_rows_come_back_as_columns_and_make_the_same_batches(ray, monkeypatch):
    def row(n):
        return {"x": np.full(3, n, np.float32), "n": n if n < 290 else n / 2, "name": str(n)}

    rows = stoker.range(300).map(row)
    for dataset in (rows.padded_batch(32), rows.batch(32, collate_fn=repr), rows.batch(32)):
        assert repr(on_ray(dataset)) == repr(list(dataset.loader(executor="inline")))
    monkeypatch.delattr("stoker.operators.group.collate")
    assert len(on_ray(rows.take(256).batch(32))) == 8


def test_a_function_may_change_its_input_in_place(ray):
    def double(row):
        row *= 2
        return row

    rows = np.arange(200_000.0).reshape(4, -1)
    np.testing.assert_array_equal(on_ray(stoker.from_arrays(rows).map(double)), 2 * rows)


def test_an_error_keeps_its_type_traceback_and_note_and_comes_after_the_good_rows(ray):
    class Refusal(Exception):
        pass

    def picky(n):
        if n == 17:
            raise Refusal("not this one") from KeyError(n)
        return n

    seen = []
    with pytest.raises(Refusal, match="not this one") as caught:
        seen.extend(stoker.range(40).map(picky).loader(executor="ray"))
    assert seen == list(range(17))
    assert caught.value.__notes__ == ["Raised in map(picky), for element 17 of range(40)."]
    assert traceback.extract_tb(caught.tb)[-1].name == "picky"
    assert isinstance(caught.value.__cause__, KeyError)


def test_seed_globals_draws_what_it_draws_inline(ray):
    dataset = stoker.range(30).map(lambda n: (random.random(), np.random.random()), seed_globals=True)
    drawn = on_ray(dataset)
    assert drawn == list(dataset.loader(executor="inline"))
    assert len(set(itertools.chain(*drawn))) == 60


def test_rows_in_flight_stay_within_the_memory_budget(ray):
    with (
        stoker.range(60).map(lambda n: np.full(1_000_000, n, np.uint8)).loader(executor="ray", memory="16MB") as loader
    ):
        assert [row[0] for row in loader] == list(range(60))
        assert loader._resources.ledger.peak <= 16_000_000


def test_a_function_that_cannot_be_pickled_is_an_error_that_says_what_to_do(ray):
    lock = threading.Lock()
    with pytest.raises(stoker.WorkerError, match=r'cannot be pickled \(TypeError.*lock.*executor="threads"'):
        on_ray(stoker.range(4).map(lambda n: lock.locked()))


def test_results_that_cannot_travel_are_made_here_with_a_warning(ray, tmp_path, caplog):
    (tmp_path / "a.txt").write_text("3000\n2\n")
    dataset = stoker.read_text(tmp_path / "a.txt").flat_map(lambda line: (n for n in range(int(line))))
    assert on_ray(dataset) == [*range(3000), 0, 1]
    assert "not on Ray, since its results cannot be pickled" in caplog.text


def test_a_module_that_the_nodes_lack_is_named(ray, tmp_path, monkeypatch):
    (tmp_path / "only_here.py").write_text("def same(n): return n")
    monkeypatch.syspath_prepend(tmp_path)
    from only_here import same

    (tmp_path / "only_here.py").unlink()
    with pytest.raises(stoker.WorkerError, match=r"cannot run on Ray node .*No module named 'only_here'.*runtime_env"):
        on_ray(stoker.range(4).map(same))


@pytest.mark.parametrize("shuffled", [False, True])
def test_a_file_that_the_nodes_lack_is_an_error_even_with_ignore_errors(shuffled, ray, tmp_path):
    stoker.write_tfrecord(stoker.range(5).map(lambda n: {"n": n}), tmp_path / "a")
    with open(tmp_path / "a") as file:
        os.dup2(file.fileno(), 999)
    try:
        source = stoker.read_tfrecord("/proc/self/fd/999", {"n": stoker.Fixed("int64")})  # Only this process has it.
        dataset = (source.shuffle() if shuffled else source).ignore_errors()
        assert len(list(dataset)) == 5
        with pytest.raises(stoker.StorageError, match=r"(?s)fd/999: cannot be read.*Ray node.*shared file system"):
            on_ray(dataset)
    finally:
        os.close(999)


def test_a_cluster_with_no_free_cpu_is_an_error_and_not_a_hang(ray, monkeypatch):
    from ray.util import placement_group, remove_placement_group

    monkeypatch.setenv("STOKER_RAY_WAIT_SECONDS", "0.5")
    taken = placement_group([{"CPU": 1}] * 2)
    try:
        assert taken.wait(60)
        with pytest.raises(stoker.WorkerError, match="free CPU on the Ray cluster, but all its 2 CPUs are taken"):
            on_ray(stoker.range(4).map(abs))
    finally:
        remove_placement_group(taken)


def test_a_pass_says_so_while_other_work_has_every_cpu_and_then_goes_on(ray, monkeypatch, caplog):
    from ray.util import placement_group, remove_placement_group

    def numbers():
        yield 0
        assert eventually(lambda: seen)
        taken.append(placement_group([{"CPU": 1}] * 2))
        assert taken[0].wait(60)
        monkeypatch.setenv("STOKER_RAY_WAIT_SECONDS", "0.5")
        yield 1

    seen, taken = [], []
    monkeypatch.setattr("stoker.executors.ray.connection._QUIET_SECONDS", 0)
    with loader_of(stoker.from_generator(numbers).map(abs), executor="ray", chunk_rows=1) as loader:
        trainer = threading.Thread(target=seen.extend, args=[loader])
        trainer.start()
        try:
            assert eventually(lambda: re.search(r"map\(abs\) has had no result .* all 2 CPUs are taken", caplog.text))
        finally:
            remove_placement_group(taken[0])
            trainer.join()
    assert seen == [0, 1]


def test_a_break_ends_running_tasks_and_gives_the_cpus_back(ray, tmp_path):
    def stuck(n):
        if n:
            (tmp_path / str(os.getpid())).touch()
            time.sleep(1000)
        return n

    # One at a time, or stuck tasks could take both CPUs before the first has run.
    for _ in stoker.range(100).map(stuck, 1, executor="ray"):
        assert eventually(lambda: os.listdir(tmp_path))
        break
    assert eventually(lambda: is_idle(ray))


def test_closing_a_loader_frees_what_it_had_in_the_object_store(ray, tmp_path):
    references = ray._private.worker.global_worker.core_worker.get_all_reference_counts
    before = set(references())
    with write("parquet", tmp_path).shuffle(10).map(number_in).loader(executor="ray") as loader:
        rows = iter(loader)
        next(rows)
        assert set(references()) - before
    assert eventually(lambda: set(references()) <= before)


def test_a_worker_that_dies_once_costs_only_time(ray, tmp_path):
    def once(n):
        if n == 11 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os._exit(1)
        return n

    assert on_ray(stoker.range(30).map(once)) == list(range(30))
    assert (tmp_path / "died").exists()


def test_an_element_that_keeps_killing_workers_is_named_and_can_be_skipped(ray):
    dataset = stoker.range(4).map(lambda n: os._exit(1) if n == 2 else n).ignore_errors()
    with loader_of(dataset, executor="ray", chunk_rows=2) as loader:
        assert list(loader) == [0, 1, 3]
        (skipped,) = loader.skipped
    assert isinstance(skipped.error, stoker.WorkerError)
    assert "element 2 of range(4) died on the Ray cluster, 3 times" in str(skipped.error)


def test_without_a_cluster_none_is_started_and_one_that_runs_on_this_host_is_joined(cluster, tmp_path):
    script = """
        import os, sys, ray, stoker
        for address, folder in [("", sys.argv[1]), ("127.0.0.1:1", sys.argv[1]), ("", os.environ["RAY_TMPDIR"])]:
            os.environ.update(RAY_ADDRESS=address, RAY_TMPDIR=folder)
            try:
                print(list(stoker.range(4).map(abs, executor="ray")))
            except stoker.WorkerError as error:
                print(error, ray.is_initialized())
    """
    unset, wrong, found = run_script(script, tmp_path).stdout.splitlines()
    assert re.fullmatch(r".*needs a Ray cluster. Call ray.init.*RAY_ADDRESS.* False", unset)
    assert re.fullmatch(r".*at 127.0.0.1:1 cannot be joined.* False", wrong)
    assert found == "[0, 1, 2, 3]"


def test_a_node_that_lacks_stoker_is_named(cluster, tmp_path):
    # An editable install would find the package before any stand-in on the path.
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['stoker'] = None")
    script = """
        import sys, ray, stoker
        ray.init(sys.argv[1], runtime_env={"env_vars": {"PYTHONPATH": sys.argv[2]}})
        list(stoker.range(4).map(abs, executor="ray"))
    """
    errors = run_script(script, cluster.address, tmp_path).stderr  # Ray's own lines may come last.
    assert re.search(r"WorkerError: .* node \S+ cannot import Stoker .* Install the same version", errors)


def test_ray_address_is_joined_and_ctrl_c_leaves_nothing(cluster, ray, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    script = """
        import signal, time, stoker
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
        for n in stoker.range(100).map(lambda n: time.sleep(1000 * n) or n).loader(executor="ray", workers=1):
            print("got", n, flush=True)
    """
    with start_script(script) as process:
        try:
            assert process.stdout.readline() == "got 0\n"
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert "\nKeyboardInterrupt\n" in errors, errors
    assert errors.count("Traceback") == 1, errors
    assert eventually(lambda: is_idle(ray))


def test_the_example_in_the_docs_runs(cluster, ray, tmp_path, monkeypatch):
    (code,) = re.findall(r"```py\n(.*?)```", (Path(__file__).parents[3] / "docs/ray.md").read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    stoker.write_tfrecord(stoker.range(600).map(lambda n: {"x": np.full(16, n, np.float32)}), "train-0.tfrecord")
    exec(code, names := {})
    assert names["batch"].shape == (600 % 256, 16)


@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_killing_the_node_that_holds_a_streams_rows_and_runs_its_tasks_costs_only_time(kind, cluster, ray, tmp_path):
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    (victim,) = cluster.worker_nodes
    doomed, reached = victim.node_id, tmp_path / "reached"

    def number_and_node(row):
        if number_in(row) == 150 and node_id() == doomed:
            reached.touch()
            time.sleep(1000)
        return number_in(row), node_id()

    @ray.remote(num_cpus=1, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id(), soft=False))
    class Occupant:
        """Leaves all the work to the other node."""

    def kill():
        eventually(reached.exists)
        cluster.remove_node(victim, allow_graceful=False)
        ray.kill(occupant)

    dataset, occupant = write(kind, tmp_path).map(number_and_node), Occupant.remote()
    ray.get(occupant.__ray_ready__.remote())
    killer = threading.Thread(target=kill)
    killer.start()
    try:
        with loader_of(dataset, executor="ray", chunk_rows=100, workers=1) as loader:
            numbers, nodes = zip(*loader, strict=True)
    finally:
        killer.join()
        cluster.add_node(**NODE)
    assert numbers == tuple(range(ROWS * FILES))
    assert nodes == (doomed,) * 100 + (node_id(),) * (ROWS * FILES - 100)
