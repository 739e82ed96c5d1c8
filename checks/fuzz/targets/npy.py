"""`.npy`, whole and by rows, and `.npz`. An array must be the one that NumPy loads."""

import io
import warnings

import numpy as np

import stoker
from checks.fuzz.kit import by_kind, kind_of, saved, survivors
from stoker.formats.loading import registry
from stoker.formats.loading.arrays import decode_npy

WORDS = [b"True", b"'|O'", b"'<U0'", b"'V0'", b"'>M8[s]'", b"(0,)", b"()", b"-1", b"2L", b"9223372036854775808", b"**"]
ARRAYS = [np.arange(6.0).reshape(2, 3), np.eye(2, 3, order="F"), np.zeros(2, "i2,(2,)f4"), np.array(["ab"]), np.int8(1)]
_MAGIC = b"\x93NUMPY"


def _written(write, *arrays):
    write(file := io.BytesIO(), *arrays)
    return file.getvalue()


def seeds():
    files = [_written(np.save, array) for array in ARRAYS]
    parts = [file[10:].replace(b"  ", b"") for file in files]
    return by_kind(files, parts, parts, [_written(write, *ARRAYS[:2]) for write in (np.savez, np.savez_compressed)])


def _sized(data):
    """With the length of the header put before it."""
    size = data.find(b"\n") + 1
    return _MAGIC + (b"\1\0" + size.to_bytes(2, "little") if size % 3 else b"\3\0" + size.to_bytes(4, "little")) + data


def run(data):
    kind, data = kind_of(data, 4)
    warnings.simplefilter("ignore")  # NumPy warns of old spellings.
    if kind == 3:
        return registry.decode(data, "x.npz")
    data = _sized(data) if kind else data
    if kind == 2:
        return survivors(stoker.read_npy(saved("x.npy", data)).take(8))
    array = decode_npy(data, "x.npy")
    if array.nbytes:
        expected = np.load(io.BytesIO(data))
        assert (array.dtype, array.shape) == (expected.dtype, expected.shape)
        assert array.dtype.names or array.tobytes() == expected.tobytes()
