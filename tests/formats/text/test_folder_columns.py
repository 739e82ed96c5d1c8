"""Folders named key=value beside the columns of CSV and JSON Lines files, and under `types`."""

import math

import pytest

import stoker


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("kind", "storing", "lacking"),
    [("csv", "a,y\n7,{}\n", "a\n8\n"), ("jsonl", '{{"a": 7, "y": {}}}\n', '{"a": 8}\n')],
)
@pytest.mark.parametrize(("first", "fill"), [(1, 0), (0, {"y": 0}), (1.5, math.nan)])
def test_a_fill_never_stands_for_the_value_of_a_folder(tmp_path, kind, storing, lacking, first, fill):
    lay_out(tmp_path, {f"y={first}/a.{kind}": storing.format(first), f"y=2/a.{kind}": lacking})
    read = getattr(stoker, f"read_{kind}")
    assert list(read(tmp_path, fill_nulls=fill)) == list(read(tmp_path)) == [{"a": 7, "y": first}, {"a": 8, "y": 2}]
    assert list(read(tmp_path / "y=2", ["a", "y"])) == [{"a": 8, "y": 2}]


def test_a_null_that_both_a_file_and_its_folder_have_is_filled(tmp_path):
    lay_out(tmp_path, {"y=1/a.csv": "a,y\n7,1\n", "y=__HIVE_DEFAULT_PARTITION__/a.csv": "a,y\n8,\n"})
    assert list(stoker.read_csv(tmp_path, fill_nulls=-1)) == [{"a": 7, "y": 1}, {"a": 8, "y": -1}]


@pytest.mark.parametrize(("value", "kind"), [("1e40", "float32"), ("0x10", "int64"), ("300", "uint8"), ("1.5", "int8")])
def test_a_folder_is_not_changed_to_fit_its_type(tmp_path, value, kind):
    lay_out(tmp_path, {f"y={value}/a.csv": "a\n7\n"})
    with pytest.raises(stoker.PipelineError, match=r'"y=\.\.\." do not fit.*"str"'):
        stoker.read_csv(tmp_path, types={"y": kind})
    assert list(stoker.read_csv(tmp_path, types={"y": "str"})) == [{"a": 7, "y": value}]


@pytest.mark.parametrize("spellings", [["false", "true"], ["False", "True"]])
def test_folders_of_true_and_false_are_booleans_unless_types_says_otherwise(tmp_path, spellings):
    lay_out(tmp_path, {f"y={value}/a.csv": "a\n7\n" for value in spellings})
    assert [row["y"] for row in stoker.read_csv(tmp_path)] == [False, True]
    assert [row["y"] for row in stoker.read_csv(tmp_path, types={"y": "str"})] == spellings


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_a_folder_that_does_not_spell_the_stored_type_fails_only_the_rows_that_need_it(tmp_path, kind):
    own, lacking = ("a,y\n{},1\n", "a\n{}\n") if kind == "csv" else ('{{"a": {}, "y": 1}}\n', '{{"a": {}}}\n')
    for name, a in {"y=007": 0, "y=3": 2, "y=later": 4}.items():
        lay_out(tmp_path, {f"{name}/a.{kind}": own.format(a), f"{name}/b.{kind}": lacking.format(a + 1)})
    read = getattr(stoker, f"read_{kind}")
    with pytest.raises(stoker.DataError, match=r"y=007/b.*its folder gives '007' for column \"y\".*types="):
        list(read(tmp_path, fill_nulls=0))
    for rows in (read(tmp_path), read(tmp_path).shuffle(6)):
        assert {row["a"]: row["y"] for row in rows.ignore_errors()} == {0: 1, 2: 1, 3: 3, 4: 1}
    assert {row["a"]: row["y"] for row in read(tmp_path, types={"y": "int8"}).ignore_errors()}[1] == 7


