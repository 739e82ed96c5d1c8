"""The soak's data and pipelines. Each gives batches of `id` and `x`, and `x` follows from `id` by arithmetic."""

import io
import json
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import stoker
from benchmarks import s3

ROWS, WIDTH = 6_000, 512
FILE_ENDS = [450, 451, 1_500, 2_250, 3_500, 4_000, 5_250, ROWS]  # uneven, so that ranks end at different steps
FEATURES = {"id": stoker.Fixed("int64"), "x": stoker.Raw("uint8", (WIDTH,))}


class Site(NamedTuple):
    """Where a process finds the data."""

    folder: Path
    port: int

    def remote(self, reader, name, *arguments, **more):
        patience = {"read_timeout": "2s", "retry_config": {"backoff": {"init_backoff": 0.01, "max_backoff": 0.2}}}
        return reader(f"s3://{s3.BUCKET}/{name}", *arguments, storage_options=s3.options(self.port) | patience, **more)


def contents(ids):
    mixed = (np.asarray(ids, np.uint32)[..., None] + 1) * (np.arange(WIDTH, dtype=np.uint32) * 2654435761 + 40503)
    return (mixed >> 13).astype(np.uint8)


def write(folder, port):
    """Writes the rows in each format, to the folder and to the bucket."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    for name in ("records", "gzip", "parquet", "tar", "jsonl"):
        (folder / name).mkdir(parents=True)
    for number, ids in enumerate(np.split(np.arange(ROWS), FILE_ENDS[:-1])):
        rows = [made(n) for n in ids.tolist()]
        stoker.write_tfrecord(rows, folder / f"records/{number}.tfrecord", features=FEATURES)
        stoker.write_tfrecord(rows, folder / f"gzip/{number}.tfrecord", features=FEATURES, compression="gzip")
        table = pa.table({"id": ids, "x": pa.FixedSizeListArray.from_arrays(contents(ids).ravel(), WIDTH)})
        pq.write_table(table, folder / f"parquet/{number}.parquet", row_group_size=300)
        lines = (json.dumps({"id": row["id"], "x": row["x"].tobytes().hex()}) + "\n" for row in rows)
        (folder / f"jsonl/{number}.jsonl").write_text("".join(lines))
        with tarfile.open(folder / f"tar/{number}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for row in rows:
                member = tarfile.TarInfo(f"{row['id']}.x")
                member.size = WIDTH
                archive.addfile(member, io.BytesIO(row["x"].tobytes()))
    bucket = s3.client(port)
    for path in folder.glob("*/*"):
        bucket.put(str(path.relative_to(folder)), path)


def made(n):
    return {"id": n, "x": contents(n)}


def _copied(row):
    return {"id": row["id"], "x": row["x"].copy()}


def _from_tar(sample):
    return {"id": int(sample["__key__"]), "x": np.frombuffer(sample["x"], np.uint8)}


def _from_hex(row):
    return {"id": row["id"], "x": np.frombuffer(bytes.fromhex(row["x"]), np.uint8)}


def indexed(site, share):
    """A full shuffle by index, and a map in processes."""
    rows = stoker.read_tfrecord(site.folder / "records", FEATURES)
    return rows.shuffle().distribute(*share).map(_copied, executor="processes")


def streamed(site, share):
    """A buffered shuffle of records from the bucket."""
    return site.remote(stoker.read_tfrecord, "records", FEATURES).distribute(*share).shuffle(700)


def compressed(site, share):
    """The same of gzip files, with a map in processes that fills the buffer."""
    rows = site.remote(stoker.read_tfrecord, "gzip", FEATURES)
    return rows.distribute(*share).map(_copied, executor="processes").shuffle(300)


def parquet(site, share):
    return site.remote(stoker.read_parquet, "parquet").shuffle(400).distribute(*share)


def copied(site, share):
    """Tar archives through a `local_cache` that holds about half of them. The tuner places the map."""
    copies = stoker.LocalCache(site.folder / f"copies-{site.port}", "3MB")
    return site.remote(stoker.read_webdataset, "tar", local_cache=copies).distribute(*share).shuffle(200).map(_from_tar)


def cached(site, share):
    """A cache on disk that workers fill. The soak deletes it now and then."""
    rows = stoker.range(ROWS).map(made, executor="processes")
    return rows.cache(site.folder / "cache").shuffle().distribute(*share)


def interleaved(site, share):
    files = stoker.list_files(site.folder / "jsonl").shuffle().distribute(*share)
    return files.interleave(stoker.read_jsonl, cycle_length=3).map(_from_hex)


PIPELINES = {build.__name__: build for build in (indexed, streamed, compressed, parquet, copied, cached, interleaved)}
