"""Quantising and pruning, and the honesty of the report."""

import itertools
import os
import runpy
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
from models_kit import layers, lite_doubler, rows, sum_and_difference, tensor, through, write
from processes import run_script

import stoker
from stoker.models import Predict, ShrinkReport, shrink, shrinking
from stoker.models.comparison import Figures

WIDTHS, X = (128, 256, 128), rows(64, 128)


@pytest.fixture
def path(tmp_path, monkeypatch):
    (tmp_path / "source").mkdir()
    monkeypatch.chdir(tmp_path)
    return tmp_path / "source" / "model.onnx"


def relative(new, old):
    return np.linalg.norm(new - old) / np.linalg.norm(old)


@pytest.mark.parametrize(("quantize", "measured"), [("static", [3, 7]), ("dynamic", range(8))])
def test_int8_is_smaller_and_its_reported_error_is_true(path, quantize, measured):
    weights = layers(path, WIDTHS)
    original = path.read_bytes()
    report = shrink(path, stoker.from_arrays({"feats": X, "id": X[:, 0]}).batch(8), inputs="feats", quantize=quantize)
    assert (report.before.size, report.after.size) == (len(original), os.path.getsize("model.int8.onnx"))
    assert report.smaller
    assert report.after.size < 0.3 * report.before.size
    batches = X.reshape(8, 8, -1)[list(measured)]
    new, old = np.stack([Predict(report)(batch) for batch in batches]), through(weights, batches)
    assert 0 < relative(new, old) < 0.05
    assert report.errors["y"].relative == pytest.approx(relative(new, old), rel=0.01)
    assert report.errors["y"].largest == pytest.approx(np.abs(new - old).max(), rel=0.01)
    assert (path.read_bytes(), os.listdir(path.parent)) == (original, ["model.onnx"])


def test_the_error_comes_from_data_that_did_not_calibrate(path):
    layers(path, WIDTHS)
    report = shrink(path, iter([X, X, X, 10 * X]))
    assert (report.held_out, report.calibration_batches, report.measured_batches) == (True, 3, 1)
    assert report.errors["y"].relative > 0.5
    assert "'y' has changed much" in str(report)
    assert shrink(path, [X, 10 * X, X, 10 * X]).errors["y"].relative < 0.05


@pytest.mark.parametrize(("batch", "count", "held_out"), [("n", 64, True), (6, 64, True), ("n", 1, False)])
def test_one_batch_is_parted_if_it_can_be(path, batch, count, held_out):
    layers(path, WIDTHS, batch=batch)
    report = shrink(path, X[:count])
    assert report.held_out == held_out == ("may be too low" not in str(report))
    assert report.errors["y"].relative < 0.05


def test_an_endless_dataset_calibrates_in_bounded_memory(path):
    layers(path, WIDTHS)
    shrink(path, [X], "warm.onnx")
    batch = rows(1024, 128)
    tracemalloc.start()
    try:
        report = shrink(path, (batch.copy() for _ in itertools.count()), batches=64)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.calibration_batches == 48
    assert peak < 20 * batch.nbytes


def test_pruning_zeroes_the_smallest_and_admits_that_the_file_is_no_smaller(path):
    weights = layers(path, WIDTHS)
    report = shrink(path, [X], quantize=None, sparsity=0.75)
    for old, stored in zip(weights, onnx.load(report.path).graph.initializer, strict=True):
        expected = np.where(np.abs(old) > np.quantile(np.abs(old), 0.75), old, 0)
        assert np.array_equal(onnx.numpy_helper.to_array(stored), expected)
    assert (report.sparsity, report.smaller) == (0.75, False)
    assert report.after.compressed_size < 0.5 * report.before.compressed_size
    assert "no gain" in str(report)
    assert "only once the file is compressed" in str(report)


def test_a_convolution_is_pruned_and_quantised(path):
    nodes = [onnx.helper.make_node("Conv", ["x", "w", "b"], ["y"])]
    weights = {"w": rows(64, 288).reshape(64, 32, 3, 3), "b": rows(1, 64)[0]}
    write(path, nodes, [tensor("x", "f4", ["n", 32, 4, 4])], [tensor("y", "f4", ["n", 64, 2, 2])], weights)
    for quantize in ("static", "dynamic"):
        report = shrink(path, X.reshape(-1, 32, 4, 4), sparsity=0.2, quantize=quantize)
        assert report.after.size < 0.3 * report.before.size
        assert 0.04 < report.errors["y"].relative < 0.15


