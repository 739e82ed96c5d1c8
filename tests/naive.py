"""A sequential interpreter of pipelines, one row at a time, that shares no code with the engine.

A program is `(name, arguments, inputs)`. The hashes are written out again here, which also pins them:
saved states depend on their values.
"""

import copy
import itertools
import math
from typing import Any, NamedTuple

import numpy as np
from numpy.random.bit_generator import ISeedSequence

MASK = 2**64 - 1


class Program(NamedTuple):
    name: str
    arguments: tuple = ()
    inputs: tuple = ()

    def then(self, name, *arguments):
        return Program(name, arguments, (self,))

    def walk(self):
        yield self
        for program in self.inputs:
            yield from program.walk()

    def __repr__(self):
        shown = ", ".join(getattr(argument, "__name__", None) or repr(argument) for argument in self.arguments)
        if len(self.inputs) == 1:
            return f"{self.inputs[0]!r}.{self.name}({shown})"
        return f"{self.name}({list(self.inputs) or ''}{shown})"


class Row(NamedTuple):
    value: Any
    split: int
    ordinal: int
    pass_seed: int
    error: Exception | None = None
    counts: bool = True
    sub: int = 0


class After(NamedTuple):
    """What an operator must know of those after it."""

    mix: tuple | None = None
    ignore: bool = False
    ungrouped: int = 0  # how often elements are taken apart between it and that shuffle


def scramble(x):
    for _ in range(2):
        x = (x ^ x >> 32) * 0xD6E8FEB86659FD93 & MASK
    return x ^ x >> 32


def mix(key, *values):
    for value in values:
        key = scramble(scramble(key + 0x9E3779B97F4A7C15 & MASK) + value * 0xC2B2AE3D27D4EB4F & MASK)
    return key


def below(random, bound):
    return random * bound >> 64


