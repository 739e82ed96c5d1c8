"""The file of a k-means model: as it is, and with its header or its centres replaced. One that loads must predict."""

import io
import zipfile

import numpy as np

from checks.fuzz.kit import SCRATCH, by_kind, kind_of, saved
from stoker.cluster import KMeans

WORDS = [b"null", b"true", b"[]", b"{}", b"-1", b"1e999", b"NaN", b'"cosine"', b"99999999999"]

KMeans(2, random_state=0).fit(np.arange(12.0).reshape(6, 2)).save(SCRATCH / "sound")
with zipfile.ZipFile(SCRATCH / "sound") as _archive:
    MEMBERS = {name: _archive.read(name) for name in _archive.namelist()}


def seeds():
    header = np.load(io.BytesIO(MEMBERS["header.npy"])).item().encode()
    return by_kind([(SCRATCH / "sound").read_bytes()], [header], [MEMBERS["centres.npy"]])


def _with(name, member):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for each in (MEMBERS | {name: member}).items():
            archive.writestr(*each)
    return file.getvalue()


def run(data):
    kind, data = kind_of(data, 3)
    if kind == 1:
        np.save(file := io.BytesIO(), np.array(data.decode("latin-1")))
        data = _with("header.npy", file.getvalue())
    elif kind == 2:
        data = _with("centres.npy", data)
    model = KMeans.load(saved("model", data))
    assert 0 <= model.predict(np.ones((1, model.n_features_in_)))[0] < len(model.cluster_centers_)
