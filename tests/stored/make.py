"""Stores an example of every format that users keep, in a folder named for this version. Run it once for each release.

The tests open every such folder for good, so it never overwrites one.
"""

import contextlib
import gzip
import io
import itertools
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import stored_kit as kit

import stoker


def write_data():
    """Every file counts its rows from 0, and the two that are named alike count on from one to the other."""
    os.mkdir("data")
    for number in range(2):
        stoker.write_tfrecord([{"id": 12 * number + n} for n in range(12)], f"data/even-{number}.tfrecord")
    stoker.write_tfrecord([{"id": n} for n in range(12)], "data/packed.tfrecord.gz", compression="gzip")
    # More than one page of an index.
    stoker.write_tfrecord([{"id": n, "pad": b"x" * (n % 3)} for n in range(70)], "data/uneven.tfrecord")
    with tarfile.open(fileobj=(archive := io.BytesIO()), mode="w") as tar:
        for n in range(5):
            member = tarfile.TarInfo(f"{n}.cls")
            member.size = 1
            tar.addfile(member, io.BytesIO(b"%d" % n))
    Path("data/samples.tar").write_bytes(archive.getvalue()[: 6 * 1024])  # Without the padding after its end.
    pq.write_table(pa.table({"id": range(24)}), "data/rows.parquet", row_group_size=4, store_schema=False)
    Path("data/rows.csv").write_text("id,name\n" + "".join(f'{n},"row {n}"\n' for n in range(12)))
    Path("data/rows.jsonl.gz").write_bytes(gzip.compress(b"".join(b'{"id": %d}\n' % n for n in range(12)), mtime=0))
    np.save("data/rows.npy", np.arange(12, dtype=np.int8))
    with h5py.File("data/rows.h5", "w") as file:
        file["id"] = np.arange(12, dtype=np.int8)
    for n in range(5):
        os.makedirs(folder := f"data/images/{'abc'[n % 3]}", exist_ok=True)
        Path(folder, f"{n}.jpg").write_text("never decoded")
        Path(folder, f"{n}.json").write_text(str(n))


def interrupted(dataset):
    """The state in the middle of epoch 1, and what a run that was never stopped gave before and after it."""
    with dataset.loader() as loader:
        loader.set_epoch(1)
        elements = iter(loader)
        return {
            "given": kit.plain(itertools.islice(elements, 4)),
            "state": loader.state_dict(),
            "rest": kit.plain(elements),
        }


def write_json(name, cases):
    lines = (f"{json.dumps(key)}: {json.dumps(case, separators=(',', ':'))}" for key, case in cases.items())
    Path(name).write_text("{\n" + ",\n".join(lines) + "\n}\n")


def write_caches():
    for name, value in kit.VALUES.items():
        vars(kit.computable).update(n0=value(0), n1=value(1))
        list(kit.cached(name))
    vars(kit.computable).clear()
    vars(kit.computable).update({f"n{n}": n for n in range(8) if n != 1})
    with kit.cached_stream().loader() as loader:
        list(itertools.islice(loader, 3))
    list(kit.cached_ragged_rows())
    for lock in Path("caches").rglob("*.lock"):
        lock.unlink()


def write_everything():
    write_data()
    write_json("states.json", {name: interrupted(make()) for name, make in kit.STATES.items()})
    write_json("ranks.json", {name: [interrupted(make(n, 2)) for n in range(2)] for name, make in kit.RANKS.items()})
    write_json("keys.json", {name: kit.key_of(dataset) for name, dataset in kit.keyed().items()})
    for make in kit.INDEXED.values():
        len(make())
    list(kit.copied())
    write_caches()
    model = stoker.cluster.KMeans(2, init=[[0, 0], [9, 9]], batch_size=7, random_state=5)
    model.partial_fit([[0.0, 1.0], [2.0, 3.0], [10.0, 12.0]]).save("kmeans.npz")


def main():
    target = kit.HERE.resolve() / stoker.__version__
    if target.exists():
        sys.exit(f"{target} is there already, and what a release has stored must never change. Raise the version.")
    with tempfile.TemporaryDirectory() as draft, tempfile.TemporaryDirectory() as os.environ["STOKER_CACHE_DIR"]:
        with contextlib.chdir(draft):
            write_everything()
        shutil.copytree(draft, target)


if __name__ == "__main__":
    main()
