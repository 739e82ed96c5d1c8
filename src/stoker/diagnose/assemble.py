"""Makes the report on a pipeline from the record of its run."""

from __future__ import annotations

import dataclasses
import itertools
import math
import sys
from collections.abc import Iterator
from typing import NamedTuple

from stoker.diagnose import model, verdict
from stoker.diagnose.advice import advise
from stoker.diagnose.findings import Advice, Span, Stage
from stoker.diagnose.history import History, Moment
from stoker.diagnose.model import TRAINER, USERS_CODE, Costs, Op, ThreadGroup
from stoker.diagnose.report import Report
from stoker.diagnose.stacks import stacks_and_lines
from stoker.diagnose.stopwatch import Reading
from stoker.diagnose.survey import Operator, PlanSurvey
from stoker.operators.buffered_shuffle import BufferedShuffle
from stoker.operators.group import Regroup
from stoker.plan import tree
from stoker.plan.role import Role
from stoker.plan.step import Step
from stoker.runtime.statistics import MOST_SPANS
from stoker.words import number

_ON_DISK = (Role.READER, Role.CACHE)
_NOTED_SHARE, _DOUBTFUL_SHARE = 0.3, 0.6
_FEWEST_CHUNKS = 32


class _Times(NamedTuple):
    """Where an operator's time went."""

    cpu: float
    storage: float
    gil: float
    core: float
    other: float


def report_on_pipeline(history: History) -> Report:
    written, plan, resources, now = history.written, history.plan, history.resources, history.moment()
    assert written is not None
    assert plan is not None
    survey = PlanSurvey(plan, resources)
    operators = survey.operators
    start = _end_of_startup(history, now, caches=any(one.op.cached for one in operators))
    unit = "batches" if any(node.traits.role is Role.BATCH for node in tree.history(written)) else "elements"
    first_wait = (history.moments[0] if history.moments else now).reading.waited
    report = verdict.judge(tree.chain_label(written), unit, start.reading, now.reading, first_wait)

    run = now.reading.since(start.reading)
    seconds = max(run.seconds, 1e-9)
    for one in operators:
        one.total = total = now.totals(one.meter).since(start.totals(one.meter))
        if one.queues and total.seconds > seconds:
            one.total = total._replace(seconds=seconds, core_seconds=total.core_seconds * seconds / total.seconds)
        if one.op.inner and one.op.group != TRAINER:
            survey.groups[one.op.group] = ThreadGroup(max(math.ceil(total.seconds / seconds - 0.05), 1))
    times = _times(survey, seconds, min(_unmetered_cpu(run, operators), max(seconds - run.waited, 0)) / seconds)
    costs = _costs(history, now, survey, run, times)
    stages = tuple(_stage(one, times[one.op.id], costs, report) for one in operators)
    slow = model.bottleneck(costs) if report.input_bound else None
    workers_cpu = sum(one.total.remote_cpu_seconds for one in operators if not costs.groups[one.op.group].cluster)
    busy_cores = max(run.cpu_seconds + workers_cpu, 0) / seconds
    if slow and times[slow.id].core > 0.1 * sum(times[slow.id]):
        costs = dataclasses.replace(costs, core_share=min(busy_cores / resources.cores, 1))
    report = dataclasses.replace(
        report,
        bottleneck=stages[slow.id] if slow else None,
        stages=stages,
        advice=tuple(_with_line(advice, stages) for advice in advise(costs)) if report.input_bound else (),
        cores=resources.cores,
        busy_cores=busy_cores,
        memory_budget=resources.ledger.budget,
        peak_memory=resources.ledger.peak,
        gpus=verdict.gpu_loads(history.gpus, history.stopwatch),
        timeline=_timeline(history, survey),
    )
    busiest, share = _computing_on_threads(report, costs)
    if busiest and report.input_bound is False and share > _DOUBTFUL_SHARE:
        report = dataclasses.replace(report, verdict=_doubt(report, busiest, share))
    said = [note for one in survey.operators if isinstance(one.owner, Step) for note in one.owner.notes()]
    return dataclasses.replace(report, notes=(*_notes(report, costs), *(f"{note}." for note in said)))


