"""Turns what users pass as `paths` into a list of files."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator
from typing import TypeAlias

from stoker.errors import PipelineError, StorageError

Path: TypeAlias = str | os.PathLike[str]
Paths: TypeAlias = Path | Iterable[Path]

_BRACE_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
# What Hadoop, Spark and Beam leave beside their output, and Stoker's own indexes.
# Other names that start with "_" are data.
_MARKER = re.compile(r"_(SUCCESS|temporary|metadata|common_metadata|(committed|started)_\d+)|.*\.[0-9a-f]{16}\.index")


def expand(paths: Paths) -> list[str]:
    """Lists the files, in the order given. Each glob or folder is sorted, and must match something."""
    return [file for pattern in patterns_of(paths) for part in _unbrace(pattern) for file in _match(part)]


def common_folder(patterns: list[str]) -> str:
    """The deepest folder that all these patterns spell out."""
    folders = []
    for pattern in map(os.path.expanduser, patterns):
        fixed = pattern if os.path.exists(pattern) else re.split(r"[*?\[{]", pattern)[0]
        folders.append(os.path.abspath(pattern if os.path.isdir(pattern) else os.path.dirname(fixed)))
    return os.path.commonpath(folders)


def patterns_of(paths: Paths) -> list[str]:
    try:
        entries = [paths] if isinstance(paths, str | bytes | os.PathLike) else list(paths)
        patterns = [os.fsdecode(entry) for entry in entries]
        if isinstance(paths, set | frozenset):  # Its order differs from one process to the next.
            patterns.sort()
    except TypeError:
        raise PipelineError(f"paths must be a path or a list of paths, but is {paths!r}.") from None
    if not patterns:
        raise StorageError("The list of paths is empty. Pass at least one file, folder or glob.")
    return patterns


def _unbrace(pattern: str) -> Iterator[str]:
    found = _BRACE_RANGE.search(pattern)
    if not found or os.path.exists(pattern):
        yield pattern
        return
    first, last = int(found[1]), int(found[2])
    width = max((len(end) for end in found.groups() if end.startswith("0")), default=0)
    step = 1 if first <= last else -1
    for number in range(first, last + step, step):
        yield from _unbrace(f"{pattern[: found.start()]}{number:0{width}}{pattern[found.end() :]}")


def refuse_url(path: str) -> None:
    if url := _URL.match(path):
        raise StorageError(f"Stoker cannot use {url[1]}:// URLs. Mount or copy the data, and pass a local path.")


def _match(pattern: str) -> list[str]:
    refuse_url(pattern)
    path = os.path.expanduser(pattern)
    if os.path.isdir(path):
        files = sorted(_walk(path, frozenset()))
        if not files:
            raise StorageError(f"{pattern}: this folder holds no files. Check the path.")
        return files
    if os.path.exists(path):
        return [path]
    named = set(path.split(os.sep))  # A marker that the pattern spells out is wanted.
    matches = (f for f in glob.glob(path, recursive=True) if not os.path.isdir(f))
    files = sorted(f for f in matches if all(part in named or _is_data(part) for part in f.split(os.sep)))
    if not files:
        raise StorageError(f"{pattern}: no file matches. {_neighbours(path)}")
    return files


def _is_data(name: str) -> bool:
    return not _MARKER.fullmatch(name)


def _walk(folder: str, ancestors: frozenset[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in ancestors:
        return
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not entry.name.startswith(".") and _is_data(entry.name)]
    except OSError as error:
        raise StorageError(f"{folder}: cannot be listed: {error.strerror}. Check its permissions.") from error
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, ancestors | {real})
        else:
            yield entry.path


def _neighbours(path: str) -> str:
    folder = os.path.dirname(os.path.abspath(path))
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    names = sorted(glob.glob("*", root_dir=folder))
    shown = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")
    return f"Check the path: {folder} holds {shown or 'nothing'}."