@pytest.mark.parametrize(
    ("name", "text", "options"),
    [
        ("a.csv", "é,a\n1,7\n,8\n", {}),
        ("a.jsonl", '{"a": 7, "é": 1}\n{"a": 8, "é": null}\n', {}),
        ("a.jsonl", '{"a": 7, "é": 1}\n{"a": 8, "\\u00E9" :null}\n', {}),
        ("a.jsonl", '{"a": 7, "é": 1}\n{"a": 8, "é": null}\n', {"types": {"é": "object"}}),
    ],
)
def test_a_null_that_a_file_stores_does_not_become_the_value_of_its_folder(tmp_path, name, text, options):
    lay_out(tmp_path, {f"é=3/{name}": text})
    read = getattr(stoker, f"read_{name[2:]}")
    assert [row["é"] for row in read(tmp_path, fill_nulls=-1, **options)] == [1, -1]
    with pytest.raises(stoker.DataError, match="is null"):
        list(read(tmp_path, **options))


def test_a_missing_key_and_a_null_stay_apart_in_one_file(tmp_path):
    lay_out(tmp_path, {"y=3/a.jsonl": '{"a": 7, "y": 1}\n{"a": 8, "y": null}\n{"a": 9}\n{"a": \n'})
    assert [row["y"] for row in stoker.read_jsonl(tmp_path, fill_nulls=-1).ignore_errors()] == [1, -1, 3]


def test_null_values_holds_for_folders_too(tmp_path):
    lay_out(tmp_path, {"y=1/a.csv": "a\n7\n", "y=NULL/a.csv": "a\n8\n"})
    assert [row["y"] for row in stoker.read_csv(tmp_path, null_values=["NULL"], fill_nulls=-1)] == [1, -1]
    assert [row["y"] for row in stoker.read_csv(tmp_path)] == ["1", "NULL"]


@pytest.mark.parametrize(("kind", "text"), [("csv", "a\n7\n"), ("jsonl", '{"a": 7}\n')])
def test_a_key_that_types_names_counts_wherever_its_folder_lies(tmp_path, kind, text):
    lay_out(tmp_path, {f"y=1/a.{kind}": text})
    read = getattr(stoker, f"read_{kind}")
    assert list(read(tmp_path / "y=1", types={"y": "int8"}, fill_nulls=0)) == [{"a": 7, "y": 1}]
    with pytest.raises(stoker.PipelineError, match=r"\['a', 'y'\]"):
        read(tmp_path, ["y", "b"])


def test_a_column_of_objects_gets_the_text_of_its_folder(tmp_path):
    lay_out(tmp_path, {"y=01/a.jsonl": '{"a": 1, "y": [2]}\n{"a": 2}\n'})
    assert list(stoker.read_jsonl(tmp_path, types={"y": "object"})) == [{"a": 1, "y": [2]}, {"a": 2, "y": "01"}]


def test_caches_of_the_same_files_with_and_without_their_folders_stay_apart(tmp_path):
    (data := tmp_path / "data").mkdir()
    lay_out(data, {"y=1/a.csv": "a\n7\n"})
    assert list(stoker.read_csv(data).cache(tmp_path / "cache")) == [{"a": 7, "y": 1}]
    assert list(stoker.read_csv(data / "y=1").cache(tmp_path / "cache")) == [{"a": 7}]


@pytest.mark.parametrize(("read", "text"), [(stoker.read_csv, "x\n1\n"), (stoker.read_jsonl, '{"x": 1}\n')])
def test_a_null_that_comes_from_the_path_is_said_to(tmp_path, read, text):
    lay_out(tmp_path, {"k=3/part": text, "k=__HIVE_DEFAULT_PARTITION__/part": text})
    with pytest.raises(stoker.DataError, match=r'"k" is null.*no folder "k=\.\.\." with a value\.$'):
        list(read(tmp_path))


@pytest.mark.parametrize(("key", "spelt"), [("y", r"\u0079"), ("a&b", r"a\u0026b"), ('é"b', r"\u00e9\"b")])
def test_a_stored_null_stays_one_however_its_key_is_escaped(tmp_path, key, spelt):
    lay_out(tmp_path, {f"{key}=3/a.jsonl": f'{{"{spelt}": 1}}\n{{"{spelt}": null}}\n'})
    assert [row[key] for row in stoker.read_jsonl(tmp_path, fill_nulls=-1)] == [1, -1]
