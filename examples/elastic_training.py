"""Trains a small model on several ranks, and resumes in mid-epoch on any other number of them.

    torchrun --standalone --nproc-per-node 2 examples/elastic_training.py run    # kill it at any time
    torchrun --standalone --nproc-per-node 3 examples/elastic_training.py run    # goes on from the checkpoint

The folder `run` holds the data, which are made up on the first start, and the checkpoint. With `--trace`,
each rank prints the samples of each step: up to the checkpoint and after it, each comes once an epoch.
"""

import argparse
import os
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import stoker

SAMPLES, WIDTH, FILES = 4001, 8, 4
FEATURES = {"id": stoker.Fixed("int64"), "x": stoker.Fixed("float32", (WIDTH,)), "y": stoker.Fixed("float32")}


def write_data(folder: Path) -> None:
    inputs = np.random.default_rng(0).standard_normal((SAMPLES, WIDTH), np.float32)
    rows = stoker.from_arrays({"id": np.arange(SAMPLES), "x": inputs, "y": inputs.sum(axis=1)})
    stoker.write_tfrecord(rows, folder / "train", num_shards=FILES)


def save(
    path: Path, step: int, model: torch.nn.Module, optimizer: torch.optim.Optimizer, loader: stoker.Loader
) -> None:
    """One file, renamed into place, so that the weights and the place in the data can never disagree."""
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, loader.state_dict())
    if dist.get_rank() == 0:
        partial = path.with_suffix(".partial")
        with partial.open("wb") as file:
            torch.save(
                {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict(), "data": states}, file
            )
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)


def train(folder: Path, epochs: int, save_every: int, trace: bool) -> None:
    rank, checkpoint = dist.get_rank(), folder / "checkpoint.pt"
    dataset = (
        stoker.read_tfrecord(folder / "train-*", FEATURES)
        .shuffle()
        .distribute(even="pad")  # Every rank takes the same number of steps, so none waits for ever.
        .batch(16, mask=True)
    )
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(WIDTH, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
    step = 0

    with dataset.loader() as loader:
        if checkpoint.exists():
            saved = torch.load(checkpoint)
            step = saved["step"]
            model.load_state_dict(saved["model"])
            optimizer.load_state_dict(saved["optimizer"])
            loader.load_state_dict(saved["data"])  # The states of all the old ranks, however many they were.

        while loader.epoch < epochs:
            for batch, valid in loader:
                x, y, mask = map(torch.from_numpy, (batch["x"], batch["y"], valid))
                real_rows = mask.sum()
                dist.all_reduce(real_rows)
                # Gradients are averaged over ranks. This scale makes that the mean over all real rows.
                loss = (model(x).squeeze(1) - y)[mask].square().sum() * dist.get_world_size() / real_rows
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                step += 1
                if trace:  # In one write, or the ranks' lines would mix.
                    print(f"step {step} rank {rank} samples {batch['id'][valid].tolist()}\n", end="", flush=True)
                if step % save_every == 0:
                    save(checkpoint, step, model, optimizer, loader)
                    if rank == 0 and not trace:
                        print(f"epoch {loader.epoch} step {step} loss {loss.item():.3g}", flush=True)
            save(checkpoint, step, model, optimizer, loader)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=50, metavar="STEPS")
    parser.add_argument("--trace", action="store_true")
    options = parser.parse_args()

    dist.init_process_group("gloo")
    if dist.get_rank() == 0 and len(list(options.folder.glob("train-*"))) < FILES:
        options.folder.mkdir(parents=True, exist_ok=True)
        write_data(options.folder)
    dist.barrier()
    train(options.folder, options.epochs, options.save_every, options.trace)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
