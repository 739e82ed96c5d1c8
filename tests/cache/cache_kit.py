"""What the tests of cache() share."""

import dataclasses

import numpy as np
import pytest

import stoker


class Calls:
    """A function that notes its arguments. The notes are no part of its fingerprint."""

    def __init__(self, function=lambda n: n * n):
        self.function, self.seen = function, []

    def __call__(self, element):
        self.seen.append(element)
        return self.function(element)

    def fingerprinted(self):
        return self.function

    def taken(self):
        seen, self.seen = sorted(self.seen), []
        return seen


def numbers(kind, count):
    if kind == "positions":
        return stoker.range(count)
    if kind == "stream":
        return stoker.range(count).filter(lambda n: True)
    return stoker.from_generator(lambda: range(count))


def squares(count):
    return [n * n for n in range(count)]


def files(folder, ending):
    return sorted(folder.glob(f"stoker-*/{'?' * 16}.{ending}"))


def shown(value):
    """Equal only for values of the same types."""
    kind = type(value)
    if isinstance(value, dict):
        return kind, [(shown(key), shown(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return kind, [shown(item) for item in value]
    if dataclasses.is_dataclass(value):
        return kind, shown(vars(value))
    if isinstance(value, stoker.RaggedArray):
        return kind, shown(value.values), value.offsets.tolist()
    if isinstance(value, np.ndarray | np.generic):
        return kind, value.dtype, value.shape, shown(value.tolist())
    return kind, repr(value)


every_source = pytest.mark.parametrize("kind", ["positions", "stream", "generator"])
in_order_and_shuffled = pytest.mark.parametrize("order", [lambda ds: ds, lambda ds: ds.shuffle()], ids=["tee", "fill"])


@pytest.fixture(name="path", params=["memory", "disk"])
def memory_or_disk(request, tmp_path):
    return tmp_path / "cache" if request.param == "disk" else None
