"""What the tests of cache() share."""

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


every_source = pytest.mark.parametrize("kind", ["positions", "stream", "generator"])
in_order_and_shuffled = pytest.mark.parametrize("order", [lambda ds: ds, lambda ds: ds.shuffle()], ids=["tee", "fill"])
