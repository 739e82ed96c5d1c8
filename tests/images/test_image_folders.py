"""read_image_folder: which files, in which order, with which labels."""

import shutil

import pytest
from image_kit import write_folder

import stoker

NAMES = ["Zebra/1.JPG", "cat/10.png", "cat/2.jpeg", "cat/z.webp", "cat/indoor/1.jpg", "cat-like/1.jpg", "dog/é.jpg"]
OTHERS = ["LICENSE.txt", "cat/Thumbs.db", "cat/._2.jpeg", ".ipynb_checkpoints/1.jpg"]


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "train [1]", {name: name.encode() for name in NAMES + OTHERS})


def listed(images):
    return [(row["image"].decode(), row["label"]) for row in images]


def test_classes_and_files_come_in_torchvisions_order(root):
    images = stoker.read_image_folder(root)
    assert images.classes == ["Zebra", "cat", "cat-like", "dog"]
    assert listed(images) == list(zip(NAMES, [0, 1, 1, 1, 1, 2, 3], strict=True))
    assert (len(images), images[-1]) == (7, {"image": "dog/é.jpg".encode(), "label": 3})
    assert type(images[0]["label"]) is int
    assert sorted(listed(images.shuffle())) == sorted(listed(images))


def test_classes_picks_and_numbers_the_folders(root):
    assert listed(stoker.read_image_folder(root, classes=["dog", "Zebra"])) == [("dog/é.jpg", 0), ("Zebra/1.JPG", 1)]


def test_a_validation_set_may_lack_a_class(root):
    classes = stoker.read_image_folder(root).classes
    shutil.rmtree(root / "cat")
    assert [label for _, label in listed(stoker.read_image_folder(root, classes=classes))] == [0, 2, 3]


def test_an_empty_folder_keeps_its_label(root):
    shutil.rmtree(root / "cat")
    (root / "cat").mkdir()
    with pytest.warns(UserWarning, match="such as cat, hold no image"):
        assert [label for _, label in listed(stoker.read_image_folder(root))] == [0, 2, 3]


@pytest.mark.parametrize(
    ("classes", "words"), [(["cat", "dgo"], "'dgo'.*dog"), ("cat", "list"), (["cat", "cat"], "different"), ([], "list")]
)
def test_classes_that_cannot_be_meant_are_refused(root, classes, words):
    with pytest.raises(stoker.PipelineError, match=words):
        stoker.read_image_folder(root, classes=classes)


@pytest.mark.parametrize(("name", "words"), [("dog", "read_files"), ("nowhere", "no file")])
def test_a_root_with_no_classes_is_an_error(root, name, words):
    with pytest.raises(stoker.StorageError, match=words):
        stoker.read_image_folder(root / name)


def test_images_outside_every_class_are_not_left_out_silently(root):
    (root / "stray.jpg").touch()
    with pytest.warns(UserWarning, match="stray.jpg"):
        assert len(stoker.read_image_folder(root)) == 7


def test_a_file_that_goes_during_a_pass_is_an_error_that_cannot_be_ignored(root):
    with stoker.read_image_folder(root).ignore_errors().repeat().loader(executor="inline") as loader:
        rows = iter(loader)
        next(rows)
        (root / "dog/é.jpg").unlink()
        with pytest.raises(stoker.StorageError, match=r"é\.jpg"):
            list(zip(range(100_000), rows, strict=False))


def test_a_state_outlasts_a_move_but_not_other_labels(root, monkeypatch):
    with stoker.read_image_folder(root).loader() as loader:
        rows = iter(loader)
        next(rows), next(rows)
        state = loader.state_dict()
    root.rename(root.parent / "moved")
    monkeypatch.chdir(root.parent)
    with stoker.read_image_folder("moved").loader() as loader:
        loader.load_state_dict(state)
        assert [name for name, _ in listed(loader)] == NAMES[2:]
    renumbered = stoker.read_image_folder("moved", classes=["ant", "Zebra", "cat", "cat-like", "dog"])
    with renumbered.loader() as loader, pytest.raises(stoker.StateError):
        loader.load_state_dict(state)


@pytest.mark.parametrize("name", ["LICENSE.txt", "../*/cat/*"])
def test_a_file_or_a_pattern_is_no_root(root, name, monkeypatch):
    monkeypatch.chdir(root)
    with pytest.raises(stoker.PipelineError, match="one folder"):
        stoker.read_image_folder(name)


@pytest.mark.parametrize("slash", ["", "/"])
def test_a_folder_in_a_store_reads_as_a_local_one_does(root, slash, tmp_path):
    import fsspec

    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}/train"
    store.pipe({f"{url}/{name}": name.encode() for name in NAMES + OTHERS})
    try:
        remote = stoker.read_image_folder(url + slash, local_cache=tmp_path / "copies")
        assert listed(remote) == listed(stoker.read_image_folder(root))
        assert any(path.is_file() for path in (tmp_path / "copies").rglob("*"))
    finally:
        store.rm(url, recursive=True)
