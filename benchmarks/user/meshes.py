"""Loads a sample as a user would: a mesh with trimesh, and its targets with SciPy."""

from __future__ import annotations

import dataclasses
import gc
from typing import Any

import numpy as np
import trimesh
from scipy.io import loadmat


@dataclasses.dataclass(frozen=True)
class Samples:
    """Holds a folder, not a list of paths, so that a loader that pickles `load` for each call pays little."""

    folder: str
    count: int

    def load(self, index: int) -> dict[str, Any]:
        mesh = trimesh.load_mesh(f"{self.folder}/m/{index:06}.off", process=False)
        target = loadmat(f"{self.folder}/t/{index:06}.mat")
        return {
            "vertices": np.array(mesh.vertices, np.float32),
            "faces": np.array(mesh.faces, np.int32),
            **{name: target[name] for name in ("radii", "landmarks", "label")},
        }

    __getitem__ = load

    def __len__(self) -> int:
        return self.count


def stack(samples: list[dict[str, Any]]) -> dict[str, Any]:
    return {name: np.stack([sample[name] for sample in samples]) for name in samples[0]}


def tame_collector(*worker: int) -> None:
    """Parsing makes thousands of lists, which set off collections that walk every object of every import."""
    gc.freeze()
    gc.set_threshold(100_000)
