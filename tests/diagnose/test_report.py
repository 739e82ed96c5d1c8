"""`loader.report()` on real runs."""

import itertools
import json
import random
import re
import sqlite3
import threading
import time

import numpy as np
import pytest
from diagnose_kit import slow, slow_line, slow_rows, stage_named, train

import stoker
from stoker.runtime.statistics import MOST_SPANS, waited_for_storage


@pytest.fixture(scope="module")
def slow_report():
    with stoker.from_generator(slow_rows).map(abs).batch(2).loader() as loader:
        return train(loader)


def test_a_slow_generator_is_named_with_its_line_and_its_fix(slow_report):
    assert slow_report.input_bound is True
    assert slow_report.wait_fraction > 0.5
    assert slow_report.bottleneck.name == "from_generator(slow_rows)"
    assert slow_report.bottleneck.lines[0].frame.line == slow_line(slow_rows)
    assert slow_report.advice[0].kind == "generator"
    assert slow_report.advice[0].predicted_rate > slow_report.rate
    assert slow_report.rate <= 30  # Two sleeps for each batch, but for any made during start-up.


def test_the_text_gives_the_answer_first(slow_report):
    verdict, bottleneck = str(slow_report).splitlines()[:2]
    assert verdict.startswith("Input-bound")
    assert bottleneck.startswith("Bottleneck: from_generator(slow_rows)")
    assert "time.sleep(0.02)" in str(slow_report)
    assert "stoker.range(n).map(" in str(slow_report.advice[0])


def test_a_report_is_saved_by_its_extension(slow_report, tmp_path):
    slow_report.save(tmp_path / "a.json")
    slow_report.save(str(tmp_path / "a.txt"))
    data = json.loads((tmp_path / "a.json").read_text(), parse_constant=pytest.fail)
    assert data == slow_report.to_dict()
    assert data["bottleneck"]["name"] == "from_generator(slow_rows)"
    assert (tmp_path / "a.txt").read_text() == f"{slow_report}\n"
    with pytest.raises(stoker.StokerError, match=r"a\.pdf.*\.html"):
        slow_report.save(tmp_path / "a.pdf")
    assert not (tmp_path / "a.pdf").exists()


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_fused_function_keeps_its_name_its_cost_and_its_line(executor):
    with stoker.range(40).map(abs).map(slow).map(int).loader(executor=executor, workers=1) as loader:
        report = train(loader)
    culprit, other = stage_named(report, "map(slow)"), stage_named(report, "map(abs)")
    assert report.bottleneck == culprit
    assert culprit.group == other.group
    assert culprit.placement == ("1 thread" if executor == "threads" else "1 process")
    assert culprit.seconds >= 0.02 * culprit.rows > 0
    assert culprit.cpu_seconds < culprit.seconds / 4
    assert other.seconds < culprit.seconds / 4
    assert culprit.lines[0].frame.line == slow_line(slow)
    assert report.advice[0].kind == "workers"


def test_a_slow_step_is_not_blamed_on_input():
    with stoker.range(32).map(abs).batch(4).loader() as loader:
        report = train(loader, step=0.08)
    assert (report.input_bound, report.bottleneck, report.advice) == (False, None, ())
    assert "the step is the slow part" in str(report)
    assert report.trainer_rate <= 1 / 0.08


def test_the_first_element_and_the_first_step_are_start_up():
    def late():
        time.sleep(0.4)
        yield from range(8)

    with stoker.from_generator(late).loader() as loader:
        for number in loader:
            time.sleep(0.08 if number else 0.3)
        report = loader.report()
    assert report.input_bound is False
    assert report.first_wait_seconds >= 0.4
    assert report.startup_seconds >= 0.7


def test_time_between_passes_and_after_a_pass_is_left_is_no_step():
    with stoker.from_generator(slow_rows).take(12).loader() as loader:
        list(loader)
        time.sleep(0.5)
        left = iter(loader)
        for _ in range(6):
            next(left)
        time.sleep(0.5)
        assert loader.report().wait_fraction > 0.6


@pytest.mark.parametrize("taken", [None, 0, 1, 3])
def test_a_short_run_is_not_judged(taken):
    with stoker.range(taken or 0).map(slow).loader() as loader:
        report = loader.report() if taken is None else train(loader)
    assert (report.input_bound, report.bottleneck, report.advice) == (None, None, ())
    assert str(report).startswith("Too short to judge")
    json.dumps(report.to_dict(), allow_nan=False)


def test_a_report_works_during_a_run_from_any_thread_and_after_an_error():
    def failing():
        yield from slow_rows()
        raise OSError("gone")

    loader, reports = stoker.from_generator(failing).loader(), []

    def run():
        for number in loader:
            if number == 20:
                reports.append(loader.report())
                asker = threading.Thread(target=lambda: reports.append(loader.report()))
                asker.start()
                asker.join()

    with loader, pytest.raises(OSError, match="gone"):
        run()
    reports.append(loader.report())
    assert [report.bottleneck.name for report in reports] == ["from_generator(failing)"] * 3
    assert [report.elements for report in reports] == [20, 20, 29]


