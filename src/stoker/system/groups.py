"""Torch process groups, with sums over their ranks that stay on the host.

NCCL sums on the thread's current GPU, and reading the result waits for the training step there. So a group that cannot
sum on the CPU gets a gloo group beside it. That one is connected through the group's own store, because
`torch.distributed.new_group` would need a call from every rank of the job, also from those that read no data.
"""

from __future__ import annotations

import atexit
import os
import sys
import weakref
from datetime import timedelta
from typing import Any

from numpy.typing import NDArray

from stoker.errors import PipelineError, WorkerError
from stoker.system import ranks

_side_groups: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
atexit.register(_side_groups.clear)  # Their threads must end before the interpreter does.
_agreed: weakref.WeakKeyDictionary[Any, set[object]] = weakref.WeakKeyDictionary()
_inherited = False


def _note_fork() -> None:
    global _inherited
    _inherited = ranks.torch_group() is not None


os.register_at_fork(after_in_child=_note_fork)


def _distributed() -> Any:
    return sys.modules.get("torch.distributed")


class HostGroup:
    """A torch process group and this process's place in it. A copy in another process has only the place."""

    def __init__(self, rank: int, size: int, group: Any = None) -> None:
        self.rank, self.size, self._group = rank, size, group

    def __reduce__(self) -> tuple[Any, ...]:
        return HostGroup, (self.rank, self.size)

    @staticmethod
    def default() -> HostGroup | None:
        """The group of all the ranks of the job, if there is one."""
        found = ranks.torch_group()
        return found and HostGroup(found.rank, found.world_size, _distributed().group.WORLD)

    @staticmethod
    def of(group: Any) -> HostGroup:
        """Makes one from what a user passed as `group=`."""
        meshes: Any = sys.modules.get("torch.distributed.device_mesh")
        if meshes and isinstance(group, meshes.DeviceMesh):
            if group.ndim != 1:
                raise PipelineError(
                    f"group= needs a DeviceMesh of one dimension, but this one has the shape {tuple(group.shape)}. "
                    'Pass its data-parallel dimension, as in mesh["dp"].'
                )
            group = _distributed().GroupMember.NON_GROUP_MEMBER if group.get_coordinate() is None else group.get_group()
        if ranks.torch_group():
            if isinstance(group, _distributed().ProcessGroup):
                return HostGroup(group.rank(), group.size(), group)
            if isinstance(group, int) and group == _distributed().GroupMember.NON_GROUP_MEMBER:
                raise PipelineError("This rank is no member of group=. Pass the data-parallel group that it is in.")
        raise PipelineError(
            f"group= needs a live torch process group or a DeviceMesh, but was given a {type(group).__name__}. "
            "Pass the data-parallel group, or else rank= and world_size=."
        )

    @property
    def connected(self) -> bool:
        """False in a copy, and in a forked child, whose sockets are its parent's."""
        return self._group is not None and not _inherited

    @property
    def patience(self) -> timedelta:
        """How long to wait for another rank. A store that the user made may give up sooner than the trainer would."""
        longest: timedelta = max(self._group.get_group_store().timeout, _distributed().default_pg_timeout)
        return longest

    @property
    def agreed(self) -> set[object]:
        """What this process has compared with the other ranks, and need not ask the store again."""
        return _agreed.setdefault(self._group, set())

    def store(self, topic: str) -> Any:
        """The keys on this topic in the store that the group's ranks share."""
        return _distributed().PrefixStore(f"stoker/{topic}", self._group.get_group_store())

    def add_up(self, array: NDArray[Any]) -> None:
        """Replaces an array with its sum over the ranks. It is collective: all ranks call it, in the same order."""
        self._on_host().allreduce([sys.modules["torch"].from_numpy(array)]).wait()

    def _on_host(self) -> Any:
        if "cpu:" in _distributed().get_backend_config(self._group):
            return self._group
        if self._group not in _side_groups:
            # A job that makes its group again may keep its store, with the addresses of the earlier connections.
            store = self.store(f"gloo/{self.store('gloo').add(f'connections of {self.rank}', 1)}")
            try:
                side = _distributed().ProcessGroupGloo(store, self.rank, self.size, self.patience)
            except RuntimeError as error:
                raise WorkerError(
                    f"Rank {self.rank} of {self.size} could not connect to the others over gloo: {error} "
                    "Set GLOO_SOCKET_IFNAME to the network interface through which the machines reach each other."
                ) from error
            _side_groups[self._group] = side
        return _side_groups[self._group]
