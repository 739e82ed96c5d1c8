"""`stoker cache` lists caches and indexes, and removes nothing that Stoker did not write."""

import itertools
import os
import re
import sys
import tarfile

import pytest

import stoker
from stoker import cli


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["stoker", "cache", *map(str, arguments)])
        monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # typer replaces it
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, "".join(capsys.readouterr())

    return run


def everything_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_it_lists_whole_and_partial_caches_and_changes_nothing(run, tmp_path):
    list(stoker.range(2000).map(abs).cache(tmp_path / "whole"))
    with stoker.range(50).cache(tmp_path / "partial").loader(executor="inline") as loader:
        list(itertools.islice(loader, 20))
    before = everything_in(tmp_path)
    code, text = run(tmp_path)
    assert code == 0
    assert re.search(r"partial/stoker-\w+\n  cache of 20 elements, partly filled, .*\n  range\(50\)\n", text)
    assert re.search(r"cache of 2,000 elements, complete, 24\.\d kB, written .*\n  range\(2000\)\.map\(abs\)\n", text)
    assert everything_in(tmp_path) == before


def test_with_no_folder_it_lists_and_clears_the_indexes(run, tmp_path, cache_folder):
    paths = stoker.write_tfrecord(({"x": n} for n in range(9)), tmp_path / "train", num_shards=2)
    assert len(stoker.read_tfrecord(paths).shuffle()) == 9
    with tarfile.open(tmp_path / "web.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("0.txt"))
    assert len(stoker.read_webdataset(tmp_path / "web.tar").shuffle()) == 1
    assert re.search(r"3 indexes, .*\n  train.*, train.*, web.tar", run()[1])
    assert "Removed" in run("--clear")[1]
    assert everything_in(cache_folder) == ["indexes"]
    assert "There are no caches or indexes" in run()[1]


def test_clearing_leaves_what_is_the_users(run, tmp_path):
    root = tmp_path / "root"
    paths = stoker.write_tfrecord([{"x": 1}], root / "data")
    len(stoker.read_tfrecord(paths, index=root))
    for count, folder in [(3, root), (4, root), (5, tmp_path / "elsewhere")]:
        list(stoker.range(count).map(str).cache(folder))
    kept = min(root.glob("stoker-*"))
    own = ["about.meta", "0123456789abcdef.rows", "mine.0123456789abcdef.index", f"{kept.name}/notes.txt"]
    for name in own:
        (root / name).write_text("mine")
    (root / "link").symlink_to(tmp_path / "elsewhere")
    elsewhere = everything_in(tmp_path / "elsewhere")
    assert run(root, "--clear")[0] == 0
    assert everything_in(root) == sorted([*own, "link", kept.name, os.path.basename(paths[0])])
    assert everything_in(tmp_path / "elsewhere") == elsewhere


def test_one_cache_or_only_old_ones_can_be_cleared(run, tmp_path):
    for count in range(1, 4):
        list(stoker.range(count).cache(tmp_path))
    named, old, recent = sorted(tmp_path.iterdir())
    for file in old.iterdir():
        os.utime(file, (1, 1))
    run(named, "--clear")
    assert sorted(tmp_path.iterdir()) == [old, recent]
    run(tmp_path, "--clear", "--older-than", 30)
    assert list(tmp_path.iterdir()) == [recent]


def test_a_damaged_cache_is_listed_and_cleared(run, tmp_path):
    list(stoker.range(5).cache(tmp_path))
    for file in tmp_path.glob("*/*.meta"):
        file.write_text("torn")
    assert "an unknown pipeline" in run(tmp_path, "--clear")[1]
    assert everything_in(tmp_path) == []


def test_a_cache_that_is_cleared_while_it_fills_says_so_and_fills_again(run, tmp_path):
    cached = stoker.range(9).map(abs, executor="inline").cache(tmp_path)
    rows = iter(cached)
    assert list(itertools.islice(rows, 5)) == [0, 1, 2, 3, 4]
    assert "Removed" in run(tmp_path, "--clear")[1]
    with pytest.warns(UserWarning, match="was removed while it was being filled"):
        assert list(rows) == [5, 6, 7, 8]
    assert list(cached) == list(range(9))
    assert "9 elements, complete" in run(tmp_path)[1]


def test_a_missing_folder_is_an_error(run, tmp_path):
    code, text = run(tmp_path / "missing")
    assert code == 1
    assert "missing: is not a folder" in text