def permutation(length, key):
    if length <= 64:
        order = list(range(length))
        for left in range(length, 1, -1):
            other = below(mix(key, left), left)
            order[left - 1], order[other] = order[other], order[left - 1]
        return order
    height = math.isqrt(length)
    width = -(-length // height)
    keys = [mix(key, number) for number in range(14 if length < 4096 else 6)]

    def place(position):
        row, column = divmod(position, width)
        for first, second in zip(keys[::2], keys[1::2], strict=True):
            row = (row + below(scramble(first + column & MASK), height)) % height
            column = (column + below(scramble(second + row & MASK), width)) % width
        return row * width + column if row * width + column < length else place(row * width + column)

    return [place(position) for position in range(length)]


class Words(ISeedSequence):
    def __init__(self, words):
        self.words = np.array(words, np.uint64)

    def generate_state(self, n_words, dtype=None):
        return self.words


def stack(values):
    if isinstance(values[0], dict):
        return {key: stack([value[key] for value in values]) for key in values[0]}
    if isinstance(values[0], tuple):
        return tuple(stack(column) for column in zip(*values, strict=True))
    return np.array(values)


def plain(value):
    """Lists and numbers only, for comparison."""
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def outcome(elements):
    """The elements, and then the error that ended them, if one did."""
    seen = []
    try:
        for element in elements:
            seen.append(plain(element))
    except ArithmeticError as error:
        seen.append(("error", *error.args))
    return seen


def interpret(program, epoch=0):
    for row in rows(program, mix(0, epoch)):
        if row.error:
            raise row.error
        yield row.value


OPERATORS = {}
GROUPING = ("batch", "padded_batch", "sliding_window", "pack")


def operator(function):
    OPERATORS[function.__name__.rstrip("_")] = function
    return function


NOTHING_AFTER = After()


def rows(program, pass_seed, after=NOTHING_AFTER):
    if after.mix and goes_by_position(program, after) and not (after.ignore and is_grouped(program)):
        in_order = after._replace(mix=None)
        if is_in_file_order(program):
            return spread(list(rows(program, pass_seed, in_order)), pass_seed, *after.mix)
        if count := sliced_files(program):
            held = list(rows(program, pass_seed, in_order))
            return in_turn([iter([row for row in held if row.split == n]) for n in file_order(count, pass_seed, after)])
    return OPERATORS[program.name](program, pass_seed, after, *program.arguments)


KEEP_RANDOM_ACCESS = {"map", "random_map", "prefetch", "repeat", "take", "skip", "shard", "enumerate", "batch"}
KEEP_RANDOM_ACCESS |= {"padded_batch", "sliding_window", "concatenate", "zip", "mix"}


def goes_by_position(program, after):
    names = "take", "skip", "shard", "enumerate", "zip", "sliding_window"
    return program.name in names or (program.name in ("batch", "padded_batch") and not after.ungrouped)


def is_in_file_order(program):
    sources = [own.arguments for own in program.walk() if not own.inputs]
    return (
        all(own.name in KEEP_RANDOM_ACCESS for own in program.walk() if own.inputs)
        and all(kind in ("range", "sequence", "rows", "arrays", "table", "columns", "indexed") for kind, _ in sources)
        and any(kind == "indexed" and len(contents) > 1 for kind, contents in sources)
    )


def is_grouped(program):
    while program.name in ("map", "random_map", "prefetch", "take", "repeat"):
        program = program.inputs[0]
    return program.name in GROUPING


def sliced_files(program):
    """How many files the stream has that it only slices and maps, if it does."""
    while program.name in ("map", "random_map", "prefetch", "take", "skip", "shard"):
        program = program.inputs[0]
    return program.name == "files" and program.arguments[0] not in ("indexed", "splits") and len(program.arguments[1])


def file_order(count, pass_seed, after):
    key, reshuffle = mix(after.mix[0], -2), after.mix[1]
    return permutation(count, mix(key, pass_seed) if reshuffle else key)


def spread(held, pass_seed, key, reshuffle):
    word = (pass_seed if reshuffle else 0) ^ key
    start = (word - (word >> 63 << 64)) % max(len(held), 1)
    turned = held[start:] + held[:start]
    return in_turn([iter([turned[n] for n in part]) for part in np.array_split(range(len(held)), 16)])


def upstream(program, *names):
    return sum(other.name in names for other in program.walk()) - 1


def attempt(row, function):
    if row.error:
        return row
    try:
        return row._replace(value=function(row))
    except ArithmeticError as error:
        return row._replace(value=None, error=error)


@operator
def values(program, pass_seed, after, kind, items):
    return (
        Row({"x": np.array([item])} if kind in ("rows", "columns") else item, 0, ordinal, pass_seed)
        for ordinal, item in enumerate(items)
    )


def in_turn(lanes):
    while lanes:
        for lane in list(lanes):
            if (row := next(lane, None)) is None:
                lanes.remove(lane)
            else:
                yield row


@operator
def files(program, pass_seed, after, kind, contents):
    def read(numbers):
        return (Row({"x": x}, n, ordinal, pass_seed) for n in numbers for ordinal, x in enumerate(contents[n]))

    if not after.mix:
        return read(range(len(contents)))
    return in_turn([read([n]) for n in file_order(len(contents), pass_seed, after)])


@operator
def map_(program, pass_seed, after, function):
    def call(row):
        return copy.deepcopy(function(copy.deepcopy(row.value)))

    return (attempt(row, call) for row in rows(program.inputs[0], pass_seed, after))


@operator
def random_map(program, pass_seed, after, function, seed):
    key = mix(-1 - upstream(program, "random_map"), seed)

    def call(row):
        words = [mix(key, word, row.pass_seed, row.split, row.ordinal, row.sub) for word in range(4)]
        return function(row.value, np.random.Generator(np.random.PCG64(Words(words))))

    return (attempt(row, call) for row in rows(program.inputs[0], pass_seed, after))


@operator
def filter_(program, pass_seed, after, predicate):
    for row in rows(program.inputs[0], pass_seed, after):
        verdict = attempt(row, lambda row: predicate(row.value))
        if verdict.error:
            yield verdict._replace(counts=False)
        elif verdict.value:
            yield row


@operator
def ignore_errors(program, pass_seed, after, limit):
    early = limit is None or program.inputs[0].name in GROUPING
    return (row for row in rows(program.inputs[0], pass_seed, after._replace(ignore=early)) if not row.error)


@operator
def prefetch(program, pass_seed, after, size):
    return rows(program.inputs[0], pass_seed, after)


@operator
def cache(program, pass_seed, after, where):
    made = enumerate(rows(program.inputs[0], mix(0, 0)))
    return (row._replace(split=0, ordinal=position, sub=0, pass_seed=pass_seed) for position, row in made)


@operator
def shuffle(program, pass_seed, after, size, seed, reshuffle):
    base = mix(upstream(program, "shuffle"), seed)
    key = mix(base, pass_seed) if reshuffle else base
    if size is None:
        held = list(rows(program.inputs[0], pass_seed))
        yield from (held[place] for place in permutation(len(held), key))
        return
    source = rows(program.inputs[0], pass_seed, After((base, reshuffle) if size > 1 else None, after.ignore))
    held = list(itertools.islice(source, size))
    for draw, row in enumerate(source):
        slot = below(mix(key, draw), size)
        yield held[slot]
        held[slot] = row
    yield from (held[place] for place in permutation(len(held), mix(key, -4)))


@operator
def repeat(program, pass_seed, after, count):
    for number in itertools.count() if count is None else range(count):
        empty = True
        for row in rows(
            program.inputs[0], mix(pass_seed, upstream(program, "repeat"), number) if number else pass_seed, after
        ):
            empty = False
            yield row
        if empty and count is None:
            return


def pick(source, wanted, stop=math.inf):
    place = 0
    while place < stop and (row := next(source, None)):
        if not row.counts or wanted(place):
            yield row
        place += row.counts


@operator
def take(program, pass_seed, after, count):
    return pick(rows(program.inputs[0], pass_seed, After(ignore=after.ignore)), lambda place: True, count)


@operator
def skip(program, pass_seed, after, count):
    return pick(rows(program.inputs[0], pass_seed), lambda place: place >= count)


@operator
def shard(program, pass_seed, after, count, index):
    return pick(rows(program.inputs[0], pass_seed), lambda place: place % count == index)


def good_or_all(program, pass_seed, after):
    any_order = program.name == "pack" or (after.ungrouped and program.name != "sliding_window")
    source = rows(
        program.inputs[0], pass_seed, After(after.mix, ungrouped=max(after.ungrouped - 1, 0)) if any_order else After()
    )
    return (row for row in source if not (row.error and after.ignore))


def merged(group, combine):
    failed = [row for row in group if row.error]
    if failed:
        return group[0]._replace(value=None, error=failed[0].error, counts=all(row.counts for row in failed))
    return group[0]._replace(value=combine([row.value for row in group]))


@operator
def batch(program, pass_seed, after, size, drop_remainder):
    source = good_or_all(program, pass_seed, after)
    while group := list(itertools.islice(source, size)):
        if len(group) == size or not drop_remainder:
            yield merged(group, stack)


def pad(arrays):
    longest = max(map(len, arrays))
    return np.array([[*array, *[0] * (longest - len(array))] for array in arrays], np.int64)


@operator
def padded_batch(program, pass_seed, after, size):
    source = good_or_all(program, pass_seed, after)
    while group := list(itertools.islice(source, size)):
        yield merged(group, pad)


@operator
def sliding_window(program, pass_seed, after, size, shift):
    held = list(good_or_all(program, pass_seed, after))
    return (merged(held[start : start + size], stack) for start in range(0, len(held) - size + 1, shift))


@operator
def bucket(program, pass_seed, after, max_tokens):
    buckets = {}
    for row in rows(program.inputs[0], pass_seed, After(after.mix, ungrouped=max(after.ungrouped - 1, 0))):
        if row.error:
            yield row._replace(counts=False)
            continue
        longest = next(n for power in itertools.count() if (n := int(1.2**power)) >= len(row.value))
        capacity = max(max_tokens // longest, 1)
        buckets.setdefault(capacity, []).append(row)
        if len(buckets[capacity]) == capacity:
            yield merged(buckets.pop(capacity), pad)
    yield from (merged(buckets[capacity], pad) for capacity in sorted(buckets, reverse=True))


def child(row, place, **changes):
    return row._replace(sub=row.sub * 0x2545F4914F6CDD1D + place + 1 & MASK, **changes)


@operator
def pack(program, pass_seed, after, length, split):
    first, cells = None, []

    def flush():
        nonlocal cells
        columns = zip(*cells, *[(0, 0, 0)] * (length - len(cells)), strict=True)
        cells = []
        return first._replace(
            value=dict(zip(["tokens", "segment_ids", "positions"], map(np.array, columns), strict=True))
        )

    for row in good_or_all(program, pass_seed, after):
        if row.error:
            cells = []
            yield row._replace(counts=False)
            continue
        if not split and len(cells) + len(row.value) > length:
            yield flush()
        for place, token in enumerate(row.value):
            if not cells:
                first = child(row, place)
                cells.append((token, 1, 0))
            else:
                cells.append((token, cells[-1][1], cells[-1][2] + 1) if place else (token, cells[-1][1] + 1, 0))
            if len(cells) == length:
                yield flush()
    if cells:
        yield flush()


def opened(row, function):
    row = attempt(row, lambda row: function(row.value))
    if row.error:
        yield child(row, 0, counts=False)
    elif isinstance(row.value, Program):
        for inner in rows(row.value, mix(row.pass_seed, row.split, row.ordinal, row.sub)):
            yield child(row, inner.ordinal, value=inner.value, pass_seed=inner.pass_seed)
    else:
        yield from (child(row, place, value=value) for place, value in enumerate(row.value))


@operator
def interleave(program, pass_seed, after, function, cycle, block):
    """As tf.data documents it."""
    source, slots, ended = (
        rows(program.inputs[0], pass_seed, After(after.mix, ungrouped=after.ungrouped + (function is unstack))),
        [None] * cycle,
        False,
    )
    for turn in itertools.cycle(range(cycle)):
        if slots[turn] is None and not ended:
            row = next(source, None)
            slots[turn], ended = row and opened(row, function), row is None
        if ended and not any(slots):
            return
        for _ in range(block if slots[turn] else 0):
            if (row := next(slots[turn], None)) is None:
                slots[turn] = None
                break
            yield row


@operator
def flat_map(program, pass_seed, after, function):
    return interleave(program, pass_seed, after, function, 1, 1)


def unstack(value):
    if isinstance(value, dict):
        return [dict(zip(value, row, strict=True)) for row in unstack(tuple(value.values()))]
    return list(zip(*map(unstack, value), strict=True)) if isinstance(value, tuple) else list(value)


@operator
def unbatch(program, pass_seed, after):
    return flat_map(program, pass_seed, after, unstack)


@operator
def enumerate_(program, pass_seed, after, start):
    for row in rows(program.inputs[0], pass_seed):
        yield row._replace(value=(start, row.value))
        start += row.counts


def branch(program, number, pass_seed, after):
    own = rows(program.inputs[number], pass_seed, After(after.mix, ungrouped=after.ungrouped))
    return (row._replace(split=row.split * len(program.inputs) + number) for row in own)


@operator
def concatenate(program, pass_seed, after):
    return itertools.chain(branch(program, 0, pass_seed, after), branch(program, 1, pass_seed, after))


@operator
def zip_(program, pass_seed, after):
    return (merged(pair, tuple) for pair in zip(*(rows(side, pass_seed) for side in program.inputs), strict=False))


def mixed(program, pass_seed, after, weights, seed, stop):
    lanes = {number: branch(program, number, pass_seed, after) for number in range(len(weights))}
    owners = [number for number, weight in enumerate(weights) for _ in range(weight // math.gcd(*weights))]
    for block in itertools.count():
        for place in permutation(len(owners), mix(mix(-(1 << 32) & MASK, seed), block)):
            if owners[place] in lanes:
                if row := next(lanes[owners[place]], None):
                    yield row
                    continue
                del lanes[owners[place]]
                if stop == "first" or not lanes:
                    return


OPERATORS["mix"] = mixed


def uniform(word):
    return (word >> 11) * 2.0**-53


@operator
def sample(program, pass_seed, after, weights, count):
    key = mix(upstream(program, "sample"), 0, -3)
    for place in range(count):
        target = uniform(mix(key, 0, pass_seed, 0, place, 0)) * sum(weights)
        chosen = next(n for n, bound in enumerate(itertools.accumulate(weights)) if bound > target)
        yield list(rows(program.inputs[0], mix(pass_seed, key, place + 1)))[chosen]


@operator
def split(program, pass_seed, after, part, by_position):
    """Only straight after a source."""
    key, held = mix(0, 0, -4), list(rows(program.inputs[0], pass_seed, after if not by_position else NOTHING_AFTER))
    if by_position:
        order, cut = permutation(len(held), key), round(0.75 * len(held))
        return (held[place] for place in (order[cut:] if part else order[:cut]))
    return (row for row in held if (uniform(mix(key, 0, 0, row.split, row.ordinal, 0)) >= 0.75) == part)
