"""JAX's devices and shardings. XLA stages and queues its own copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stoker.devices.device import Device, Lane
from stoker.errors import DataError
from stoker.runtime.memory import Account


class JaxDevice(Device):
    """Under a sharding, steps run on its first local device, and the result is then spread by copies alone.

    A program on several devices, launched from a thread of ours beside the trainer's, could reach them in another
    order than the trainer's does, and deadlock in a collective.
    """

    how = "by jax.device_put"
    wider = 'turn on 64-bit types with jax.config.update("jax_enable_x64", True)'

    def __init__(self, jax: Any, target: Any) -> None:
        self.jax = jax
        self._sharding = target if isinstance(target, jax.sharding.Sharding) else None
        if self._sharding is None:
            self._first, self.name = target, name_of(target)
        else:
            self._first = min(target.addressable_devices, key=lambda device: device.id)
            self.name = f"{getattr(target, 'spec', 'a sharding')} over {len(target.device_set)} JAX devices"

    def holds(self, dtype: np.dtype[Any]) -> bool:
        return dtype.char not in "gG" and self.jax.dtypes.canonicalize_dtype(dtype) == dtype  # g: long double

    def is_array(self, value: Any) -> bool:
        return isinstance(value, self.jax.Array)

    def put(self, arrays: Sequence[Any]) -> list[Any]:
        # XLA reads the host's memory after the call has returned, and `arrays` keeps the pool from reusing it.
        placed: list[Any] = self.jax.block_until_ready(self.jax.device_put(list(arrays), self._first))
        return placed

    def lane(self, number: int, account: Account, most_bytes: int) -> Lane:
        return _JaxLane(self)

    def finished(self, array: Any, path: str, by_row: bool) -> Any:
        if self._sharding is None:
            return self.jax.device_put(array, self._first)
        sharding = self._sharding_for(array, path, by_row)
        try:
            return self.jax.make_array_from_process_local_data(sharding, array)
        except ValueError as error:
            raise DataError(
                f"{path} has shape {tuple(array.shape)}, which {self.name} cannot split evenly. Use a batch size "
                'that the devices divide, with drop_remainder=True or distribute(even="pad") for the last batch.'
            ) from error

    def _sharding_for(self, array: Any, path: str, by_row: bool) -> Any:
        """The leaves of a batch differ in rank, and each takes as much of the spec as it has axes."""
        sharding: Any = self._sharding
        if not isinstance(sharding, self.jax.sharding.NamedSharding):
            return sharding
        spec = tuple(sharding.spec)[: array.ndim if by_row else 0]
        if any(sharding.spec) and not (by_row and array.ndim) and not sharding.is_fully_addressable:
            raise DataError(
                f"{path} is {'a scalar' if by_row else 'ragged'}, so the parts that the processes hold cannot be "
                "joined into one array. Make it a dense array with a row for each element, as padded_batch does."
            )
        partition = self.jax.sharding.PartitionSpec(*spec)
        return self.jax.sharding.NamedSharding(sharding.mesh, partition, memory_kind=sharding.memory_kind)

    def vectorised(self, function: Callable[..., Any]) -> Callable[..., Any]:
        mapped: Callable[..., Any] = self.jax.vmap(function)
        return mapped

    def stack(self, arrays: Sequence[Any]) -> Any:
        return self.jax.numpy.stack(arrays)

    def copy(self, array: Any) -> Any:
        return array  # Nothing can change it.

    def fetch(self, array: Any) -> Any:
        return np.asarray(array)


class _JaxLane(Lane):
    device: JaxDevice

    def send(self, arrays: Sequence[Any], paths: Sequence[str], by_row: Sequence[bool]) -> list[Any]:
        """Each part goes straight to its own device."""
        sent: list[Any] = self.device.jax.block_until_ready(list(map(self.device.finished, arrays, paths, by_row)))
        return sent

    def fence(self, arrays: Sequence[Any]) -> Any:
        # Waited for here, since JAX reports an error only then, and it belongs to this batch.
        self.device.jax.block_until_ready(arrays)


def name_of(device: Any) -> str:
    return f"JAX {device.platform}:{device.id}"
