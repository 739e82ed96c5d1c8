"""Pairs of files that share a stem: a mesh in `m/*.off`, and its targets in `t/*.mat`."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from benchmarks.data import warmed, written


class MeshFiles:
    def ready(self, root: Path, rows: int) -> list[str]:
        """One path: the folder that holds `m` and `t`."""
        folder = written(root / f"meshes-{rows}", _write, rows)
        warmed(folder.glob("*/*"))
        return [str(folder)]


def _write(folder: Path, rows: int) -> None:
    import trimesh
    from scipy.io import savemat

    (folder / "m").mkdir(parents=True)
    (folder / "t").mkdir()
    rng, sphere = np.random.default_rng(0), trimesh.creation.icosphere(subdivisions=4)
    for index in range(rows):
        radii = rng.normal(1, 0.05, (len(sphere.vertices), 1))
        mesh = trimesh.Trimesh(sphere.vertices * radii, sphere.faces, process=False)
        mesh.export(folder / "m" / f"{index:06}.off")
        target = {"radii": radii, "landmarks": rng.choice(mesh.vertices, 16), "label": rng.integers(40)}
        savemat(folder / "t" / f"{index:06}.mat", target)