def _end_of_startup(history: History, now: Moment, caches: bool) -> Moment:
    """The moment after the first step, and after filling a cache or tuning if enough of the run is left to judge."""

    def leaves_enough(moment: Moment) -> bool:
        return verdict.is_long_enough(now.reading.since(moment.reading))

    first, *later = history.moments or [now]
    if caches and history.moments and history.first_epoch and leaves_enough(history.first_epoch):
        return history.first_epoch
    middle = (first.reading.seconds + now.reading.seconds) / 2
    early = [first, *(moment for moment in later if moment.reading.seconds <= middle and leaves_enough(moment))]
    narrow = [number for number, moment in enumerate(early) if not _is_tuned(moment, now)]
    # A new choice takes a moment more to come up to speed.
    return early[min(narrow[-1] + 2, len(early) - 1)] if narrow else first


def _is_tuned(moment: Moment, now: Moment) -> bool:
    return all(
        (then := moment.choices.get(name, choice)).processes >= choice.processes
        and (then.processes > choice.processes or max(then.width, 1) >= 0.7 * choice.width)
        for name, choice in now.choices.items()
    )


def _unmetered_cpu(run: Reading, operators: list[Operator]) -> float:
    """The CPU seconds of this process that no operator accounts for."""
    return max(run.cpu_seconds - sum(one.total.cpu_seconds - one.total.remote_cpu_seconds for one in operators), 0)


def _times(survey: PlanSurvey, seconds: float, trainer: float) -> list[_Times]:
    """Divides up each operator's time. Python does not say how long a thread has waited for the GIL, so that is
    estimated from who else wanted it.

    `trainer`: the share of the time that it computed, perhaps with the GIL. A disk gets the benefit of that doubt.
    """
    held, working = [0.0] * len(survey.groups), [0.0] * len(survey.groups)
    for operator in survey.operators:
        held[operator.op.group] += operator.held_gil / seconds
        working[operator.op.group] += (operator.total.seconds - operator.total.remote_seconds) / seconds
    found, held_by_all = [], sum(held)
    for operator in survey.operators:
        op, total = operator.op, operator.total
        cpu = min(max(total.cpu_seconds, 0), max(total.seconds, 0))
        left = max(total.seconds - cpu, 0)
        left -= (storage := min(total.storage_seconds, left))
        left -= (core := min(total.core_seconds, left))
        left -= (gil := min(max(total.gil_seconds, 0), left))
        here = 1 - total.remote_seconds / total.seconds if total.seconds > 0 else 0
        others = min(held_by_all - held[op.group] + trainer * (op.role in _ON_DISK), 1)
        among_its_own = (operator.held_gil + core) * max(working[op.group] - 1, 0) * min(held[op.group] * 2, 1)
        with_others = others * min(left, 2 * sys.getswitchinterval() * (total.rows if op.python else total.chunks))
        # Stoker's own operators never sleep, so what is left of theirs is the GIL's.
        sleeps = op.role not in (Role.STACK, Role.OTHER) or operator.role is Role.EXPAND or op.group == TRAINER
        left -= (estimated := min(among_its_own + with_others * here, left) if sleeps else left)
        if op.role in _ON_DISK and not total.requests:  # A local disk does not announce its waits.
            storage, left = storage + left, 0.0
        found.append(_Times(cpu, storage, gil + estimated, core, left))
    return found


