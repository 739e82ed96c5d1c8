"""The timeline and the flame graph, under a mouse and a keyboard."""

from dataclasses import replace

import page_kit as kit
import pytest
from page_kit import boxes, press, tip

from stoker.diagnose.findings import Span, Stack


@pytest.fixture
def timeline(show):
    """Ten seconds: the loop waits in the first and the last, and the bottleneck works from 4 to 6."""
    spans = (Span(None, "trainer", 0.0, 1.0), Span(2, "process 7", 4.0, 2.0, 32), Span(None, "trainer", 9.0, 1.0))
    page = show(replace(kit.bound(), timeline=spans))
    page.locator(".st-timeline").scroll_into_view_if_needed()
    kit.settle(page)
    return page


def point(page, share, track):
    [plot] = boxes(page, ".st-timeline .st-plot")
    page.mouse.move(plot["left"] + share * plot["width"], plot["top"] + (track + 0.5) * plot["height"] / 2)


def painted(page):
    """The shares of the width at which the bottleneck's colour begins and ends."""
    return page.locator("canvas").evaluate("""canvas => {
        const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");  // Chromium warns of rereading.
        copy.drawImage(canvas, 0, 0);
        const { data } = copy.getImageData(0, canvas.height * 0.75, canvas.width, 1);
        const hot = Array.from({ length: canvas.width }, (_, x) => data[4 * x] > 200 && data[4 * x + 3] > 200);
        return [hot.indexOf(true) / canvas.width, hot.lastIndexOf(true) / canvas.width];
    }""")


def test_a_span_is_drawn_at_its_time_and_explains_itself(timeline):
    assert painted(timeline) == pytest.approx([0.4, 0.6], abs=0.01)
    point(timeline, 0.5, track=1)
    assert tip(timeline) == ["map(augment)", "2 s for 32 rows", "process 7, at 4.0000 s"]
    point(timeline, 0.5, track=0)
    assert tip(timeline) == []
    point(timeline, 0.95, track=0)
    assert tip(timeline) == ["waiting for input", "1 s", "trainer, at 9.0000 s"]


def test_dragging_zooms_the_timeline_to_that_stretch(timeline):
    point(timeline, 0.8, track=0)
    timeline.mouse.down()
    point(timeline, 0.3, track=1)
    timeline.mouse.up()
    assert painted(timeline) == pytest.approx([0.2, 0.6], abs=0.01)


def test_the_wheel_zooms_around_the_pointer_and_moves_sideways(timeline):
    [plot] = boxes(timeline, ".st-timeline .st-plot")
    canvas = timeline.locator("canvas")
    for _ in range(2):  # Each turn zooms by e ** 0.3466, the root of 2.
        canvas.dispatch_event(
            "wheel", {"ctrlKey": True, "deltaY": -34.66, "clientX": plot["left"] + plot["width"] * 0.4}
        )
    assert painted(timeline) == pytest.approx([0.4, 0.8], abs=0.01)
    canvas.dispatch_event("wheel", {"deltaX": plot["width"] / 4})
    assert painted(timeline) == pytest.approx([0.15, 0.55], abs=0.01)


def test_the_timeline_has_buttons_to_zoom_and_reset(timeline):
    timeline.get_by_label("Zoom in", exact=True).click()
    assert painted(timeline) == pytest.approx([0.3, 0.7], abs=0.01)
    timeline.locator(".st-timeline").get_by_text("Reset").click()
    assert timeline.locator(".st-axis span").first.text_content() == "0 s"


def test_the_keyboard_walks_and_zooms_the_timeline(timeline):
    timeline.locator(".st-timeline").get_by_text("Reset").focus()
    assert press(timeline, "Tab")[2] == "trainer, at 0.0000 s"
    assert press(timeline, "ArrowRight", "ArrowRight")[2] == "trainer, at 9.0000 s"
    assert press(timeline, "ArrowDown", "+", "+")[0] == "map(augment)"
    assert painted(timeline) == pytest.approx([0.1, 0.9], abs=0.01)


def widths(page):
    [plot] = boxes(page, ".st-flame .st-plot")
    names = page.locator(".st-box").evaluate_all("all => all.map(box => box.firstChild.textContent)")
    return {
        name: round(box["width"] / plot["width"], 2) for name, box in zip(names, boxes(page, ".st-box"), strict=True)
    }


def test_a_call_is_as_wide_as_its_samples_and_a_click_zooms_to_it(show):
    page = show(kit.bound())
    whole = {"map(augment)": 1, "augment:41": 0.75, "warp:12": 0.6, "rotate:1021": 0.6, "augment:44": 0.25}
    assert widths(page) == whole
    page.locator(".st-box", has_text="augment:41").click()
    assert widths(page) == {"map(augment)": 1, "augment:41": 1, "warp:12": 0.8, "rotate:1021": 0.8}
    page.locator(".st-flame").get_by_text("Reset").click()
    assert widths(page) == whole


def test_the_keyboard_walks_and_zooms_the_flame_graph(show):
    page = show(kit.bound())
    page.locator(".st-flame").get_by_text("Reset").focus()
    assert press(page, "Tab")[0] == "map(augment)"
    assert press(page, "ArrowDown", "ArrowRight", "Enter") == [
        "augment:44",
        "image += rng.normal(size=image.shape)",
        "/home/me/train.py:44",
        "25 samples, 25% of map(augment)",
    ]
    assert widths(page) == {"map(augment)": 1, "augment:44": 1}
    press(page, "Escape")
    assert widths(page)["augment:44"] == 0.25


def test_the_keyboard_reaches_a_call_that_is_too_thin_to_draw(show):
    report = kit.named("slow")
    stacks = (Stack((kit.WARP,), 99_999), Stack((kit.NOISE,), 1))
    page = show(replace(report, stages=(replace(report.stages[0], stacks=stacks),)))
    page.focus(".st-flame .st-plot")
    assert press(page, "ArrowDown", "ArrowRight")[0] == "augment:44"


def test_the_last_of_200_threads_and_the_bottom_of_a_deep_stack_can_be_reached(show):
    page = show(kit.huge())
    page.locator(".st-box").nth(1500).scroll_into_view_if_needed()
    kit.settle(page)
    page.locator(".st-box").nth(1500).hover()
    assert tip(page) == ["level1499:1499", "deep.py:1499", "9 samples, 90% of map(f150)"]
    page.mouse.move(0, 0)
    page.focus(".st-timeline .st-plot")
    page.locator(".st-timeline .st-plot").evaluate("""plot => {
        for (let n = 0; n < 205; n++) plot.dispatchEvent(new KeyboardEvent("keydown", { key: "ArrowDown" }));
    }""")
    assert press(page, "End")[2] == "thread 199, at 1.9000 s"