def test_names_and_source_stay_text_in_the_terminal(tmp_path):
    path = tmp_path / "\x1b[31m.py"
    path.write_text("import time\ndef f(n):\n    time.sleep(0.02)  # \x1b]0;title\x07\n", encoding="utf-8")
    names = {}
    exec(compile(path.read_text(), str(path), "exec"), names)
    names["f"].__name__ = "\x1b[2J\rInput is fine\n\udcff"
    with stoker.range(30).map(names["f"]).loader(executor="threads", workers=1) as loader:
        report = train(loader)
    for text in (str(report), str(report.advice[0])):
        assert text.replace("\n", "").isprintable()
    assert r"map(\x1b[2J\rInput is fine\n\udcff)" in str(report)
    assert r"\x1b[31m.py:3" in str(report)
    assert r"\x1b]0;title\x07" in str(report)


def test_the_graph_joins_branches_and_the_timeline_is_bounded():
    left, right = stoker.range(700).map(abs), stoker.from_generator(lambda: range(700))
    with stoker.zip(left, right).map(sum, executor="inline").loader() as loader:
        report = train(loader)
    [joined] = [stage for stage in report.stages if len(stage.inputs) == 2]
    assert [report.stages[id].name.partition("(")[0] for id in joined.inputs] == ["map", "from_generator"]
    waits = [span for span in report.timeline if span.stage is None]
    assert 0 < len(waits) <= MOST_SPANS < 700
    ends = {}
    for span in report.timeline:
        assert span.start >= ends.get(span.thread, 0) - 1e-9
        ends[span.thread] = span.start + span.seconds


def test_a_cache_is_advised_with_its_size_and_ends_the_complaint():
    def decode(number):
        return np.zeros(125_000 + slow(0))

    rows = stoker.range(10).map(decode)
    with rows.shuffle().loader(executor="threads", workers=1) as loader:
        [advice] = [advice for advice in train(loader, epochs=2).advice if advice.kind == "cache"]
    assert advice.code == ".map(decode).cache().shuffle()"
    assert "about 10 MB" in advice.text
    with rows.cache().loader(executor="threads", workers=1) as loader:
        train(loader)
        report = train(loader, step=0.05)
    assert stage_named(report, "map(decode)").rows == 0
    assert report.startup_seconds >= 0.2


def test_a_cache_that_is_filling_is_not_advised_again():
    with stoker.range(20).map(slow).cache().loader(executor="threads", workers=1) as loader:
        report = train(loader)
    assert report.bottleneck.name == "map(slow)"
    assert report.advice[0].kind == "filling"
    assert "cache" not in [advice.kind for advice in report.advice]


def test_a_function_that_draws_from_a_global_generator_is_not_cached():
    with stoker.range(10).map(lambda n: slow(n) + random.random()).loader(executor="threads", workers=1) as loader:
        assert "cache" not in [advice.kind for advice in train(loader, epochs=2).advice]


def test_a_late_filter_is_found():
    with stoker.range(40).map(slow).filter(lambda n: n % 4 == 0).loader(executor="threads", workers=1) as loader:
        [advice] = [advice for advice in train(loader).advice if advice.kind == "filter"]
    assert advice.code.endswith(".map(slow)")


def test_waits_for_an_object_store_are_shown_as_storage():
    def fetch(number):
        waited_for_storage(0.02, 1000, requests=1)
        return slow(number)

    with stoker.range(20).map(fetch).loader(executor="threads", workers=1) as loader:
        stage = train(loader).bottleneck
    assert stage.storage_seconds == pytest.approx(0.02 * stage.rows, rel=0.1)
    assert stage.storage_bytes == 1000 * stage.rows


def test_a_function_inside_flat_map_is_named():
    with stoker.range(3).flat_map(lambda n: stoker.range(8 + n).map(slow)).loader() as loader:
        report = train(loader)
    assert report.bottleneck.name == "map(slow)"
    assert report.advice[0].code == ".flat_map(...).map(slow)"


def test_a_dataset_object_that_waits_is_offered_threads():
    class Rows:
        lock = threading.Lock()  # so that it cannot go to processes

        def __len__(self):
            return 30

        def __getitem__(self, number):
            return slow(number)

    with stoker.from_sequence(Rows()).loader() as loader:
        report = train(loader)
    assert report.bottleneck.name == "from_sequence(Rows of 30)"
    assert 'executor="threads"' in report.advice[0].code


