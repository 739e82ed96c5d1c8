"""JSON Lines. No row may depend on its chunk, which decides whether Arrow or Python parses it."""

import stoker
from checks.fuzz.kit import by_kind, kind_of, same_however_chunked, saved

WORDS = [b"null", b"true", b"NaN", b"-0", b"1e400", b"\\ud800", b"\\u0000", b"[]", b"{}", b'"a":', b"[" * 50, b"]" * 50]
WORDS += [b"9223372036854775808", b"}\n{", b"\xef\xbb\xbf"]
OPTIONS = [{}, {"fill_nulls": 0}, {"columns": ["a"]}, {"types": {"a": "float32", "b": ["int8"]}, "columns": ["a", "b"]}]


def seeds():
    rows = [b'{"a": 1, "b": [1, 2]}\n', b'{"a": 1.5, "b": {"c": "x", "d": [[true]]}}\n', b'{"a": "x", "b": [{}]}\r\n']
    return by_kind(*[[row * 2 + last for row in rows for last in (b"", b"{\n", rows[0])]] * len(OPTIONS))


def run(data):
    kind, data = kind_of(data, len(OPTIONS))
    same_however_chunked(stoker.read_jsonl(saved("x.jsonl", data), encoding="utf-8", **OPTIONS[kind]))
