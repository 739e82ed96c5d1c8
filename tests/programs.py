"""Seeded random pipelines, which can be run by the engine or by the naive interpreter."""

import functools
import json
import warnings

import numpy as np
from naive import Program

import stoker
from stoker.loader import Loader
from stoker.runtime.run import Settings


def total(element):
    """One number from any element, so that every function fits after every operator."""
    if isinstance(element, dict):
        return sum(total(value) for value in element.values())
    if isinstance(element, tuple):
        return sum((place + 1) * total(value) for place, value in enumerate(element))
    flat = np.ravel(element)
    return int(flat @ np.arange(1, len(flat) + 1)) % 1_000_003


def number(element):
    return total(element) + 1


def nest(element):
    return {"a": np.array([total(element), 7]), "b": (total(element) % 5, 3)}


def fails(element):
    if total(element) % 11 == 5:
        raise ArithmeticError(total(element))
    return total(element)


def most(element):
    return total(element) % 3 != 0


def few(element):
    return total(element) % 4 == 1


def fails_to_decide(element):
    return fails(element) % 5 != 0


def draw(element, rng):
    return total(element) * 3 + int(rng.integers(1000))


class Facts:
    """What the next operator may assume."""

    def __init__(self, random_access):
        self.random_access = random_access
        self.uniform = True  # the elements can be stacked
        self.may_fail = False


def random_source(random):
    kind = random.choice(["range", "sequence", "arrays", "generator", "plain", "indexed", "gzip"])
    if kind in ("plain", "indexed", "gzip"):
        sizes = [random.choice([0, 1, 3, 7, 16]) for _ in range(random.randint(1, 4))]
        # Numbers from 128 take a byte more, so some files have records of one size and some do not.
        contents = tuple(tuple(range(120 * n, 120 * n + size)) for n, size in enumerate(sizes))
        return Program("files", (kind, contents)), Facts(kind != "gzip")
    return Program("values", (kind, range(random.choice([0, 1, 2, 9, 24, 40, 70])))), Facts(kind != "generator")


def add_element_operator(program, facts, random):
    name = random.choice(["map", "map", "random_map", "filter", "ignore_errors", "prefetch"])
    if name == "map":
        function = random.choice([number, nest, fails])
        facts.uniform, facts.may_fail = True, facts.may_fail or function is fails
        return program.then(name, function)
    if name == "random_map":
        facts.uniform = True
        return program.then(name, draw, random.randrange(3))
    if name == "prefetch":
        return program.then(name, random.choice([None, 1, 5]))
    facts.random_access = False
    if name == "filter":
        predicate = random.choice([most, most, few, fails_to_decide])
        facts.may_fail |= predicate is fails_to_decide
        return program.then(name, predicate)
    facts.may_fail = False
    return program.then(name, random.choice([None, 1000]))


def add_order_operator(program, facts, random):
    name = random.choice(["shuffle", "shuffle", "shuffle", "repeat", "take", "skip", "shard"])
    if name == "shuffle":
        size = None if facts.random_access and random.random() < 0.5 else random.choice([1, 2, 5, 12, 100])
        facts.random_access &= size is None
        return program.then(name, size, random.randrange(3), random.random() < 0.8)
    if name == "repeat":
        count = random.choice([0, 1, 2, 2, 3, None])
        if count is None:
            return program.then(name, None).then("take", random.randrange(50))
        return program.then(name, count)
    if name == "shard":
        count = random.randint(1, 4)
        return program.then(name, count, random.randrange(count))
    return program.then(name, random.choice([0, 3, 20, 35] if name == "take" else [0, 1, 4, 9]))


def add_group_operator(program, facts, random):
    if not facts.uniform:
        program = program.then("map", number)
    # Whether a failure in a dropped remainder is seen depends on whether it is read at all.
    drop_remainder = random.random() < 0.3 and not facts.may_fail
    facts.uniform = drop_remainder
    return program.then("batch", random.choice([1, 2, 3, 8]), drop_remainder)


def random_program(random):
    program, facts = random_source(random)
    for _ in range(random.randint(0, 6)):
        add = random.choices([add_element_operator, add_order_operator, add_group_operator], [4, 4, 1.5])[0]
        program = add(program, facts, random)
    return program


@functools.cache
def _written(folder, contents, compression):
    name = f"{folder}/{len(contents)}-{'-'.join(str(len(values)) for values in contents)}-{compression}"
    return [
        stoker.write_tfrecord([{"x": x} for x in values], f"{name}-{n}", compression=compression)[0]
        for n, values in enumerate(contents)
    ]


def build(program, folder):
    name, arguments = program.name, program.arguments
    if name == "files":
        paths = _written(folder, arguments[1], "gzip" if arguments[0] == "gzip" else None)
        index = f"{folder}/index" if arguments[0] == "indexed" else None
        return stoker.read_tfrecord(paths, {"x": stoker.Fixed("int64")}, index=index)
    if name == "values":
        kind, items = arguments
        return {
            "range": lambda: stoker.range(items.start, items.stop),
            "sequence": lambda: stoker.from_sequence(list(items)),
            "arrays": lambda: stoker.from_arrays(np.array(items, np.int64)),
            "generator": lambda: stoker.from_generator(lambda: iter(items)),
        }[kind]()
    dataset = build(program.inputs[0], folder)
    if name == "random_map":
        return dataset.random_map(arguments[0], seed=arguments[1])
    if name == "ignore_errors":
        return dataset.ignore_errors(max_errors=arguments[0])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "skip.. after a shuffle")
        return getattr(dataset, name)(*arguments)


def loader_of(dataset, **settings):
    return Loader(dataset._node, Settings(**settings))


def random_settings(random):
    return {
        "executor": random.choice([None, "inline", "threads"]),
        "workers": random.choice([None, 1, 2, 5]),
        "chunk_rows": random.choice([None, 1, 2, 3, 7, 64]),
    }


def through_json(state):
    return json.loads(json.dumps(state))
