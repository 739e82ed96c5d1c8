"""Transforms inside a function that JAX compiles."""

import jax
import numpy as np
import pytest
from array_libraries import gap, noise

import stoker
from stoker import transforms as T

BATCH = {"image": noise(4, 12, 10, 3), "label": np.array([2, 0, 1, 2], np.int32)}


def test_transforms_that_draw_nothing_can_be_compiled():
    def prepared(batch):
        for transform in (T.Normalize(0.5, 0.5), T.Resize(8), T.CenterCrop(6), T.ChannelsFirst(), T.OneHot(3)):
            batch = transform(batch)
        return batch

    compiled = jax.jit(prepared)(BATCH)
    assert gap(np.asarray(compiled["image"]), prepared(BATCH)["image"]) < 1e-5
    assert compiled["label"].tolist() == np.eye(3)[BATCH["label"]].tolist()


@pytest.mark.parametrize("transform", [T.RandomFlip(), T.ColorJitter(0.4), T.MixUp(num_classes=3)])
def test_draws_are_never_frozen_by_compiling(transform):
    with pytest.raises(stoker.PipelineError, match="same draws"):
        jax.jit(transform)(BATCH)
