"""The trace, against the rules of Chrome's JSON format."""

import itertools
import json
from dataclasses import replace

import page_kit as kit
import pytest

from stoker.diagnose.findings import Span
from stoker.diagnose.trace import events


def tracks(trace):
    found = trace["traceEvents"]
    names = {(event["pid"], event["tid"]): event["args"]["name"] for event in found if event["name"] == "thread_name"}
    slices = {name: [] for name in names.values()}
    for event in found:
        if event["ph"] == "X":
            slices[names[event["pid"], event["tid"]]].append((event["name"], event["ts"], event["dur"]))
    return slices


def test_each_span_is_a_slice_in_microseconds_on_its_own_thread(tmp_path):
    spans = (Span(None, "trainer", 1.0, 0.5), Span(1, "process 7", 1.25, 0.002), Span(2, "process 7", 2.0, 0.000004))
    replace(kit.bound(), timeline=spans).save(tmp_path / "run.trace.json")
    assert tracks(json.loads((tmp_path / "run.trace.json").read_text())) == {
        "trainer": [("waiting for input", 1_000_000, 500_000)],
        "process 7": [("map(decode)", 1_250_000, 2000), ("map(augment)", 2_000_000, 4)],
    }


def test_rounding_never_makes_neighbours_overlap():
    spans = tuple(Span(0, "thread 1", 1000 + step * 1.5e-6, 1.5e-6) for step in range(500))
    slices = tracks(events(replace(kit.bound(), timeline=spans)))["thread 1"]
    assert all(start + length <= after for (_, start, length), (_, after, _) in itertools.pairwise(slices))
    assert sum(length for _, _, length in slices) == 750


@pytest.mark.parametrize("report", [kit.bound, kit.watched, kit.too_short])
def test_a_trace_is_plain_json_and_carries_the_verdict(report):
    trace = events(report())
    assert json.loads(json.dumps(trace, allow_nan=False)) == trace
    [mark] = (event for event in trace["traceEvents"] if event["ph"] == "i")
    assert mark["args"]["verdict"] == report().verdict


def test_names_that_utf8_cannot_hold_are_spelled_out():
    trace = json.loads(json.dumps(events(kit.named('"\udc80\x00')), ensure_ascii=False).encode())
    assert tracks(trace) == {r'"\udc80\x00': [(r'"\udc80\x00', 0, 1_000_000)]}
