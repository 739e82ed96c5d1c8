"""Trains a small point network on meshes and MATLAB files, read where they lie and paired by name.

    python examples/mesh_training.py shapes

`shapes/meshes/NAME.off` is a mesh with any number of vertices, and `shapes/targets/NAME.mat` holds its three `radii`.
If the folder does not exist, it is filled with made-up ellipsoids.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy.io import savemat

import stoker

SHAPES, POINTS = 400, 128


def write_data(folder: Path) -> None:
    (folder / "meshes").mkdir(parents=True)
    (folder / "targets").mkdir()
    rng = np.random.default_rng(0)
    for number in range(SHAPES):
        radii, side = rng.uniform(0.5, 2, 3), rng.integers(10, 20)
        down, around = np.meshgrid(np.linspace(0, np.pi, side), np.linspace(0, 2 * np.pi, side))
        sphere = np.stack([np.sin(down) * np.cos(around), np.sin(down) * np.sin(around), np.cos(down)], axis=-1)
        quads = np.arange(side * side).reshape(side, side)[:-1, :-1].reshape(-1, 1) + np.array([0, 1, side + 1, side])
        with (folder / "meshes" / f"{number:03}.off").open("w") as file:
            file.write(f"OFF\n{side * side} {len(quads)} 0\n")
            np.savetxt(file, sphere.reshape(-1, 3) * radii, "%.6f")
            np.savetxt(file, quads, "4 %d %d %d %d")
        savemat(folder / "targets" / f"{number:03}.mat", {"radii": radii})


def sample_surface(pair: dict, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Points spread evenly over the surface, so that meshes of any size make one batch."""
    corners = pair["mesh"]["vertices"][pair["mesh"]["faces"]]
    areas = np.linalg.norm(np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0]), axis=1)
    chosen = rng.choice(corners, POINTS, p=areas / areas.sum())
    points = np.einsum("pc,pcx->px", rng.dirichlet(np.ones(3), POINTS), chosen)
    return points.astype(np.float32), pair["target"]["radii"].ravel().astype(np.float32)


class PointNet(torch.nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.each = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.ReLU(), torch.nn.Linear(width, width))
        self.head = torch.nn.Linear(width, 3)

    def forward(self, points: torch.Tensor) -> torch.Tensor:
        return self.head(self.each(points).amax(dim=1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=10)
    arguments = parser.parse_args()
    if not arguments.folder.exists():
        write_data(arguments.folder)

    pairs = stoker.read_files({"mesh": arguments.folder / "meshes", "target": arguments.folder / "targets"})
    train, held_out = pairs.split([0.8, 0.2])
    train = train.shuffle().random_map(sample_surface).batch(16)
    held_out = held_out.random_map(sample_surface).batch(64)

    torch.manual_seed(0)
    model = PointNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
    for epoch in range(arguments.epochs):
        for points, radii in train:
            loss = torch.nn.functional.mse_loss(model(torch.from_numpy(points)), torch.from_numpy(radii))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        with torch.no_grad():
            errors = [model(torch.from_numpy(points)) - torch.from_numpy(radii) for points, radii in held_out]
        print(f"epoch {epoch}: held-out radii are off by {torch.cat(errors).abs().mean():.3f}")


if __name__ == "__main__":
    main()