@pytest.mark.parametrize("quantize", [True, False])
def test_a_transposed_weight_is_pruned_in_a_model_of_two_inputs(path, quantize):
    node = onnx.helper.make_node
    nodes = [
        node("Transpose", ["w"], ["t"]),
        node("MatMul", ["x", "t"], ["h"]),
        node("Gather", ["table", "ids"], ["g"]),
        node("Add", ["g", "h"], ["y"]),
    ]
    weight, table, ids = rows(96, 128), rows(64, 96), np.arange(64)
    inputs = [tensor("x", "f4", ["n", 128]), tensor("ids", "i8", ["n"])]
    write(path, nodes, inputs, [tensor("y", "f4", ["n", 96])], {"w": weight, "table": table})
    report = shrink(path, {"x": X, "ids": ids}, quantize=quantize, sparsity=0.5)
    assert (report.sparsity, report.smaller, report.held_out) == (0.5, quantize, True)
    pruned = np.where(np.abs(weight) > np.median(np.abs(weight)), weight, 0)
    assert relative(Predict(report)((X, ids)), X @ pruned.T + table) < 0.03


def test_a_model_without_weights_gains_nothing(path):
    report = shrink(sum_and_difference(path), [(X[:, :2], X[:, 2:4])], sparsity=0.5)
    assert "Nothing was pruned" in str(report)
    assert not report.smaller
    assert "no gain" in str(report)
    assert report.errors["sum"] == (0, 0, 0)


@pytest.mark.parametrize(
    ("size", "seconds", "words"),
    [(100, 1, "neither smaller nor faster"), (25, 2, "no gain in speed"), (100, 0.5, "no gain in size"), (25, 0.5, "")],
)
def test_the_report_says_which_gain_is_missing(size, seconds, words):
    report = ShrinkReport("m.onnx", Figures(100, 90, 1), Figures(size, 20, seconds), {}, True, 3, 1, 0, "CPU")
    assert words in str(report)
    assert ("no gain" in str(report)) == bool(words)


@pytest.mark.parametrize("quantize", ["static", None])
@pytest.mark.parametrize("huge", [False, True])
def test_external_weights_are_shrunk_and_left_alone(path, monkeypatch, huge, quantize):
    if huge:
        monkeypatch.setattr(shrinking, "_LARGEST_SINGLE_FILE", 0)
    weights = layers(path, WIDTHS, save_as_external_data=True, location="model.data")
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    report = shrink(path, [X, X], "out/small.onnx", quantize=quantize, sparsity=0.01)
    assert report.before.size == sum(map(len, before.values()))
    assert report.after.size == sum(file.stat().st_size for file in Path("out").iterdir())
    assert len(os.listdir("out")) == 1 + huge
    assert relative(Predict(report)(X), through(weights, X)) < 0.05
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


def test_it_overwrites_neither_its_input_nor_an_earlier_result(path):
    layers(path, WIDTHS)
    Path("link.onnx").symlink_to(path)
    for output in (path, "link.onnx", "source/../source/model.onnx"):
        with pytest.raises(stoker.PipelineError, match="would overwrite"):
            shrink(path, [X], output)
    assert [Path(shrink(path, [X])).name for _ in "ab"] == ["model.int8.onnx", "model.int8-2.onnx"]


@pytest.mark.parametrize(
    ("dataset", "options", "message"),
    [
        ([], {}, "no batches"),
        (7, {}, "iterable of batches"),
        ([X, X[:, :5]], {}, r"(?s)'x': float32 \(n, 128\).*float32 \(64, 5\)"),
        ([X, X * np.nan], {}, "Batch 1 holds NaN"),
        ([X], {"sparsity": 50}, "less than 1"),
        ([X], {"quantize": "int4"}, "static"),
        ([X], {"quantize": None}, "nothing to do"),
        ([X], {"output": "small.pt"}, r"ends in \.onnx"),
        ([X], {"output": "source/model.onnx/small.onnx"}, "Cannot write"),
    ],
)
def test_bad_input_writes_nothing(path, dataset, options, message):
    layers(path, WIDTHS)
    with pytest.raises(stoker.StokerError, match=message):
        shrink(path, dataset, **options)
    assert os.listdir() == ["source"]


def test_litert_models_are_sent_to_their_own_converter(path):
    with pytest.raises(stoker.PipelineError, match="LiteRT's converter"):
        shrink(lite_doubler(path.with_suffix(".tflite")), [X])


def test_it_prints_nothing_and_leaves_logging_alone(path):
    layers(path, WIDTHS)
    script = """
        import logging, sys, numpy
        from stoker.models import shrink
        shrink(sys.argv[1], numpy.ones((4, 128)))
        print(logging.root.handlers)
    """
    done = run_script(script, path)
    assert (done.stdout, done.stderr) == ("[]\n", "")


def test_the_example_finds_its_four_topics_with_the_shrunk_model(lacking):
    from huggingface_hub import try_to_load_from_cache

    name, files = "Xenova/all-MiniLM-L6-v2", ["onnx/model.onnx", "tokenizer.json"]
    found = [try_to_load_from_cache(name, file) for file in files]
    if not all(isinstance(file, str) for file in found):
        lacking(f"needs a model: hf download {name} {' '.join(files)}")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "sentence_clusters.py"))
    report, likeness, labels = example["main"](["--model", str(Path(found[1]).parent)])
    assert report.after.size < 0.3 * report.before.size
    assert likeness > 0.9
    assert sorted(map(set, labels.reshape(4, 16).tolist()), key=min) == [{0}, {1}, {2}, {3}]
