"""Finds this process's rank from its launcher."""

from __future__ import annotations

import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stoker.errors import PipelineError

# Slurm numbers its batch script and its interactive shell from here. Neither is one of several tasks.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0
_LOCAL_COUNTS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")
_LOCAL_PAIRS = (
    ("LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("LOCAL_RANK", "LOCAL_SIZE"),
    ("OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
# Says whose share Stoker has bound this process to. Children inherit it, as they do the binding.
SHARE = "STOKER_SHARE"
TF_TRAINERS = ("chief", "master", "worker")


class Launch(NamedTuple):
    rank: int
    world_size: int
    origin: str


class Local(NamedTuple):
    """A rank among those of one machine."""

    rank: int
    size: int
    variable: str | None = None  # the one that gave the rank

    @property
    def label(self) -> str:
        return f"{self.rank}/{self.size}"

    @property
    def has_share(self) -> bool:
        return os.environ.get(SHARE) == self.label


def find() -> Launch | None:
    """The innermost launcher wins: torchrun under Slurm starts several ranks in one of Slurm's tasks."""
    finders: Sequence[Callable[[], Launch | None]] = (
        torch_group,
        lambda: _variables("RANK", "WORLD_SIZE"),
        _jax,
        lambda: _variables("RANK_ID", "RANK_SIZE"),
        _tf_config,
        lambda: _variables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        _slurm,
    )
    for finder in finders:
        if launch := finder():
            return launch
    if os.environ.get("WORLD_SIZE", "") not in ("", "1"):
        warnings.warn(
            "WORLD_SIZE is set but RANK is not, so this process reads all the data. "
            "Call distribute() once the process group exists, or pass rank= and world_size=.",
            stacklevel=1,
        )
    return None


def on_this_machine() -> int:
    """How many ranks share this machine's memory."""
    if found := local():
        return found.size
    counts = (os.environ.get(name, "") for name in _LOCAL_COUNTS)
    return next((max(int(count), 1) for count in counts if count.isdecimal()), 1)


def local() -> Local | None:
    """This process's place on its machine, where the innermost launcher says."""
    places = [(os.environ.get(rank, ""), os.environ.get(size, ""), rank) for rank, size in _LOCAL_PAIRS]
    bound_rank, _, bound_size = os.environ.get(SHARE, "").partition("/")
    slurm = (os.environ.get("SLURM_LOCALID", ""), _slurm_tasks_here(), "SLURM_LOCALID")
    for rank, size, variable in (*places, (bound_rank, bound_size, SHARE), slurm):
        if rank.isdecimal() and size.isdecimal() and int(size):
            return Local(int(rank), int(size), variable)
    return None


def _slurm_tasks_here() -> str:
    """Slurm lists the tasks of each node as in "2(x3),1"."""
    if not os.environ.get("SLURM_LOCALID") or not _slurm():
        return ""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    counts = [count for count, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) for _ in range(int(nodes or 1))]
    node = os.environ.get("SLURM_NODEID", "0")
    known = node.isdecimal() and int(node) < len(counts)
    return counts[int(node)] if known else os.environ.get("SLURM_NTASKS_PER_NODE", "")


def _variables(rank: str, size: str) -> Launch | None:
    if not os.environ.get(rank) or not os.environ.get(size):
        return None
    try:
        return Launch(int(os.environ[rank]), int(os.environ[size]), f"{rank} and {size}")
    except ValueError:
        raise PipelineError(
            f"{rank} and {size} must be whole numbers, but are {os.environ[rank]!r} and {os.environ[size]!r}. "
            "Mend them, or pass rank= and world_size=."
        ) from None


def _slurm() -> Launch | None:
    launch = _variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS") or _variables("SLURM_PROCID", "SLURM_NTASKS")
    if launch is None or launch.rank:
        return launch
    # sbatch gives its one script task 0 of the job's many, but no step. Only srun starts the others.
    step = os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID")
    if step:
        return launch if step.isdigit() and int(step) < _SLURM_SPECIAL_STEPS else None
    in_job = os.environ.get("SLURM_JOB_ID") or os.environ.get("SLURM_JOBID")
    return None if in_job and not os.environ.get("SLURM_STEP_NUM_TASKS") else launch


def _tf_config() -> Launch | None:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        cluster, task = config.get("cluster", {}), config.get("task", {})
        trainers = [(kind, n) for kind in TF_TRAINERS for n in range(len(cluster.get(kind, ())))]
        if not trainers:
            return None
        if task["type"] in ("evaluator", "ps"):
            return Launch(0, 1, "TF_CONFIG")
        return Launch(trainers.index((task["type"], int(task.get("index", 0)))), len(trainers), "TF_CONFIG")
    except (ValueError, TypeError, KeyError, AttributeError):
        raise PipelineError(
            'TF_CONFIG must be JSON with a "cluster", and a "task" that is in it. '
            "Mend it, or pass rank= and world_size=."
        ) from None


def _jax() -> Launch | None:
    jax: Any = sys.modules.get("jax")
    if jax is None:
        return None
    # Asking would start JAX's back end, after which jax.distributed.initialize() refuses to run.
    bridge: Any = sys.modules.get("jax._src.xla_bridge")
    if bridge and not bridge.backends_are_initialized() and not jax.distributed.is_initialized():
        return None
    return Launch(jax.process_index(), jax.process_count(), "JAX") if jax.process_count() > 1 else None


def torch_group() -> Launch | None:
    group: Any = sys.modules.get("torch.distributed")
    if group is None or not group.is_available() or not group.is_initialized():
        return None
    return Launch(group.get_rank(), group.get_world_size(), "the torch process group")
