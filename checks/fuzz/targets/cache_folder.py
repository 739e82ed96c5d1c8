"""A cache on disk. The input is a list of edits to its files, and whatever they are, the rows must stay the same."""

import shutil

import numpy as np

import stoker
from checks.fuzz.kit import SCRATCH, loader

ROWS = [{"n": n, "text": "x" * n, "any": [n, None]} for n in range(4)]
FOLDER = SCRATCH / "cache"


def _rows():
    with loader(stoker.from_sequence(ROWS).cache(FOLDER)) as running:
        return list(running)


_rows()
FILES = {path: path.read_bytes() for path in sorted(FOLDER.glob("*/*.[mre]*"), key=lambda path: path.stat().st_size)}


def seeds():
    return (np.random.default_rng(number).bytes(4 * (number % 3)) for number in range(30))


def run(data):
    files = dict(FILES)
    for kind, number, place, value in zip(*[iter(data)] * 4, strict=False):
        path = [*FILES][number % len(FILES)]
        content = files.pop(path, b"")
        at = place * len(content) // 256
        edits = [content[:at] + bytes([value]) + content[at + 1 :], content[:at], content + bytes([value]) * place]
        edits.append([*FILES.values()][value % len(FILES)])
        files |= {path: edits[kind % 5]} if kind % 5 < len(edits) else {}
    shutil.rmtree(FOLDER)
    next(iter(FILES)).parent.mkdir(parents=True)
    for path, content in files.items():
        path.write_bytes(content)
    try:
        assert _rows() == ROWS
    except stoker.StokerError as error:
        raise AssertionError("damage must be mended, not reported") from error
