"""MAT v7.3: our walk of the file, and what it lets HDF5 do."""

import numpy as np
from matlab_kit import objects, random_sparse, save

from stoker.formats.loading.mat import v73

HEADER = save({}, "7.3")[:512]


def seeds():
    numbers, records = np.eye(3) * 1j, objects((1, 2), [{"a": "x"}, {"a": np.empty((0, 1))}])
    for value in (numbers, "text", records, objects((1, 1), [numbers]), random_sparse(np.random.default_rng(0))):
        yield save({"x": value}, "7.3")[len(HEADER) :]


def run(data):
    v73.read(HEADER + data, "x.mat")
