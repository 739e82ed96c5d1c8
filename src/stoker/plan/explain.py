"""Shows a plan as text: what runs, in which order, where, and at what cost so far."""

from __future__ import annotations

from collections.abc import Iterator

from stoker.plan.node import Node
from stoker.plan.positions import Positions, chain_label
from stoker.plan.stage import Stage
from stoker.plan.step import Work
from stoker.runtime.memory import format_size
from stoker.runtime.run import Resources


class Text(str):
    """A string that shows its lines at the prompt and in a notebook."""

    def __repr__(self) -> str:
        return str(self)


def explain(written: Node, planned: Node, resources: Resources) -> Text:
    lines = [chain_label(written), "", "runs as"]
    nodes = [node for node in planned.walk() if node.shown]
    for number, node in enumerate(reversed(nodes), 1):
        lines.append(f"  {number}. {node.label()}")
        lines += [f"       {detail}" for detail in _details(node, resources)]
    ledger, statistics = resources.ledger, resources.statistics
    lines += ["", f"memory budget {format_size(ledger.budget)}"]
    if statistics.delivered:
        lines[-1] += f", at most {format_size(ledger.peak)} charged"
        lines.append(f"the consumer waited {statistics.waited_seconds:.3f} s")
    return Text("\n".join(lines))


def _details(node: Node, resources: Resources) -> Iterator[str]:
    if isinstance(node, Stage):
        yield _placement(node, resources)
    for owner in node.steps if isinstance(node, Stage) else [node]:
        if (meter := resources.statistics.meters.get(owner)) and meter.chunks:
            name = f"{owner.label()}: " if isinstance(node, Stage) and len(node.steps) > 1 else ""
            yield (
                f"{name}{meter.rows:,} rows in {meter.chunks:,} chunks, "
                f"{meter.seconds:.3f} s, {meter.cpu_seconds:.3f} s of CPU"
            )


def _placement(stage: Stage, resources: Resources) -> str:
    if resources.settings.executor == "inline":
        return 'on the consumer\'s thread: executor="inline"'
    if stage.on_demand:
        return f"on its reader's thread: {stage.on_demand}"
    pace = stage.pace(resources)
    if pace.chosen:
        words = [f"on {pace.threads} threads, as asked"]
    elif stage.work is Work.TRIVIAL:
        words = ["ahead, on one thread"]
    elif pace.row_bytes:
        words = [f"on {pace.threads} of at most {pace.most_threads} threads, by its measured cost"]
    else:
        words = [f"on up to {pace.most_threads} threads, by its measured cost"]
    if stage.work is Work.NATIVE:
        words.append("without the GIL")
    if isinstance(stage.parent, Positions):
        words.append("by position")
    if stage.granule > 1:
        words.append(f"straight into batches of {stage.granule}")
    if pace.row_bytes:
        words.append(f"{pace.rows} rows a chunk")
    return "; ".join(words)
