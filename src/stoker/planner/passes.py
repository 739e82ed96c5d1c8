"""The order of the passes. None changes which elements an epoch has."""

from __future__ import annotations

import functools

from stoker.plan.capabilities import Sink
from stoker.plan.node import Node
from stoker.planner.drop_errors_early import drop_errors_early
from stoker.planner.fuse import fuse
from stoker.planner.join_steps import join_steps
from stoker.planner.lower import lower
from stoker.planner.mix_files import mix_files
from stoker.planner.pick_rows_first import pick_rows_first
from stoker.planner.place import place, prefetch
from stoker.planner.send_to_ray import send_to_ray
from stoker.planner.split_between_ranks import split_between_ranks


def plan(root: Node, executor: str | None = None, *, is_split: bool = False) -> Node:
    """Returns the tree of stages and cursors that runs a pinned pipeline. `executor` is the loader's.

    `is_split`: it has been split between the ranks already, or lies within one rank's element.
    """
    if isinstance(root, Sink):
        return root.planned(functools.partial(plan, executor=executor, is_split=is_split))
    root = root if is_split else split_between_ranks(root)
    passes = (
        pick_rows_first,
        join_steps,
        drop_errors_early,
        mix_files,
        functools.partial(lower, plan_later=functools.partial(plan, is_split=True)),
        fuse,
        functools.partial(send_to_ray, executor=executor),
        place,
        prefetch,
    )
    for rewrite in passes:
        root = rewrite(root)
    return root
