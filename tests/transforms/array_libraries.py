"""Runs a transform on the arrays of each library, and makes the images that the tests share."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

LIBRARIES = {"numpy": (np.array, np.ndarray), "torch": (torch.tensor, torch.Tensor), "jax": (jnp.asarray, jax.Array)}
on_each_library = pytest.mark.parametrize("library", LIBRARIES)


def noise(*shape, seed=0):
    """The hardest image for a filter: no pixel is like its neighbour."""
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def run(library, function, element, *draws):
    """`function(element)` on that library's arrays, which must come back as its arrays and be left unchanged."""
    convert, kind = LIBRARIES[library]
    given = jax.tree.map(convert, element)
    result = function(given, *map(np.array, draws))
    assert all(isinstance(leaf, kind) for leaf in jax.tree.leaves(result))
    jax.tree.map(np.testing.assert_array_equal, given, jax.tree.map(convert, element))
    return jax.tree.map(np.asarray, result)


def gap(got, expected):
    expected = np.asarray(expected)
    assert got.shape == expected.shape
    return np.abs(got.astype(np.float64) - expected).max()


def across_then_down(picture, width, height, resample):
    """Pillow may take the two passes in either order, and clips a bicubic filter's overshoot between them."""
    return picture.resize((width, picture.height), resample).resize((width, height), resample)


def torch_resized(image, size, mode="bilinear", antialias=True):
    planes = torch.tensor(image, dtype=torch.float64).permute(2, 0, 1)[None]
    return torch.nn.functional.interpolate(planes, size, mode=mode, antialias=antialias)[0].permute(1, 2, 0).numpy()
