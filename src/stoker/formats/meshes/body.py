"""Hands the body of a mesh file to the native readers, and words what they find wrong."""

from __future__ import annotations

import re
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from stoker import _native
from stoker._native import Encoding, Flaw, MeshFault, Role
from stoker.core.ragged import Array
from stoker.errors import DataError, damaged
from stoker.formats.encoding import encoding_of, text_of

MOST_ROWS = 2**31 - 1
MOST_PROPERTIES = 4096
HEADER_BYTES = 1 << 20

_SHOWN_BYTES = 60
_INTEGER = re.compile(rb"[+-]?\d{1,30}")
# A comma before three digits may set thousands apart.
_DECIMAL = re.compile(rb"[+-]?\d{1,30}(?:\.\d{0,30}|,(?!\d{3}$)\d{1,30})?(?:[eE][+-]?\d{1,3})?")

Property = tuple[Role, str, str]  # with the struct letters of its numbers, and of its length if it has one
# The scalars of an element, row by row; and for each other property, its values and how many belong to each row.
Table = tuple[Array, list[tuple[Array, Array]]]

_AGAIN = "Mend it, or export the mesh again."
_FLAWS = {
    Flaw.CUT: "the file ends before all that its header counts. Copy it again, or correct the counts.",
    Flaw.TOO_FEW: f"there are too few numbers. {_AGAIN}",
    Flaw.TOO_MANY: f"there are too many numbers. {_AGAIN}",
    Flaw.NOT_A_NUMBER: f"a word stands where a number should. {_AGAIN}",
    Flaw.NOT_WHOLE: f"an index, a length or an integer is not a whole number. {_AGAIN}",
    Flaw.OUT_OF_RANGE: f"a number is out of the range of its type. {_AGAIN}",
    Flaw.BAD_COLOR: f"what follows the indices is no colour, which has 1, 3 or 4 numbers. {_AGAIN}",
    Flaw.BAD_STATEMENT: "this is no OBJ statement. Check that the file is a Wavefront mesh.",
}


def count_in(word: bytes) -> int | None:
    """The whole number that a word of a header is. Some writers print every number as a float."""
    if _INTEGER.fullmatch(word):
        return int(word)
    if _DECIMAL.fullmatch(word) and (number := float(word.replace(b",", b"."))).is_integer():
        return int(number)
    return None


class Element(NamedTuple):
    name: str
    rows: int
    properties: Sequence[Property]


class Body(NamedTuple):
    data: bytes
    name: str
    encoding: Encoding

    @staticmethod
    def of_text(data: bytes, name: str) -> Body:
        """Makes a body in UTF-8. Only comments and names go beyond ASCII, so bytes of another encoding lose nothing."""
        is_unchanged = data.isascii() and encoding_of(data) == "utf-8"
        return Body(data if is_unchanged else text_of(data, errors="replace").encode(), name, Encoding.TEXT)

    def tables(self, start: int, elements: Sequence[Element], vertices: int) -> tuple[list[Table], int]:
        """Reads a table for each element. Returns them, and the offset of whatever follows."""
        left = len(self.data) - start
        for element in elements:
            if not 0 <= element.rows <= MOST_ROWS:
                raise self.error(f"its {element.name} count, {element.rows:,}, is not within 0 to {MOST_ROWS:,}.")
            if element.rows * self._least_bytes(element) > left + 1:
                raise self.error(
                    f"its {element.name} count is {element.rows:,}, but only {left:,} bytes follow the header. "
                    "It is cut short or the count is wrong: copy or export it again."
                )
        try:
            return _native.read_tables(self.data, start, self.encoding, [e[1:] for e in elements], vertices)
        except MeshFault as fault:
            raise self.flawed(fault, f"there are {vertices:,} vertices, numbered from 0") from None

    def _least_bytes(self, element: Element) -> int:
        if self.encoding is Encoding.TEXT:
            return sum(2 for role, _, _ in element.properties if role is not Role.COLOR)
        return struct.calcsize("=" + "".join(p[1] if p[0] is Role.SCALAR else p[2] for p in element.properties))

    def check_end(self, offset: int) -> None:
        """Raises if data follow `offset`, as after too low a count. Some writers end binary with a line break."""
        if self.data[offset:].strip(b"\0\x1a \t\r\n"):
            raise self.error("the file goes on after all that its header counts. Correct the counts.", offset)

    def refit_fans(self, mesh: dict[str, Any], triangles_each: Array) -> None:
        """Cuts flat, concave polygons anew, in place, where a fan would reach outside. Corners keep their values."""
        vertices = mesh["vertices"]
        if vertices.shape[1] == 2:
            vertices = np.pad(vertices, ((0, 0), (0, 1)))
        if vertices.shape[1] != 3:
            return
        try:
            moves = _native.refit_fans(vertices, mesh["faces"], triangles_each)
        except _native.MeshFault as fault:
            raise self.error(
                f"face {fault.args[1]:,} is concave, with more corners than the limit of "
                f"{_native.MOST_CONCAVE_CORNERS:,}. Export the mesh as triangles."
            ) from None
        if moves is None:
            return
        targets, sources = np.divmod(moves[:, 0], 3), np.divmod(moves[:, 1], 3)
        for key in mesh.keys() & {"faces", "corner_uv", "corner_normals"}:
            mesh[key][targets] = mesh[key][sources]

    def flawed(self, fault: MeshFault, numbering: str) -> DataError:
        flaw, offset = fault.args
        if flaw is Flaw.BAD_INDEX:
            return self.error(f"a face has an index that names nothing: {numbering}. {_AGAIN}", offset)
        return self.error(_FLAWS[flaw], offset)

    def error(self, what: str, offset: int | None = None) -> DataError:
        if offset is None or self.encoding is not Encoding.TEXT:
            return damaged(self.name, what, offset)
        data = self.data
        number = 1 + data.count(b"\n", 0, offset) + data.count(b"\r", 0, offset) - data.count(b"\r\n", 0, offset)
        start = 1 + max(data.rfind(b"\n", 0, offset), data.rfind(b"\r", 0, offset))
        start = max(start, offset - _SHOWN_BYTES // 2 if offset - start > _SHOWN_BYTES else 0)
        line = re.split(rb"[\r\n]", data[start : start + _SHOWN_BYTES])[0].strip().decode(errors="replace")
        return DataError(f"{self.name}, line {number}{f' ({line!r})' if line else ''}: {what}", self.name, line=number)
