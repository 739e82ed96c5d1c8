"""What a report has found, as data. Every view of it, as text, a page or a trace, is made from these fields alone.

An element is what the loop receives, usually a batch. A row is what one stage gives. All strings can hold anything,
since they come from the user's names, paths and source, so every view must escape them. Every number is finite.
"""

from __future__ import annotations

import dataclasses

from stoker.words import number, printable


@dataclasses.dataclass(frozen=True)
class Frame:
    """A call on a stack, at the line that it was running."""

    function: str
    path: str
    line: int
    source: str = ""  # the line's text, where the file can be read
    own: bool = False  # whether it is the user's code, and not Python's, Stoker's or an installed package's


@dataclasses.dataclass(frozen=True)
class Stack:
    """One stack of a stage, and how many samples found it."""

    frames: tuple[Frame, ...]  # from the outermost. Empty where the sample came too late to see the line.
    count: int


@dataclasses.dataclass(frozen=True)
class Line:
    """A line of the user's code, and the share of its stage's samples that had it on the stack."""

    frame: Frame
    share: float


@dataclasses.dataclass(frozen=True)
class Stage:
    """One operator. Those that are fused into one task each have their own, with the same `group`.

    Times are its own, summed over its threads and workers, after start-up.
    """

    id: int  # its place in `Report.stages`
    name: str  # such as "map(augment)"
    inputs: tuple[int, ...] = ()  # the ids of the stages that it reads, all lower than its own: the graph's edges
    group: int = 0  # the same for stages that are fused
    placement: str = ""  # such as "4 processes" or "its reader's thread"
    why: str = ""  # the reason for that placement
    workers: int = 1  # how many threads or processes run it
    rows: int = 0  # how many it gave
    rate: float = 0.0  # rows a second
    capacity: float | None = None  # the elements a second that it could feed as it is placed, if it were never idle
    load: float = 0.0  # from 0 to 1: the share of its workers' time that it took
    seconds: float = 0.0  # the sum of the five kinds that follow
    cpu_seconds: float = 0.0  # computing
    storage_seconds: float = 0.0  # waiting for storage
    gil_seconds: float = 0.0  # waiting for the GIL: measured in native code, and estimated in Python code
    core_seconds: float = 0.0  # ready to run, and waiting for a free core
    other_seconds: float = 0.0  # the rest, such as sleeping, or waiting for a socket, a lock or a device
    bytes: int = 0  # the size of what it gave, estimated from some of its chunks
    storage_bytes: int = 0  # how much it read from object stores
    memory: int = 0  # about the most bytes that its queue and workers hold. A group's is on its last stage.
    failures: int = 0  # how many of its rows failed
    lines: tuple[Line, ...] = ()  # the user's lines that samples found, the most frequent first
    stacks: tuple[Stack, ...] = ()  # the most frequent first. Empty if it was never sampled.


@dataclasses.dataclass(frozen=True)
class Advice:
    """One change to make, and the rate that it should give."""

    kind: str  # such as "generator" or "cache". docs/diagnosis.md lists them.
    text: str  # what is wrong and what to do, in a sentence or two
    code: str  # the line to write
    predicted_rate: float  # the elements a second to expect after the change
    gain: float  # that rate, as a multiple of `Report.rate`
    stage: int | None = None  # the id of the stage that it is about

    def __str__(self) -> str:
        return f"{printable(self.text)} About {number(self.predicted_rate)}/s.\n    {printable(self.code)}"


@dataclasses.dataclass(frozen=True)
class Span:
    """A chunk's own time in a stage, or one wait of the loop's. Spans on one thread never overlap."""

    stage: int | None  # None for a wait
    thread: str  # such as "thread 4711" or "process 4712". It is "trainer" for a wait.
    start: float  # seconds since the first element was asked for
    seconds: float
    rows: int = 0


@dataclasses.dataclass(frozen=True)
class Gpu:
    """One GPU's load during the run."""

    index: int
    name: str
    utilization: float  # the mean share of the time that it was busy, from 0 to 1
    memory: int  # bytes in use
    total_memory: int


@dataclasses.dataclass(frozen=True, repr=False)
class Findings:
    """The fields of a `Report`."""

    pipeline: str  # the pipeline as it was written
    verdict: str  # the answer, in a sentence or two
    input_bound: bool | None  # whether the loop waited 10% of the time or more. None if the run was too short to judge
    wait_fraction: float  # the share of `seconds` for which the loop waited
    unit: str = "batches"  # what the loop receives: "batches" or "elements"
    elements: int = 0  # how many the loop received after start-up
    seconds: float = 0.0  # the time within passes, after start-up
    rate: float = 0.0  # elements a second
    trainer_rate: float | None = None  # the rate without the waits. It is too low where input slows the step.
    startup_seconds: float = 0.0  # the first element, the first step, and any time that tuning took
    first_wait_seconds: float = 0.0  # the part of that before the first element
    bottleneck: Stage | None = None  # one of `stages`, if it is input-bound and has any
    stages: tuple[Stage, ...] = ()  # every stage, from the sources on. The loop reads the last.
    advice: tuple[Advice, ...] = ()  # what to change, the best first. Empty unless it is input-bound.
    notes: tuple[str, ...] = ()  # other things worth knowing, in sentences
    cores: int = 0  # how many the process may use
    busy_cores: float = 0.0  # how many it and its workers did use
    memory_budget: int = 0  # in bytes
    peak_memory: int = 0  # the most bytes that were charged to the budget at once
    gpus: tuple[Gpu, ...] = ()  # those that NVML shows
    timeline: tuple[Span, ...] = ()  # the latest stretch of the run, by start: at most 512 for each stage, and of waits


def spans_by_thread(report: Findings) -> dict[str, list[Span]]:
    threads: dict[str, list[Span]] = {}
    for span in report.timeline:
        threads.setdefault(span.thread, []).append(span)
    return threads