def _costs(history: History, now: Moment, survey: PlanSurvey, run: Reading, times: list[_Times]) -> Costs:
    resources, elements, seconds = history.resources, max(run.elements, 1), max(run.seconds, 1e-9)
    held = sum(one.held_gil for one in survey.operators) / seconds
    first_epoch = None if model.has_call((one.op for one in survey.operators), "repeat") else history.first_epoch
    ops: list[Op] = []
    for operator, spent in zip(survey.operators, times, strict=True):
        op, whole = operator.op, now.totals(operator.meter)
        epoch_rows = op.epoch_rows
        if len(op.inputs) == 1 and not op.order and (before := ops[op.inputs[0]]).epoch_rows:
            epoch_rows = before.epoch_rows * _rows_for_each(operator, survey.operators[before.id]) or None
        if first_epoch:
            epoch_rows = first_epoch.totals(operator.meter).rows or epoch_rows
        # Threads that together computed on more than one core cannot have held the GIL for it.
        python = op.python and not (held > 1.2 and operator.held_gil / seconds > held - 1)
        ops.append(
            dataclasses.replace(
                op,
                python=python,
                cpu=spent.cpu / elements,
                storage=spent.storage / elements,
                idle=spent.other / elements,
                rows=max(operator.total.rows, 1) / elements,
                row_bytes=whole.weighed_bytes / max(whole.weighed_rows, 1),
                request_bytes=whole.storage_bytes / whole.requests if whole.requests else 0,
                epoch_rows=epoch_rows,
            )
        )
    rivals = sum(one.held_gil for one in survey.operators if one.op.group)
    step = _own_step(history, run, min(max(rivals, run.cpu_seconds - seconds + run.waited) / seconds, 1))
    costs = Costs(
        tuple(ops),
        tuple(survey.groups),
        resources.cores,
        seconds / elements,
        step,
        _unmetered_cpu(run, survey.operators) / elements,
        run.restart_seconds / elements,
        history.stopwatch.passes,
        resources.ledger.budget,
        resources.workers_memory.baseline,
    )
    # The model counts the sending to workers itself, and about half of that was done in this process.
    sent = sum(model.sending(costs, number) for number, group in enumerate(costs.groups) if group.processes)
    return dataclasses.replace(costs, other_cpu=max(costs.other_cpu - sent / 2, 0))


def _rows_for_each(operator: Operator, before: Operator) -> float:
    """The rows that an operator gives for each that it reads, or 0 if the read-ahead between the two hides that."""
    if isinstance(operator.owner, Regroup):
        return 1 / operator.owner.batch.size
    if operator.op.role is Role.MAP or (before.role is Role.BATCH and operator.op.role in (Role.STACK, Role.COLLATE)):
        return 1
    given, read = operator.total, before.total
    is_seen = operator.task == before.task or read.chunks >= _FEWEST_CHUNKS
    return given.rows / read.rows if read.rows and is_seen else 0


