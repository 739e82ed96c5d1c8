"""The node of `read_npy`."""

from __future__ import annotations

import ast
import io
from tokenize import TokenError

from numpy.lib import format as npy

from stoker.formats.arrays.mapped import Flat, copy_rows
from stoker.formats.arrays.source import ArrayFiles, ArraySource, Contents, oversized
from stoker.runtime import nests
from stoker.runtime.chunk import ORDINAL, Chunk, Columns
from stoker.runtime.frozen import frozen
from stoker.runtime.ragged import Array
from stoker.runtime.run import Context

_HEADER_BYTES = 100_000


class NpyFiles(ArrayFiles):
    def survey(self, number: int) -> Contents:
        try:
            flat = _header(self.read(number, 0, _HEADER_BYTES + 12))
        except (ValueError, TypeError, SyntaxError, TokenError, RecursionError, MemoryError) as error:
            reason = str(error).partition("\n")[0][:200]  # The rest of NumPy's advice is to allow pickles.
            fix = "Save it with numpy.save. For .npz and compressed files, use stoker.load or read_files."
            return Contents(0, None, (f"it does not start with a sound .npy header ({reason}). {fix}", 0))
        if refusal := _refusal(flat):
            return Contents(0, None, (f"its array {refusal}", flat.offset))
        size, rows = self.versions[number].size, flat.shape[0]
        end = flat.offset + rows * flat.row_bytes
        if end > size:
            whole = (size - flat.offset) // flat.row_bytes if flat.order == "C" else 0
            what = f"it is cut short: an array of {flat.dtype} with shape {flat.shape} would end at byte {end:,}."
            fault = (f"{what} Save or copy the file again.", size)
            return Contents(whole, flat._replace(shape=(whole, *flat.shape[1:])), fault)
        if end < size and self.read(number, end, 4096).strip(b"\0"):
            return Contents(rows, flat, (f"{size - end:,} more bytes follow its array. Save one in each file.", end))
        return Contents(rows, flat)

    def rows(self, number: int, tags: Array, context: Context) -> Chunk:
        array = copy_rows(self, number, self.contents[number].form, tags[:, ORDINAL], context)
        return Chunk(Columns(nests.Layout(), [array]), tags)


@frozen
class Npy(ArraySource):
    call = "read_npy"


def _header(head: bytes) -> Flat:
    file = io.BytesIO(head)
    version = npy.read_magic(file)
    if version not in ((1, 0), (2, 0), (3, 0)):
        raise ValueError(f"version {version} is unknown")
    read = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read(file, max_header_size=_HEADER_BYTES)
    if version == (3, 0):  # It differs in having UTF-8 field names, which no public reader of headers decodes.
        dtype = npy.descr_to_dtype(ast.literal_eval(head[12 : file.tell()].decode())["descr"])
    if min(shape, default=0) < 0 or dtype.shape:
        raise ValueError(f"its shape is {shape}, of {dtype}")
    return Flat(file.tell(), shape, dtype, "F" if fortran and len(shape) > 1 else "C")


def _refusal(flat: Flat) -> str | None:
    if flat.dtype.hasobject:
        return "holds pickled Python objects, which could run code and are never loaded. Save numbers or strings."
    if not flat.shape:
        return "is a single value, with no rows. Read it with stoker.load."
    return oversized(flat.shape, flat.row_bytes)
