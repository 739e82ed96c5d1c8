"""Reading CSV, JSON Lines and plain text."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from stoker.dataset import Dataset
from stoker.errors import PipelineError, whole_number
from stoker.formats.encoding import codec_name
from stoker.readers.arguments import names_or_none
from stoker.storage.paths import Paths, expand
from stoker.storage.urls import CacheFolder, StorageOptions


def read_csv(
    paths: Paths,
    columns: Iterable[str] | None = None,
    *,
    fill_nulls: Any = None,
    types: Mapping[str, Any] | None = None,
    null_values: Iterable[str] | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    quoted: bool | None = None,
    header: int | None = None,
    names: Iterable[str] | None = None,
    keep_empty_rows: bool | None = None,
    encoding: str | None = None,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
) -> Dataset:
    """A dict for each row of plain or compressed CSV or TSV files.

    Each column is bool, int64, float64 or str, as a sample of the files shows, unless `types` names another.
    A null is an error, unless `fill_nulls` gives one value for all columns, or a dict of them by column.
    `null_values` lists further cells that mean no value.

    Each file's `delimiter` and `header` (the number of its line, from 1), and each column's `decimal` mark, are found
    from the content. Where that is in doubt, the error names the option to pass. `names` is for files with no
    header, or with `header`, replaces its names. `quoted` says whether quotes enclose cells or are plain text, and
    `keep_empty_rows` whether a row of empty cells is a row. A file that is not Unicode needs `encoding`.
    Folders named `key=value` are columns too.
    """
    from stoker.formats.text.delimited import Delimited
    from stoker.formats.text.dialect import Options
    from stoker.formats.text.kinds import kinds_of
    from stoker.formats.text.source import TextFiles, table_files

    if delimiter is not None and not (
        isinstance(delimiter, str) and len(delimiter) == 1 and delimiter.isascii() and delimiter not in '"\r\n\0'
    ):
        raise PipelineError(f'delimiter must be one ASCII character, such as ";" or "\\t", but is {delimiter!r}.')
    if decimal not in (None, ".", ","):
        raise PipelineError(f'decimal must be "." or ",", but is {decimal!r}.')
    if isinstance(header, bool) or header == 0:
        raise PipelineError(
            f"header is the number of the header's line, from 1, but is {header}. If there is none, pass names=[...]."
        )
    kinds = kinds_of(types, json=False)
    options = Options(
        codec_name(encoding),
        delimiter,
        decimal,
        quoted is None or bool(quoted),
        None if header is None else whole_number("header", header, 1),
        names_or_none("names", names),
        frozenset(names_or_none("null_values", null_values or None) or ()),
        names_or_none("columns", columns),
        frozenset(name for name, kind in kinds.items() if kind.kind not in "iuf"),
        bool(quoted),
        _flag("keep_empty_rows", keep_empty_rows),
    )
    files, folders = table_files(
        paths, options.columns, kinds, storage_options, local_cache, "read_csv", options.null_values
    )
    parser = Delimited.of(files, options, kinds, fill_nulls, folders)
    settings = ("unquoted",) * (not options.quoted) + ("with empty rows",) * bool(keep_empty_rows)
    return Dataset(TextFiles((), files, parser=parser, settings=settings))


def read_jsonl(
    paths: Paths,
    columns: Iterable[str] | None = None,
    *,
    fill_nulls: Any = None,
    types: Mapping[str, Any] | None = None,
    encoding: str | None = None,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
) -> Dataset:
    """A dict for each object in plain or compressed JSON Lines files.

    Types come from a sample of the files, unless `types` names them. In a batch, a list is a `RaggedArray` and an
    object is a dict. A list of objects, or a column of mixed types, stays as Python values.
    A null or a missing key is an error, unless `fill_nulls` gives one value for all columns, or a dict of them.
    A file that is not Unicode needs `encoding`. Folders named `key=value` are columns too.
    """
    from stoker.formats.text.jsonl import JsonLines
    from stoker.formats.text.kinds import kinds_of
    from stoker.formats.text.source import TextFiles, table_files

    codec, chosen, kinds = codec_name(encoding), names_or_none("columns", columns), kinds_of(types, json=True)
    files, folders = table_files(paths, chosen, kinds, storage_options, local_cache, "read_jsonl")
    parser = JsonLines.of(files, codec, chosen, kinds, fill_nulls, folders)
    return Dataset(TextFiles((), files, parser=parser))


def read_text(
    paths: Paths,
    *,
    encoding: str | None = None,
    cr_ends_lines: bool | None = None,
    storage_options: StorageOptions = None,
    local_cache: CacheFolder = None,
) -> Dataset:
    """A string for each line of plain or compressed files, without its line end. Empty lines are kept.

    A file that is not Unicode needs `encoding`. Lines end with LF or CRLF. A lone CR ends one only in a file that has
    no LF, unless `cr_ends_lines` says otherwise.
    """
    from stoker.formats.text.plain import PlainText
    from stoker.formats.text.source import KnownFiles, PlainFiles

    parser = PlainText(codec_name(encoding), _flag("cr_ends_lines", cr_ends_lines))
    files = KnownFiles.of(expand(paths, storage_options, local_cache, "read_text"))
    return Dataset(PlainFiles((), files, parser=parser))


def _flag(option: str, given: Any) -> bool | None:
    if given not in (None, True, False):
        raise PipelineError(f"{option} must be True, False or None, but is {given!r}.")
    return None if given is None else bool(given)
