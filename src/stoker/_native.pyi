"""The hot loops, in C++. Arrays passed here must be C-contiguous."""

import enum
from collections.abc import Sequence
from typing import Any, TypeAlias, overload

from numpy.typing import NDArray

_Array: TypeAlias = NDArray[Any]
_Readable: TypeAlias = bytes | Buffer | _Array
_File: TypeAlias = tuple[bytes, int, int]

MAX_RECORD_BYTES: int
MAX_NESTING: int
NOWHERE: int
PAGE_RECORDS: int

# It is no bytearray, but NumPy's stubs for Python 3.11 know a writable buffer only by its class.
class Buffer(bytearray): ...

class Pool:
    def __init__(self, idle_limit: int, /) -> None: ...
    def take(self, size: int, /) -> Buffer: ...
    def idle_bytes(self) -> int: ...
    def trim(self) -> None: ...
    def close(self) -> None: ...

def park_instead_of_aborting() -> None: ...
def exit_with_parent(parent: int, link: int, /) -> None: ...
def gil_wait_seconds() -> float: ...
def core_wait_seconds() -> float: ...
def thread_seconds() -> float:
    """This thread's CPU time, to within 0.1 ms."""

class Clocks: ...

def unclaimed() -> Clocks: ...
def claim_wait(seconds: float, /) -> None: ...

class Tally:
    def __init__(self, most_spans: int, /) -> None: ...
    def claim(self, start: Clocks, rows: int, failures: int, /) -> float:
        """Adds the time since `start`, and a chunk unless `rows` is negative. Returns the part of that time for which
        the thread neither ran nor waited for the GIL."""

    def spans(self, now: float, /) -> list[tuple[float, float, int, int]]:
        """The latest, in any order: a start, an end, a thread and a number of rows."""

    def totals(self) -> tuple[int, int, int, float, float, float]:
        """Chunks, rows, failures, seconds, CPU seconds, and seconds of waiting for the GIL."""

def stacks_of(threads: list[int], base: object) -> list[list[tuple[str, int, str]] | None]: ...
def trim_heap() -> None: ...
def weigh(value: object, /) -> int: ...
def pack_numbers(rows: list[Any], out: _Array, /) -> bool: ...
def split_bytes(data: _Readable, offsets: _Readable, /) -> list[bytes]: ...
def join_into(parts: list[_Array], out: _Array, /) -> None: ...
def label_segments(ends: _Array, cuts: _Array, segment_ids: _Array, positions: _Array, /) -> None: ...
def mix(key: int, value: int, /) -> int: ...
def fill_tags(out: _Array, split: int, first: int, lap: int, /) -> None: ...
def set_marks(tags: _Array, scale: int, first: int, step: int, /) -> None: ...
def permute(tags: _Array, length: int, key: int, by_lap: bool, /) -> None: ...
def mix_laps(tags: _Array, salt: int, values: _Array, /) -> None: ...
def row_seeds(tags: _Array, key: int, out: _Array, /) -> None: ...
def exchange(
    shelves: list[_Array], incoming: list[_Array], slots: int, count: int, key: int, first: int, /
) -> None: ...
def occupants(out: _Array, key: int, draws: int, /) -> None: ...

class Kind(enum.Enum):
    NONE = 0
    BYTES = 1
    FLOATS = 2
    INTS = 3

class Layout(enum.Enum):
    FIXED = 0
    RAGGED = 1
    RAW = 2

class Place(enum.Enum):
    FEATURES = 0
    FEATURE_LISTS = 1
    EITHER = 2

class Problem(enum.Enum):
    NONE = 0
    UNREADABLE = 1
    CHANGED = 2
    BAD_HEADER = 3
    TOO_LONG = 4
    CUT = 5
    MISPLACED = 6
    BAD_PAYLOAD = 7
    MALFORMED = 8
    TOO_DEEP = 9
    MISSING = 10
    WRONG_KIND = 11
    WRONG_COUNT = 12
    WRONG_SIZE = 13

class Fault:
    problem: Problem
    found: int
    column: int
    step: int
    row: int

class Files:
    def __init__(self, files: Sequence[_File], /) -> None: ...
    def read(self, number: int, offset: int, size: int, /) -> tuple[bytes, Fault]: ...
    def scan(self, number: int, offset: int, most: int, /) -> tuple[bytes, Fault]: ...

class Schema:
    def __init__(self, columns: Sequence[tuple[bytes, Kind, Layout, Place, int, bool, bytes | None]], /) -> None: ...

