"""Reports written out by hand, so that what the views must show is known."""

from dataclasses import replace

from stoker.diagnose.findings import Advice, Frame, Gpu, Line, Span, Stack, Stage
from stoker.diagnose.report import Report

AUGMENT = Frame("augment", "/home/me/train.py", 41, "image = warp(image, angle)", own=True)
WARP = Frame("warp", "/home/me/geometry.py", 12, "return ndimage.rotate(image, angle)", own=True)
ROTATE = Frame("rotate", "/env/scipy/ndimage/_interpolation.py", 1021, "affine_transform(input_arr, matrix)")
NOISE = Frame("augment", "/home/me/train.py", 44, "image += rng.normal(size=image.shape)", own=True)


def stage(id, name, inputs, group, placement, cpu, storage=0.0, gil=0.0, **more):
    seconds = cpu + storage + gil
    times = {"seconds": seconds, "cpu_seconds": cpu, "storage_seconds": storage, "gil_seconds": gil}
    fields = {"rows": 6400, "rate": 640.0, "load": seconds / 20, "capacity": 200 / seconds, "bytes": 3 << 27}
    return Stage(id, name, inputs, group, placement, **{**fields, **times, **more})


def bound():
    """Two branches that meet in a zip. The second stage of a fused pair is the bottleneck."""
    slow = stage(
        *(2, "map(augment)", (1,), 1, "2 processes", 16.0),
        why="it holds the GIL",
        gil=1.0,
        memory=320_000_000,
        lines=(Line(AUGMENT, 0.75), Line(WARP, 0.6), Line(NOISE, 0.25)),
        stacks=(Stack((AUGMENT, WARP, ROTATE), 60), Stack((NOISE,), 25), Stack((AUGMENT,), 15)),
    )
    stages = (
        stage(0, "tfrecord(train-*)", (), 0, "2 threads", 0.5, storage=3.0, storage_bytes=1 << 28),
        stage(1, "map(decode)", (0,), 1, "2 processes", 2.5),
        slow,
        stage(3, "csv(labels.csv)", (), 2, "1 thread", 0.25),
        stage(4, "zip", (2, 3), 3, "its reader's thread", 0.02),
        stage(5, "batch(64)", (4,), 4, "1 thread", 0.4, memory=1 << 26),
    )
    spans = []
    for step in range(20):
        at = 8 + step / 10
        spans += [Span(None, "trainer", at, 0.075), Span(0, "thread 11", at, 0.03, 64)]
        spans += [Span(5, "thread 12", at + 0.07, 0.004, 1)]
        for worker in ("process 21", "process 22"):
            spans += [Span(1, worker, at, 0.012, 32), Span(2, worker, at + 0.012, 0.085, 32)]
    return Report(
        pipeline='zip(tfrecord("train-*").map(decode).map(augment), csv("labels.csv")).batch(64)',
        verdict="Input-bound: the trainer waited 75% of the time. It got 10 batches/s.",
        input_bound=True,
        wait_fraction=0.75,
        elements=100,
        seconds=10.0,
        rate=10.0,
        trainer_rate=40.0,
        startup_seconds=1.5,
        first_wait_seconds=0.8,
        bottleneck=slow,
        stages=stages,
        advice=(
            Advice("cores", "map(augment) fills both cores. Eight would keep up.", 'executor="ray"', 38.0, 3.8, 2),
            Advice("cache", "map(decode) gives the same each epoch (384 MB).", ".map(decode).cache()", 12.0, 1.2, 1),
        ),
        cores=2,
        busy_cores=1.96,
        memory_budget=1 << 32,
        peak_memory=3 << 27,
        gpus=(Gpu(0, "H100", 0.23, 16 * 10**9, 80 * 10**9),),
        timeline=tuple(sorted(spans, key=lambda span: span.start)),
    )


def healthy():
    return replace(bound(), verdict="Input is fine.", input_bound=False, wait_fraction=0.01, bottleneck=None, advice=())


def too_short():
    return Report("range(3)", "Too short to judge.", None, 0.9, stages=(Stage(0, "range(3)"),))


def watched():
    waits = tuple(span for span in bound().timeline if span.stage is None)
    return replace(bound(), pipeline="DataLoader", stages=(), bottleneck=None, advice=(), timeline=waits, gpus=())


def bare():
    return Report("", "", None, 0.0)


def named(text):
    """Has `text` in every string of the data model."""
    frame = Frame(text, text, 1, text, own=True)
    slow = stage(0, text, (), 0, text, 1.0, why=text, lines=(Line(frame, 1.0),), stacks=(Stack((frame,), 3),))
    return replace(
        bound(),
        **dict.fromkeys(("pipeline", "verdict", "unit"), text),
        bottleneck=slow,
        stages=(slow,),
        advice=(Advice(text, text, text, 20.0, 2.0, 0),),
        notes=(text,),
        gpus=(Gpu(0, text, 0.5, 1, 2),),
        timeline=(Span(0, text, 0.0, 1.0, 1),),
    )


def huge(inputs=lambda id: (id - 1,) if id else ()):
    """200 stages on 200 threads, and a stack 1,500 calls deep."""
    frames = tuple(Frame(f"level{depth}", "deep.py", depth, own=depth % 3 == 0) for depth in range(1500))
    stages = [stage(id, f"map(f{id})", inputs(id), id, "1 thread", 1.0) for id in range(200)]
    stages[150] = replace(stages[150], stacks=(Stack(frames, 9), Stack((), 1)))
    spans = tuple(Span(id, f"thread {id}", step / 10, 0.05, 1) for step in range(20) for id in range(200))
    return replace(bound(), stages=tuple(stages), bottleneck=stages[150], timeline=spans)


def settle(page):
    """Waits for what the last action makes the browser do at its next frames, such as scrolling and resizing."""
    page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")


def tip(page):
    settle(page)
    return page.locator(".st-tip:visible div").all_text_contents()


def press(page, *keys):
    for key in keys:
        page.keyboard.press(key)
    return tip(page)


def boxes(page, selector):
    return page.locator(selector).evaluate_all("all => all.map(one => one.getBoundingClientRect().toJSON())")
