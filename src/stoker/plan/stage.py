"""The nodes that run steps: `Apply` as the user wrote it, and `Stage` once it is planned."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from stoker.core.chunk import Chunk, State
from stoker.core.frozen import frozen
from stoker.core.ragged import Array
from stoker.core.sharding import Resharded, Shard
from stoker.executors import POOLS, remote_executor
from stoker.plan.bounds import bounds_for, on_readers_thread
from stoker.plan.capabilities import Annotated
from stoker.plan.node import Node, Rereadable, Scope, StoredKey, Traits, reshard_state
from stoker.plan.step import Overrides, StageTask, Step, Work, name_failures, run_step
from stoker.runtime.chunk_sizer import ChunkSizer
from stoker.runtime.context import Context, Task
from stoker.runtime.cursor import Cursor, Wanted
from stoker.runtime.executor import StageJob
from stoker.runtime.parallel import Inline, Threaded
from stoker.runtime.resources import Resources
from stoker.runtime.stage_runner import StageRunner
from stoker.runtime.tuner import Tuner
from stoker.runtime.usercode.turnstile import alter_their_process

_ALL_THAT_IS_READY = 1 << 14


@frozen
class Apply(Node):
    """One step, as the user wrote it."""

    step: Step
    implied: bool = False  # the operator after it has added it, so the user has written no such call

    @property
    def stored_key(self) -> StoredKey:
        return StoredKey(self.step.stored_key.name, "step")

    def label(self) -> str:
        return self.step.label()

    def signature(self, rows_pinned: bool) -> str | None:
        return self.step.signature()

    def own_traits(self) -> Traits:
        step = self.step.traits
        inline = step.overrides.executor == "inline"
        return Traits(
            keeps_length=step.keeps_rows,
            row_by_row=step.keeps_rows and not inline,
            splittable=step.splittable,
            epochs=step.epochs,
            random_access=step.keeps_rows,
            inline=inline,
            written=not self.implied,
            nesting=int(step.overrides != Overrides()),  # The others are fused into one stage.
        )

    def gather(self, tags: Array, context: Context) -> Chunk:
        run = [self]
        while isinstance(below := run[-1].parent, Apply):
            run.append(below)
        chunk = below.gather(tags, context)
        for node in reversed(run):
            chunk = run_step(node.step, below, chunk, context)
        return chunk


@frozen
class Stage(Rereadable, Annotated):
    """Steps that run as one task for each chunk of the parent."""

    steps: tuple[Step, ...]
    overrides: Overrides = dataclasses.field(default_factory=Overrides)
    batch_size: int = 1  # chunks end where such batches do, if they are that large
    # Why it runs on its reader's thread, if it does.
    on_demand: str | None = None
    why: str | None = None  # for `explain`: the reason for its `overrides`, where they are not the user's

    @functools.cached_property
    def work(self) -> Work:
        return max((step.traits.work for step in self.steps), key=lambda work: work.value, default=Work.TRIVIAL)

    def label(self) -> str:
        return " + ".join(step.label() for step in self.steps) or "prefetch"

    def notes(self) -> Sequence[str]:
        return [note for step in self.steps for note in step.notes()]

    def signature(self, rows_pinned: bool) -> str | None:
        return ".".join(filter(None, (step.signature() for step in self.steps))) or None

    def own_traits(self) -> Traits:
        ready = self.work is Work.TRIVIAL and self.parent.traits.buffered
        return Traits(
            keeps_length=all(step.traits.keeps_rows for step in self.steps),
            inline=self.overrides.executor == "inline",
            buffered=self.on_demand is None or ready,
            row_multiple=1 if self.work is Work.PYTHON else self.batch_size,
        )

    @property
    def movable(self) -> bool:
        return any(step.traits.movable for step in self.steps)

    def task(self) -> Task:
        """What runs for each chunk, on a thread or in a worker."""
        return StageTask(self.steps, sliced=self.traits.row_multiple > 1)

    def reshard(self, states: Sequence[State | None], shard: Shard, pass_seed: int) -> Resharded:
        dealt = reshard_state(self.parent, states, shard, pass_seed)
        return dealt if self.traits.keeps_length else Resharded(dealt.state)

    def open(self, scope: Scope, state: State | None) -> Cursor:
        return _running(self, scope, state, None)

    def reopen(self, scope: Scope, state: State | None, wanted: Wanted) -> Cursor:
        return scope.metered(self, _running(self, scope, state, wanted))


def _running(stage: Stage, scope: Scope, state: State | None, wanted: Wanted | None) -> Cursor:
    resources, inline = scope.resources, scope.inline or stage.on_demand
    is_one_of_many = resources.ledger.is_one_of_many and not inline
    before = dataclasses.replace(scope, resources=resources.behind_seat()) if is_one_of_many else scope
    feed, runner = before.open(stage.parent, state, wanted), runner_of(stage, resources, inline=scope.inline)
    runner.sizer.use(resources.ledger)  # `explain` may have made the runner, and knows of no input's fraction.
    runner.tuner.restart()
    if is_one_of_many:
        runner.tuner.start_narrow()
    if inline:
        return Inline(feed, runner, scope.context())
    return Threaded(feed, runner, scope.context(), resources, stage.overrides.ahead)


def runner_of(stage: Stage, resources: Resources, *, inline: bool = False) -> StageRunner:
    """The loader's runner for a stage, made on first use. `inline`: it is part of a pipeline too short for threads."""
    if stage not in resources.runners:
        resources.runners[stage] = _new_runner(stage, resources, inline and not stage.overrides.isolated)
    return resources.runners[stage]


def _new_runner(stage: Stage, resources: Resources, inline: bool) -> StageRunner:
    settings = resources.settings
    inline = inline or settings.executor == "inline" or bool(stage.on_demand)
    turnstiles = tuple(turnstile for step in stage.steps for turnstile in step.traits.turnstiles)
    given = stage.overrides
    if not (inline or given.executor or settings.executor or given.isolated) and alter_their_process(turnstiles):
        bounds, _ = bounds_for(stage.work, stage.movable, given._replace(executor="processes"), resources)
        why = "it seeds a global generator, or uses a library that is not made for threads"
    else:
        bounds, why = bounds_for(stage.work, stage.movable, given, resources)
    passes_on = stage.work is Work.TRIVIAL and stage.parent.traits.buffered and bool(stage.on_demand)
    sizer = ChunkSizer(
        resources.ledger,
        python=stage.work is Work.PYTHON,
        row_multiple=stage.traits.row_multiple,
        batch_size=stage.batch_size,
        fixed_rows=settings.chunk_rows or (_ALL_THAT_IS_READY if passes_on else None),
        views=all(step.traits.makes_views for step in stage.steps) and bool(stage.steps),
        cluster=bool(bounds.start.cluster),
    )
    exclusive = bounds.start.processes and bool(given.parallel_calls)
    name = functools.partial(name_failures, stage.parent)
    job = StageJob(stage.label(), stage.task(), name, turnstiles, (Node, Step), exclusive, given.isolated)
    memory = resources.workers_memory
    tuner = Tuner(on_readers_thread(resources) if inline else bounds, stage.why or why, resources.consumer, memory)
    asked = given.executor or settings.executor
    remote = asked if asked and (bounds.start.cluster or asked in POOLS) else "processes"
    return StageRunner(job, sizer, tuner, functools.partial(remote_executor, remote, job, sizer, tuner, memory))
