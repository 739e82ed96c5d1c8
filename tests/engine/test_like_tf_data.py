"""The operators that we share with tf.data give its elements."""

from random import Random

import numpy as np
import pytest
from naive import plain

import stoker


def random_call(random, rank):
    """An operator's name, its arguments, and the rank of the elements after it."""
    size = random.randint(1, 5)
    calls = [
        ("take", (random.choice([-1, 0, 7, 30]),)),
        ("skip", (random.choice([0, 1, 3, 6]),)),
        ("repeat", (random.randint(1, 3),)),
        ("shard", (size, random.randrange(size))),
        ("prefetch", (random.choice([-1, 1, 3]),)),
        ("shuffle", (1,)),
        ("map", (lambda x, y: (x + y, y * 2), random.choice([None, -1, 2]))),
        ("batch", (size, True)),
    ]
    if not rank:
        calls += [("filter", (lambda x, y: (x + y) % 3 != 0,))] * 2
    name, arguments = random.choice(calls)
    return name, arguments, rank + (name == "batch")


@pytest.mark.filterwarnings("ignore:skip.. after a shuffle")
@pytest.mark.parametrize("block", range(4))
def test_random_chains_give_the_same_elements(tf, block):
    for random in map(Random, range(100 * block, 100 * block + 40)):
        arrays = np.arange(random.choice([1, 12, 41])), np.arange(41) ** 2
        arrays = arrays[0], arrays[1][: len(arrays[0])]
        ours, theirs, rank = stoker.from_arrays(arrays), tf.data.Dataset.from_tensor_slices(arrays), 0
        for _ in range(random.randint(1, 5)):
            name, arguments, rank = random_call(random, rank)
            ours, theirs = getattr(ours, name)(*arguments), getattr(theirs, name)(*arguments)
        if random.random() < 0.5:
            ours, theirs = ours.batch(4), theirs.batch(4)
        assert list(map(plain, ours)) == list(map(plain, theirs.as_numpy_iterator())), ours
        if theirs.cardinality() > 0 and "filter" not in repr(ours):
            assert len(ours) == theirs.cardinality(), ours


def test_special_counts_and_dropped_errors_agree(tf):
    ours, theirs = stoker.range(2, 30, 3), tf.data.Dataset.range(2, 30, 3)
    for chain in (lambda ds: ds.skip(-1), lambda ds: ds.repeat(-1).take(25), lambda ds: ds.take(0).repeat()):
        assert list(chain(ours)) == list(chain(theirs).as_numpy_iterator())
    assert list(ours.map(lambda n: 100 // (n - 8)).ignore_errors()) == list(
        theirs.map(lambda n: 100 // (n - 8)).ignore_errors().as_numpy_iterator()
    )
