"""Brings what a device has delivered back to the host, and compares it with what the host makes."""

import jax
import numpy as np
import torch

import stoker


def is_on(device, value):
    if not isinstance(device, str):
        return isinstance(value, jax.Array) and value.devices() == {device}
    return isinstance(value, torch.Tensor) and (value.is_cuda or hasattr(value, "gpu")) == (device != "cpu")


def home(value):
    if isinstance(value, dict):
        return {key: home(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(home, value))
    if isinstance(value, stoker.RaggedArray):
        return stoker.RaggedArray(home(value.values), home(value.offsets))
    if isinstance(value, torch.Tensor):
        return value.cpu().numpy()
    return np.asarray(value) if isinstance(value, jax.Array) else value


def assert_same(got, wanted, tolerance=0):
    if isinstance(wanted, dict):
        assert list(got) == list(wanted)
        assert_same(list(got.values()), list(wanted.values()), tolerance)
    elif isinstance(wanted, tuple | list):
        assert len(got) == len(wanted)
        for ours, theirs in zip(got, wanted, strict=True):
            assert_same(ours, theirs, tolerance)
    elif isinstance(wanted, stoker.RaggedArray):
        assert_same((got.values, got.offsets), (wanted.values, wanted.offsets), tolerance)
    elif np.asarray(wanted).dtype.kind in "OUM":
        assert np.array_equal(got, wanted)
    else:
        got, wanted = home(got), np.asarray(wanted)
        assert (got.shape, got.dtype.kind) == (wanted.shape, wanted.dtype.kind)
        np.testing.assert_allclose(got.astype(float), wanted.astype(float), rtol=0, atol=tolerance)


def pictures(count=10, size=(12, 16)):
    images = np.random.default_rng(0).integers(0, 256, (count, *size, 3), np.uint8)
    return stoker.from_arrays({"image": images, "label": np.arange(count) % 5})


def on_device(runner):
    """The maps that `explain` puts on the device."""
    return [line.split(" runs on")[0].strip() for line in runner.explain().splitlines() if "runs on the device" in line]