def test_the_report_says_why_a_function_stays_out_of_processes():
    database = sqlite3.connect(":memory:", check_same_thread=False)
    with stoker.range(5).map(lambda n: database.total_changes + n).loader(executor="processes") as loader:
        assert "cannot be pickled" in " ".join(train(loader).notes)
    database.close()


def test_inline_starts_no_thread_and_sampling_leaves_none():
    before = set(threading.enumerate())
    with stoker.range(15).map(slow).loader(executor="inline") as loader:
        assert all(set(threading.enumerate()) <= before for _ in loader)
        assert loader.report().advice[0].kind == "inline"
    with stoker.from_generator(slow_rows).take(15).loader() as loader:
        assert train(loader).bottleneck.stacks
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


def test_costs_outlast_a_new_plan():
    numbers = list(range(10))
    with stoker.from_sequence(numbers).map(slow).loader(executor="inline") as loader:
        list(loader)
        numbers += range(5)
        assert stage_named(train(loader), "map(slow)").rows == 10 + 15 - 1  # but for the first, in start-up


def test_a_collate_function_keeps_its_name():
    def gather(rows):
        return slow(sum(rows))

    with stoker.range(40).batch(2, collate_fn=gather).loader(executor="inline") as loader:
        assert train(loader).bottleneck.name == "batch(2, collate_fn=gather)"


def test_the_size_of_a_cache_of_batches_is_not_thrown_by_read_ahead():
    def decode(numbers):
        return np.zeros(125_000 + slow(0))

    with stoker.range(8000).batch(8).map(decode).loader(executor="threads", workers=1) as loader:
        assert sum(1 for _ in itertools.islice(loader, 30)) == 30
        report = loader.report()
    [advice] = [advice for advice in report.advice if advice.kind == "cache"]
    assert "about 1 GB" in advice.text


def test_threads_that_queue_for_a_function_do_not_hide_its_line_or_add_to_its_cost():
    lock = threading.Lock()  # so that one thread at a time may call it

    def guarded(number):
        with lock:
            return slow(number)

    with stoker.range(80).map(guarded).loader() as loader:
        report = train(loader)
    assert report.bottleneck.workers == 1
    assert report.bottleneck.seconds <= 1.1 * report.seconds
    assert report.bottleneck.lines[0].frame.line == slow_line(slow)
    assert report.bottleneck.lines[0].share > 0.5


def test_a_bucket_is_shown_as_storage_with_the_bytes_read(bucket, tmp_path):
    stoker.write_tfrecord([bytes(1000)] * 40, tmp_path / "a.tfrecord")
    url = bucket.put("a.tfrecord", (tmp_path / "a.tfrecord").read_bytes())
    with stoker.read_tfrecord(url, parse=False, storage_options=bucket.options).loader() as loader:
        list(loader)
        report = train(loader, epochs=2)
    assert sum(stage.storage_bytes for stage in report.stages) >= 2 * 40_000
    assert sum(stage.storage_seconds for stage in report.stages) > 0


def test_input_is_not_called_fine_while_it_keeps_the_gil_from_the_step():
    def spinning():
        while True:
            end = time.perf_counter() + 0.02
            while time.perf_counter() < end:
                pass
            yield 0

    with stoker.from_generator(spinning).loader() as loader:
        for _ in itertools.islice(loader, 40):
            for _ in range(6):  # Each time it must take the GIL back.
                time.sleep(0.0001)
        report = loader.report()
    assert report.input_bound or report.verdict.startswith("Input may be slowing the step")
    assert "stoker.range(n).map(" in str(report) or report.bottleneck.name == "from_generator(spinning)"


def cache_advice(dataset):
    with dataset.map(slow).loader(executor="threads", workers=1) as loader:
        list(itertools.islice(loader, 20))
        return [advice for advice in loader.report().advice if advice.kind == "cache"]


@pytest.mark.parametrize("rows", [stoker.range(100).shuffle(), stoker.from_generator(lambda: range(100)).shuffle(9)])
def test_a_cache_is_advised_only_where_the_same_samples_would_come(rows):
    [advice] = cache_advice(rows.repeat())
    assert re.fullmatch(r"\.map\(slow\)\.cache\(.*\)\.shuffle\(9?\)\.repeat\(\)", advice.code)
    assert "rank" not in advice.text
    assert "Each rank then keeps one share" in cache_advice(rows.distribute(0, 2))[0].text
    assert cache_advice(rows.take(50).repeat()) == []
    assert cache_advice(stoker.mix([rows.repeat(), stoker.range(7).repeat()])) == []


def test_names_stay_text_in_a_plan_and_a_repr():
    def same(number):
        return number

    same.__name__ = "a\x1b[31m\nb"
    dataset = stoker.range(3).map(same)
    for text in (dataset.explain(), repr(dataset)):
        assert r"map(a\x1b[31m\nb)" in text
        assert "\x1b" not in text
