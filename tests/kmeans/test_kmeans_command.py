"""`stoker kmeans`, on files of each format."""

import numpy as np
import pytest
from kmeans_kit import blobs, squares

import stoker
from stoker.cluster import KMeans

ROWS = blobs(500).astype(np.float32).astype(np.float64)


@pytest.fixture(autouse=True)
def in_an_empty_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def raw(name, rows, **options):
    features = {"feats": stoker.Raw("float64", (rows.shape[1],))}
    return stoker.write_tfrecord(({"feats": row} for row in rows), name, features=features, **options)[0]


def floats(name, rows):
    return stoker.write_tfrecord(({"x": row.astype(np.float32), "id": 7} for row in rows), name)[0]


def npy(name, rows):
    np.save(f"{name}.npy", rows)
    return f"{name}.npy"


def csv(name, rows):
    pytest.importorskip("pyarrow")
    np.savetxt(f"{name}.csv", rows, delimiter=",", header="a,b,c,d,e", comments="")
    return f"{name}.csv"


def parquet(name, rows):
    table = pytest.importorskip("pyarrow").table({"x": rows.tolist(), "name": ["n"] * len(rows)})
    pytest.importorskip("pyarrow.parquet").write_table(table, f"{name}.parquet")
    return f"{name}.parquet"


def hdf5(name, rows):
    with pytest.importorskip("h5py").File(f"{name}.h5", "w") as file:
        file["x"] = rows
    return f"{name}.h5"


@pytest.mark.parametrize(
    ("write", "options"),
    [
        (raw, []),
        (lambda name, rows: raw(name, rows, compression="gzip"), ["--full-batch", "--epochs", 3]),
        (floats, ["--key", "x"]),
        (npy, []),
        (csv, []),
        (parquet, ["--key", "x"]),
        (hdf5, ["--key", "x"]),
    ],
)
def test_it_writes_centres_and_labels_in_the_order_of_the_files(run, write, options):
    files = write("a", ROWS[:250]), write("b", ROWS[250:400])
    code, out, err = run("kmeans", *files, "-k", 6, "--eval", write("c", ROWS[400:]), *options)
    assert (code, err) == (0, "")
    centres = np.load("kmeans/centers.npy")
    expected = squares(ROWS, centres)
    assert expected.min(axis=1).mean() < 6  # The noise alone gives 5.
    np.testing.assert_array_equal(np.load("kmeans/labels.npy"), expected[:400].argmin(axis=1))
    np.testing.assert_array_equal(np.load("kmeans/eval-labels.npy"), expected[400:].argmin(axis=1))
    np.testing.assert_array_equal(KMeans.load("kmeans/model.npz").cluster_centers_, centres)
    assert f"Evaluation: 100 rows, inertia {expected[400:].min(axis=1).sum():.8g}" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: [raw("a", ROWS), raw("b", np.where(ROWS[42, 1] == ROWS, np.nan, ROWS))], "b, row 42 "),
        (lambda: [raw("a", ROWS[:3])], "n_samples=3, n_clusters=6"),
        (lambda: [raw("a", ROWS[:0])], "holds no rows"),
        (lambda: [raw("a", ROWS), "--eval", raw("b", ROWS[:, :2])], "2 values in a row, not 5"),
        (lambda: [floats("a", ROWS)], "['id', 'x']"),
        (lambda: [parquet("a", ROWS)], "'name' does not hold numbers"),
        (lambda: [raw("a", ROWS), "--dtype", "nonsense"], "nonsense"),
        (lambda: [npy("labels", ROWS), "-o", "."], "would replace the input"),
        (lambda: [raw("a", ROWS), "--output", "a/b"], "not a folder"),
    ],
)
def test_bad_input_is_explained_and_nothing_is_written(run, tmp_path, arguments, message):
    arguments, before = arguments(), set(tmp_path.iterdir())
    code, _, err = run("kmeans", *arguments, "-k", 6)
    assert code == 1
    assert message in err
    assert set(tmp_path.iterdir()) == before


def test_the_demo_finds_its_clusters_and_reports(run, monkeypatch):
    monkeypatch.setattr(stoker.Loader, "report", lambda loader: f"the report after {loader.epoch} epochs")
    code, out, _ = run("demo", "--records", 2000)
    assert code == 0
    assert "500 of the 500 clusters" in out
    assert "the report after 3 epochs" in out