class Index:
    def __init__(self, files: Sequence[tuple[int, int, int, bytes | None, _File | None, int]], /) -> None: ...
    def locate(self, tags: _Array, spans: _Array, /) -> int: ...

def decode(
    files: Files, tags: _Array, spans: _Array, blocks: list[bytes], schema: Schema | None, parse: bool, pool: Pool, /
) -> tuple[list[Buffer], list[Fault]]: ...
def walk(block: _Readable, start: int, most: int, base: int, /) -> bytes: ...
def fill_spans(out: _Array, offset: int, size: int, /) -> None: ...
def frame(payload: bytes, /) -> bytes: ...
def encode_varints(numbers: _Array, /) -> bytes: ...
def header_is_intact(header: bytes, /) -> bool: ...
def mend_header(header: bytes, /) -> int: ...
def find_header(block: bytes, start: int, /) -> int: ...
def crc32c(data: _Readable | memoryview, kernel: str | None = None) -> int: ...
def crc_kernels() -> list[str]: ...

VARIES: int
ABSENT: int
DAMAGED: int
TOO_LARGE: int

class Segment:
    @overload
    def __init__(self, records: bytes, records_mapped: int, ends: bytes, ends_mapped: int, salt: int, /) -> None: ...
    @overload
    def __init__(self, records: _Array, ends: _Array, salt: int, /) -> None: ...
    def end_of(self, count: int, /) -> int: ...

def pack_records(
    fields: Sequence[tuple[_Readable, _Array | None]], count: int, salt: int, first: int, out: _Array, /
) -> None: ...
def unpack_records(
    segments: tuple[Segment | None, ...],
    runs: _Array,
    tags: _Array,
    widths: Sequence[int],
    pool: Pool,
    /,
    room: int = 0,
) -> tuple[list[Buffer], int, int]: ...
def write_parts(parts: Sequence[tuple[bytes, int, _Readable]], /) -> int: ...

class Flaw(enum.Enum):
    CUT = 0
    TOO_FEW = 1
    TOO_MANY = 2
    NOT_A_NUMBER = 3
    NOT_WHOLE = 4
    OUT_OF_RANGE = 5
    BAD_INDEX = 6
    BAD_COLOR = 7
    BAD_STATEMENT = 8

class MeshFault(Exception):
    args: tuple[Flaw, int]

class Encoding(enum.Enum):
    TEXT = 0
    LITTLE_ENDIAN = 1
    BIG_ENDIAN = 2

class Role(enum.Enum):
    SCALAR = 0
    LIST = 1
    POLYGON = 2
    STRIPS = 3
    COLOR = 4

def read_tables(
    data: bytes,
    offset: int,
    encoding: Encoding,
    elements: Sequence[tuple[int, Sequence[tuple[Role, str, str]]]],
    vertex_count: int,
    /,
) -> tuple[list[tuple[_Array, list[tuple[_Array, _Array]]]], int]: ...
def read_obj(data: bytes, /) -> tuple[list[tuple[_Array, _Array]], _Array]: ...
def resize_images(
    images: list[_Array],
    geometries: _Array,
    channels: int,
    antialias: bool,
    results: list[_Array],
    /,
    kernel: str | None = None,
) -> None: ...
def resize_kernels() -> list[str]: ...
def read_whole_files(files: Sequence[_File], /) -> list[bytes | None]: ...
def jpeg_size(file: _Readable | memoryview, /) -> tuple[int, int] | None: ...

class JpegLibrary:
    def __init__(self, module: bytes, takes_scans: bool, /) -> None: ...
    def decode(
        self, files: list[Any], geometries: _Array, antialias: bool, results: list[_Array], /
    ) -> list[tuple[int, bool, str]]: ...

WIDEST_ROW: int

def screens() -> list[str]: ...

class Searcher:
    def __init__(self, screen: str, threads: int, /) -> None: ...
    def aim(self, centres: _Array, /) -> None: ...
    def search(self, rows: _Array, labels: _Array, distances: _Array, /) -> None: ...
    def within(self, rows: _Array, limits: _Array, /) -> bytes: ...
    def distances(self, rows: _Array, out: _Array, /) -> None: ...
    def add(self, rows: _Array, labels: _Array, offsets: _Array, /) -> None: ...
    def move(self, centres: _Array, offsets: _Array, divisors: _Array, /) -> bool: ...