def _own_step(history: History, run: Reading, crowding: float) -> float:
    """The trainer's step without its waits for the GIL, which other threads held for this share of the time."""
    step = max(run.seconds - run.waited, 0) / max(run.elements, 1)
    step -= min(step / 2, crowding * sys.getswitchinterval() / 2)
    gaps = sorted(start - end for (_, end), (start, _) in itertools.pairwise(history.stopwatch.consumer.waits.copy()))
    # A thread that lets go of the GIL and takes it straight back can starve the trainer. The quicker steps escaped.
    return min(step, max(gaps[len(gaps) // 10], step / 8)) if crowding > 0.5 and gaps else step


def _stage(operator: Operator, spent: _Times, costs: Costs, report: Report) -> Stage:
    op, total = costs.ops[operator.op.id], operator.total
    workers = 1 if op.serial else costs.groups[op.group].width
    stacks, lines = stacks_and_lines(dict(operator.meter.stacks), blocks=op.storage + op.idle > 4 * op.cpu)
    memory = operator.memory
    if isinstance(operator.owner, BufferedShuffle):
        memory = int(min(min(operator.owner.size, operator.meter.read().rows) * op.row_bytes, costs.budget))
    least = max(op.seconds / workers, op.cpu if op.python and not costs.groups[op.group].processes else 0)
    return Stage(
        op.id,
        op.name,
        op.inputs,
        operator.task,
        operator.placement,
        operator.why,
        workers,
        total.rows,
        total.rows / report.seconds if report.seconds else 0.0,
        1 / least if least and report.elements else None,
        min(sum(spent) / workers / report.seconds, 1.0) if report.seconds else 0.0,
        sum(spent),
        *spent,
        int(total.rows * op.row_bytes),
        total.storage_bytes,
        memory,
        operator.meter.read().failures,
        lines,
        stacks,
    )


def _with_line(advice: Advice, stages: tuple[Stage, ...]) -> Advice:
    """Points advice that has no line to write at the line to change."""
    if advice.code or advice.stage is None:
        return advice
    stage = stages[advice.stage]
    line = stage.lines[0].frame if stage.lines else None
    return dataclasses.replace(advice, code=f"{line.source}  # {line.path}:{line.line}" if line else stage.name)


def _timeline(history: History, survey: PlanSurvey) -> tuple[Span, ...]:
    origin = history.stopwatch.origin
    tracks = [verdict.waits(history.stopwatch)] + [
        [Span(one.op.id, thread, start - origin, end - start, rows) for start, end, thread, rows in one.meter.spans()]
        for one in survey.operators
    ]
    # A track that has lost its oldest spans would look idle before them.
    first = max([0.0, *(track[0].start for track in tracks if len(track) == MOST_SPANS)])
    spans, ends = [], dict[str, float]()
    for span in sorted((span for track in tracks for span in track), key=lambda span: span.start + span.seconds):
        end = span.start + span.seconds
        start = max(span.start, ends.get(span.thread, first))
        if end > start:
            ends[span.thread] = end
            spans.append(dataclasses.replace(span, start=start, seconds=end - start))
    return tuple(sorted(spans, key=lambda span: span.start))


def _notes(report: Report, costs: Costs) -> Iterator[str]:
    for refused, members in zip(costs.groups, costs.members, strict=True):
        if refused.refusal and (ops := [op for op in members if op.role in USERS_CODE]):
            yield f"{' + '.join(op.name for op in ops)} does not run in processes, since {refused.refusal}."
    if report.input_bound is None:
        return
    slow = report.bottleneck
    if slow and costs.core_share < model.CROWDED and slow.core_seconds > _NOTED_SHARE * slow.seconds:
        share = slow.core_seconds / slow.seconds
        yield f"Other programs are using the cores: {slow.name} waited for one {share:.0%} of its time."
    busiest, share = _computing_on_threads(report, costs)
    if busiest and not report.input_bound and _NOTED_SHARE < share <= _DOUBTFUL_SHARE:
        yield f"{busiest.name} may have held the GIL for {share:.0%} of the time, which slows a step that needs it."


def _computing_on_threads(report: Report, costs: Costs) -> tuple[Op | None, float]:
    """The busiest of the user's functions that share the trainer's GIL, and the share of the time that all took."""
    locked = [
        op
        for op in costs.ops
        if op.role in USERS_CODE and op.python and op.group and not costs.groups[op.group].processes
    ]
    # A thread keeps the GIL while it waits for a core.
    seconds = sum(report.stages[op.id].cpu_seconds + report.stages[op.id].core_seconds for op in locked)
    return max(locked, key=lambda op: op.cpu, default=None), min(seconds / max(report.seconds, 1e-9), 1)


def _doubt(report: Report, op: Op, share: float) -> str:
    """The verdict where the step may be waiting for the GIL, which looks just like waiting for a GPU."""
    fix = 'stoker.range(n).map(load_one, executor="processes")'
    return (
        f"Input may be slowing the step. The trainer waited only {report.wait_fraction:.1%} of the time, at "
        f"{number(report.rate)} {report.unit}/s, but {op.name} computed in its process for {share:.0%} of it. If that "
        "is Python code, it holds the GIL, which the step then waits for. Move it to worker processes: "
        + (fix if op.role is Role.GENERATOR else 'dataset.loader(executor="processes")')
    )
