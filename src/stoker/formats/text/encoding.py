"""The one place where the encoding of a streamed file is detected. chardet does it."""

from __future__ import annotations

import codecs

from stoker.errors import DataError

# Among all that chardet knows, a few Western words are too little to choose from.
_CANDIDATES = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "ascii")


def detect_encoding(data: bytes, name: str) -> str:
    """Python's name for the encoding of `data`, which come from the file `name`."""
    import chardet

    found = chardet.detect(data, max_bytes=len(data) or 1, include_encodings=_CANDIDATES)["encoding"]
    if found is None:
        archive = " If it is a zip archive or a workbook, unpack it or save it as CSV." * data.startswith(b"PK\3\4")
        raise DataError(
            f"{name}: does not look like text, since it starts with {data[:16]!r} and holds control characters. "
            f'If it is text, name its encoding, as in encoding="utf-8".{archive}',
            name,
        )
    return codecs.lookup(found).name
