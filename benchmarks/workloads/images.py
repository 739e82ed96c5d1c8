"""JPEG files, each cut to a random box that is resized to 224 x 224, as uint8 and with the accurate DCT.

Peers are handed Stoker's boxes, which spares them the drawing and lets the pixels be compared. Pillow always
antialiases. The others do so only in `images-antialiased`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.contract import Contender, Job, Variant
from benchmarks.digest import Digest
from benchmarks.photo_files import PhotoFiles
from benchmarks.throughput import Throughput

SIDE = 224
_CELLS = 7
_LEVELS = 2.0  # by which the mean of a cell may differ, between filters and ways of rounding


def _repeated(job: Job, dataset: Any) -> Any:
    return dataset.repeat(job.epochs) if job.epochs > 1 else dataset


def _stoker(job: Job, antialias: bool) -> list[Variant]:
    import stoker
    from stoker.transforms import DecodeImage, RandomResizedCrop

    def build() -> Iterable[Any]:
        images = stoker.read_image_folder(Path(job.paths[0]).parents[1]).map(DecodeImage())
        return _repeated(job, images.map(RandomResizedCrop(SIDE, antialias=antialias)).batch(job.batch_size))

    return [Variant("no settings", build)]


def _tasks(job: Job) -> tuple[list[str], np.ndarray, np.ndarray]:
    """For all the epochs: each path, its box as (top, left, height, width), and its label."""
    from PIL import Image

    import stoker
    from stoker.transforms import RandomResizedCrop

    class Boxes(RandomResizedCrop):
        def count(self, element: Any, after_batch: bool = False) -> None:
            return None

        def sample(self, path: str, draws: np.ndarray) -> Any:
            with Image.open(path) as image:
                return self.geometry(image.height, image.width, draws)[:4]

    boxes = _repeated(job, stoker.from_sequence(job.paths).map(Boxes(SIDE)))
    with boxes.loader(executor="inline") as loader:
        paths = job.paths * job.epochs
        return paths, np.array(list(loader), np.int32), np.array([int(Path(path).parent.name) for path in paths])


def _tfdata(job: Job, antialias: bool) -> list[Variant]:
    import tensorflow as tf

    tasks, auto = _tasks(job), tf.data.AUTOTUNE

    def load(path: Any, box: Any, label: Any) -> Any:
        crop = tf.io.decode_and_crop_jpeg(tf.io.read_file(path), box, 3, dct_method="INTEGER_ACCURATE")
        return {"image": tf.cast(tf.image.resize(crop, (SIDE, SIDE), antialias=antialias), tf.uint8), "label": label}

    def build(calls: int, ordered: bool, one_thread_each: bool) -> Iterable[Any]:
        options = tf.data.Options()
        options.deterministic = ordered
        if one_thread_each:
            options.threading.max_intra_op_parallelism = 1
        batches = tf.data.Dataset.from_tensor_slices(tasks).map(load, calls).batch(job.batch_size)
        return batches.prefetch(auto).with_options(options).as_numpy_iterator()

    found, cores = [], len(os.sched_getaffinity(0))
    for calls, ordered, single in itertools.product((auto, cores, 4 * cores), (True, False), (True, False)):
        name = f"decode_and_crop_jpeg, {'AUTOTUNE' if calls == auto else calls} calls, prefetch"
        name += ", one thread an op" * single + ", not deterministic" * (not ordered)
        found.append(Variant(name, functools.partial(build, calls, ordered, single), ordered))
    return found


class _Crops:
    def __init__(self, job: Job) -> None:
        self.paths, self.boxes, self.labels = _tasks(job)

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        from PIL import Image

        top, left, height, width = self.boxes[index].tolist()
        with Image.open(self.paths[index]) as image:
            crop = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, (left, top, left + width, top + height))
        return {"image": np.array(crop), "label": self.labels[index]}


def _dataloader(job: Job) -> list[Variant]:
    from torch.utils.data import DataLoader

    warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores
    crops, cores = _Crops(job), len(os.sched_getaffinity(0))
    loaders: dict[int, Any] = {}  # Workers end when their loader is dropped.

    def build(workers: int) -> Iterator[Any]:
        if workers not in loaders:
            loaders[workers] = DataLoader(crops, job.batch_size, num_workers=workers, persistent_workers=True)
        return ({name: tensor.numpy() for name, tensor in batch.items()} for batch in loaders[workers])

    return [
        Variant(f"Pillow, antialiased, {n} persistent workers", functools.partial(build, n), close=loaders.clear)
        for n in (cores, cores + 1)
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class _Near:
    table: np.ndarray

    def __eq__(self, other: Any) -> bool:
        return self.table.shape == other.table.shape and bool(abs(self.table - other.table).max() <= _LEVELS)


def digest(batches: Iterable[Any], *, ordered: bool) -> Digest:
    """Compares each label, and the mean colour of each of an image's 49 cells."""
    rows, layout, side = [], set(), SIDE // _CELLS
    for batch in batches:
        layout |= {(name, array.dtype.name, array.shape[1:]) for name, array in batch.items()}
        cells = batch["image"].reshape(-1, _CELLS, side, _CELLS, side, 3).mean(axis=(2, 4))
        rows.append(np.column_stack([batch["label"] * 2 * _LEVELS, cells.reshape(len(cells), -1)]))
    table = np.concatenate(rows)
    values: Any = _Near(np.sort(table, axis=0))
    order: Any = _Near(table) if ordered else None
    return Digest(len(table), max(map(len, rows)), frozenset(layout), values, order)


def _contenders(antialias: bool) -> tuple[Contender, ...]:
    return (
        Contender("Stoker", functools.partial(_stoker, antialias=antialias), "subject"),
        Contender("tf.data", functools.partial(_tfdata, antialias=antialias)),
        Contender("DataLoader", _dataloader),
    )


IMAGES = Throughput("images", 2048, 64, _contenders(False), must=1.25, goal=1.6, files=PhotoFiles(), digest=digest)
ANTIALIASED = dataclasses.replace(IMAGES, name="images-antialiased", contenders=_contenders(True), must=None, goal=None)
