"""MAT v4 and v5. The decoder is called directly, since `load` would turn any exception into a DataError."""

import struct

import numpy as np
from matlab_kit import V5_HEADER, compressed, random_sparse, random_value, save

from checks.fuzz.kit import by_kind, kind_of
from stoker.formats.loading.mat import decode_mat

WORDS = [struct.pack("<i", number) for number in (-1, 2**31 - 1, *range(19))]


def seeds():
    rng = np.random.default_rng(0)
    old = [save({"x": value}, "4") for value in (np.eye(2), np.eye(2) * 1j, "text", random_sparse(rng, ["float64"]))]
    bodies = [save({"x": random_value(rng, 1)}, "6")[len(V5_HEADER) :] for _ in range(60)]
    return by_kind([*old, save({"x": np.eye(2)}, "7")], bodies, bodies[:2])


def run(data):
    kind, rest = kind_of(data, 3)
    decode_mat([rest, V5_HEADER + rest, V5_HEADER + compressed(rest)][kind], "x.mat")
