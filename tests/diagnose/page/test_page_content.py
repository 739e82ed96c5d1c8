"""What the page shows, and where."""

import itertools
from dataclasses import replace

import page_kit as kit
import pytest
from page_kit import boxes, press, tip

import stoker
from stoker.diagnose.findings import Line, Stack

HOSTILE = [
    ('</script><img src="x.png" onerror="alert(1)">', None),
    ("<!--<script></style></title></pre>]]>", None),
    ('" onfocus="alert(1)" x=\'&amp; ${alert(1)} {unit} \\', None),
    ("a\x00\x1b[31m\r\u202eb\u2066\u2028\udc80\ud800", r"a\x00\x1b[31m\r\u202eb\u2066\u2028\udc80\ud800"),
    ("größe_画像_שלום_🔥", None),
]


def test_the_verdict_and_the_first_advice_are_on_the_first_screen(show, tmp_path):
    kit.bound().save(tmp_path / "report.html")
    page = show((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert page.text_content("h1") == kit.bound().verdict
    assert page.text_content(".st-culprit") == "The bottleneck is map(augment) on 2 processes."
    first = page.locator(".st-advice li").first.inner_text()
    assert 'executor="ray"' in first
    assert "10 → 38 batches/s" in first
    assert boxes(page, ".st-advice li")[0]["bottom"] < 600
    assert page.locator(".st-lines code").first.inner_text().strip() == "image = warp(image, angle)"
    assert "H100, 16 GB of 80 GB" in page.inner_text(".st-figures")


def test_the_table_gives_each_stage_its_figures_and_sorts_by_them(show):
    page = show(kit.bound())
    titles, cells = page.locator("thead th").all_inner_texts(), page.locator("tr.st-hot td").all_inner_texts()
    row = dict(zip(titles[1:], cells, strict=True))
    assert (row["Busy"], row["CPU"], row["GIL"], row["Memory"]) == ("85%", "16 s", "1 s", "320 MB")
    assert "Failures" not in row
    page.get_by_role("button", name="CPU").press("Enter")
    names = page.locator("tbody code").all_inner_texts()
    assert names == ["map(augment)", "map(decode)", "tfrecord(train-*)", "batch(64)", "csv(labels.csv)", "zip"]


@pytest.mark.parametrize(("width", "start", "end"), [(1280, "left", "right"), (390, "top", "bottom")])
def test_the_picture_joins_each_stage_to_its_reader(show, width, start, end):
    page = show(kit.bound(), width)
    cards = boxes(page, ".st-card")
    ends = page.locator(".st-graph path").evaluate_all("""paths => paths.map(path => [0, path.getTotalLength()]
        .map(length => path.getPointAtLength(length).matrixTransform(path.getScreenCTM()))
        .map(({ x, y }) => ({ x, y })))""")

    def touched(point):
        [index] = (
            index
            for index, card in enumerate(cards)
            if card["left"] - 2 < point["x"] < card["right"] + 2 and card["top"] - 2 < point["y"] < card["bottom"] + 2
        )
        return index

    edges = [(0, 1), (1, 2), (2, 4), (3, 4), (4, 5), (5, 6)]
    assert [(touched(tail), touched(head)) for tail, head in ends] == edges
    assert all(cards[source][end] < cards[reader][start] for source, reader in edges)
    [band] = boxes(page, ".st-fused")
    assert cards[0][end] < band[start] < cards[1][start] < cards[2][end] < band[end] < cards[4][start]
    assert page.locator(".st-card.st-hot > *").all_text_contents()[:3] == ["bottleneck", "map(augment)", "2 processes"]


SHAPES = {
    "chain": lambda id: (id - 1,) if id else (),
    "wide mix": lambda id: tuple(range(199)) if id == 199 else (),
    "nested zips": lambda id: (id - 1, id - 2) if id and id % 2 == 0 else (id - 1,) if id == 199 else (),
    "shared inputs": lambda id: tuple(range(max(id - 2, 0), id)),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_200_stages_never_overlap_and_the_bottleneck_is_in_view(show, shape):
    page = show(kit.huge(SHAPES[shape]))
    cards = boxes(page, ".st-card")
    assert len(cards) == 201
    assert min(card["width"] for card in cards) > 100
    for a, b in itertools.combinations(cards, 2):
        assert a["right"] <= b["left"] or b["right"] <= a["left"] or a["bottom"] <= b["top"] or b["bottom"] <= a["top"]
    [frame], [hot] = boxes(page, ".st-picture"), boxes(page, ".st-card.st-hot")
    assert frame["top"] < hot["top"] < hot["bottom"] < frame["bottom"]
    assert frame["left"] < hot["left"] < hot["right"] < frame["right"]


def test_the_keyboard_walks_the_picture_and_opens_a_row(show):
    page = show(kit.bound())
    page.get_by_role("button", name="Copy").last.focus()
    assert press(page, "Tab")[-1] == "2 processes: it holds the GIL"
    assert press(page, "ArrowRight")[0] == "csv(labels.csv)"
    press(page, "Enter")
    assert page.inner_text("tr:focus code") == "csv(labels.csv)"


def test_advice_can_be_copied(show):
    page = show(kit.bound())
    page.get_by_role("button", name="Copy").first.click()
    page.get_by_role("button", name="Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == 'executor="ray"'


@pytest.mark.parametrize(
    ("report", "shown", "absent"),
    [
        (kit.healthy, ["Input is fine", "1% waiting"], ["bottleneck", "What to change"]),
        (kit.too_short, ["Too short to judge", "No stacks were sampled", "Nothing was recorded"], ["%", "Stages"]),
        (kit.watched, ["75% waiting for input", "no stages to show", "trainer"], ["Stages"]),
        (kit.bare, ["No stacks"], ["%", "None"]),
    ],
)
def test_a_report_shows_only_what_it_knows(show, report, shown, absent):
    text = show(report()).inner_text("main")
    assert [words for words in shown if words not in text] == []
    assert [words for words in absent if words in text] == []


@pytest.mark.parametrize(("name", "spelled"), HOSTILE, ids=["script", "comment", "quotes", "controls", "letters"])
def test_names_stay_text_everywhere(show, name, spelled):
    text = spelled or name
    page = show(kit.named(name))
    assert page.locator("script").count() == 3
    assert page.locator("img, [onfocus], [x]").count() == 0
    places = ["h1", ".st-fix p", ".st-snippet code", ".st-lines code", ".st-notes li", ".st-written", ".st-hot code"]
    for selector in [
        *places,
        "tbody .st-placement",
        ".st-legend li + li",
        ".st-threads li",
        ".st-stage",
        ".st-own code",
    ]:
        assert page.locator(selector).first.text_content().strip() == text, selector
    page.hover(".st-card.st-hot")
    assert tip(page)[0] == text
    page.hover(".st-timeline .st-plot")
    assert tip(page) == [text, "1 s for 1 row", f"{text}, at 0.0000 s"]
    page.hover(".st-box.st-own")
    assert tip(page) == [f"{text}:1", text, f"{text}:1", f"3 samples, 100% of {text}"]


@pytest.mark.parametrize("report", [kit.bound, lambda: kit.named("long_name" * 100)], ids=["usual", "long names"])
def test_nothing_pushes_a_narrow_page_sideways(show, report):
    page = show(report(), 340)
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.hover(".st-box.st-stage")
    [box] = boxes(page, ".st-tip")
    assert 0 < box["left"] < box["right"] < 340


def test_a_share_of_100_percent_stays_on_one_line(show):
    report = kit.bound()
    stage = replace(report.bottleneck, lines=(Line(kit.AUGMENT, 1.0), Line(kit.WARP, 0.5)))
    whole, half = boxes(show(replace(report, bottleneck=stage)), ".st-lines b")
    assert whole["bottom"] - whole["top"] == pytest.approx(half["bottom"] - half["top"])


def test_the_page_follows_the_theme(show):
    page = show(kit.bound())

    def brightness(scheme):
        page.emulate_media(color_scheme=scheme)
        return page.evaluate("""["color", "backgroundColor"].map(
            name => Number(getComputedStyle(document.body)[name].match(/\\d+/)[0]))""")

    assert brightness("light")[0] < 60 < 200 < brightness("light")[1]
    assert brightness("dark")[1] < 60 < 200 < brightness("dark")[0]


def test_samples_that_saw_no_line_say_so(show):
    report = kit.named("slow")
    page = show(replace(report, stages=(replace(report.stages[0], stacks=(Stack((), 4),)),)))
    assert page.locator(".st-box").all_text_contents() == ["slow", "no line seen"]


def test_a_real_report_shows_its_branches_and_its_functions(show):
    def double(value):
        return 2 * value

    loader = stoker.zip(stoker.range(64).map(double), stoker.range(64)).batch(4).loader(executor="threads")
    assert len(list(loader)) == 16
    page = show(loader.report(), 1400)
    names = page.locator(".st-card .st-name").all_text_contents()
    assert [name for name in names if "double" in name]
    assert names[-1] == "Trainer"
    assert len({card["top"] for card in boxes(page, ".st-card")}) == 2
    assert "trainer" in page.locator(".st-threads li").all_text_contents()
