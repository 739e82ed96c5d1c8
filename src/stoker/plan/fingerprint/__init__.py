"""The key of a cache: a digest of a pipeline's inputs and code that is the same in every process.

Nodes and steps count by their dataclass fields, except those declared `compare=False`. A class whose fields or
pickled state say too much or too little defines `fingerprinted()`, which returns what matters.
"""

from __future__ import annotations

from collections.abc import Iterable

from stoker.plan.node import Node


def fingerprint(node: Node, version: object = None, *, outputs: Iterable[str] = ()) -> str:
    """A hex digest of an unplanned, pinned node and all that is upstream of it.

    An object that cannot be fingerprinted raises `PipelineError`, unless `version` is given: then it counts by its
    type. `outputs` are folders that never count as inputs, such as that of the cache itself.
    """
    from stoker.plan.fingerprint.walk import Walk  # Only a cache on disk needs it, so `import stoker` does not wait.

    return Walk(version, outputs).key(node)
