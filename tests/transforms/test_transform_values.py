"""Colours, scales, types and labels agree with Pillow, torch, colorsys and arithmetic."""

import colorsys
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from array_libraries import gap, noise, on_each_library, run
from PIL import Image, ImageEnhance

import stoker
from stoker.transforms import Cast, ChannelsFirst, ColorJitter, CutMix, MixUp, Normalize, OneHot

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
ENHANCERS = {"brightness": ImageEnhance.Brightness, "contrast": ImageEnhance.Contrast, "saturation": ImageEnhance.Color}


@on_each_library
@pytest.mark.parametrize("name", ENHANCERS)
@pytest.mark.parametrize("shape", [(9, 12, 3), (9, 12), (9, 12, 4)])
def test_each_colour_change_agrees_with_pillow(library, name, shape):
    image = noise(*shape)
    for factor in (0, 0.6, 1.7):
        got = run(library, ColorJitter(**{name: (factor, factor)}), image)
        assert got.dtype == np.uint8
        assert gap(got, ENHANCERS[name](Image.fromarray(image)).enhance(factor)) <= 1


def turned(image, turn):
    pixels = (colorsys.rgb_to_hsv(*pixel) for pixel in image.reshape(-1, 3).tolist())
    return np.reshape([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in pixels], image.shape)


def jittered_in_turn(image, amounts, order):
    for change in order:
        grey = image @ [[0.299], [0.587], [0.114]]
        amount, other = amounts[change], [0, grey.mean(), grey, None][change]
        image = turned(image, amount) if other is None else np.clip(amount * image + (1 - amount) * other, 0, 1)
    return image


@on_each_library
def test_each_sample_has_its_own_amounts_and_order(library):
    orders = np.array(list(itertools.permutations(range(4))))
    images = noise(24, 5, 6, 3) / np.float32(255)
    images[:, 0, :5] = [[0, 0, 0], [0.5, 0.5, 0.5], [1, 1, 0], [0, 1, 1], [1, 0, 1]]
    draws = np.hstack([np.random.default_rng(0).random((24, 4)), np.argsort(orders) / 4])
    amounts = draws[:, :4] * [1, 1.2, 2.5, 1] + [0.5, 0.4, 0, -0.5]
    expected = np.array(list(map(jittered_in_turn, images, amounts, orders)))
    jitter = ColorJitter(0.5, 0.6, 1.5, 0.5)
    assert gap(run(library, jitter.batch, images, draws), expected) < 1e-5
    assert gap(np.array(list(map(jitter.sample, images, draws))), expected) < 1e-5


def test_jitter_with_its_defaults_changes_nothing():
    assert gap(ColorJitter()(image := noise(5, 6, 3)), image) == 0


@pytest.mark.parametrize("transform", [ColorJitter(0.4, 0.4, 0.4, 0.1), Normalize(MEAN, STD)], ids=["jitter", "norm"])
def test_a_batch_too_large_for_the_cache_comes_out_as_its_samples_do(transform):
    images, draws = noise(7, 80, 90, 3), np.random.default_rng(0).random((7, transform.draws))
    assert gap(transform.batch(images, draws), list(map(transform.sample, images, draws))) == 0


@on_each_library
@pytest.mark.parametrize(
    ("transform", "given", "expected"),
    [
        (Normalize(MEAN, STD), lambda x: x, lambda x: (x / 255 - MEAN) / STD),
        (Normalize(MEAN, STD), lambda x: x / np.float32(255), lambda x: (x / 255 - MEAN) / STD),
        (Normalize(0.5, STD), lambda x: x[0], lambda x: (x[0] / 255 - 0.5) / STD),
        (Normalize([0.5], [0.25]), lambda x: x[0, ..., 0], lambda x: (x[0, ..., 0] / 255 - 0.5) / 0.25),
        (Normalize(127.5, 127.5), lambda x: x, lambda x: x / 127.5 - 1),
        (Normalize(0, 1, scale=False), lambda x: x, lambda x: x),
        (Normalize(0, 2, scale=True), lambda x: x, lambda x: x / 510),
        (Cast("float32"), lambda x: x, lambda x: x),
        (Cast(torch.float32, scale=True), lambda x: x, lambda x: x / 255),
    ],
)
def test_scaling_to_floats_agrees_with_arithmetic(library, transform, given, expected):
    images = noise(2, 5, 6, 3)
    got = run(library, transform, given(images))
    assert got.dtype == np.float32
    assert gap(got, expected(images)) < 1e-5


@on_each_library
def test_scaling_to_integers_rounds_and_never_wraps(library):
    floats = np.array([-0.5, 0, 0.299, 1, 1.5], np.float32)
    assert run(library, Cast(np.uint8, True), floats).tolist() == [0, 0, 76, 255, 255]
    assert run(library, Cast("int32", True), floats)[-1] > 2**31 - 256
    assert run(library, Cast(jnp.uint8, True), np.array([0, 257 * 9, 65535], np.uint16)).tolist() == [0, 9, 255]


def test_bfloat16_is_made_where_the_library_has_it():
    assert Cast(jnp.bfloat16)(torch.ones(2)).dtype == torch.bfloat16
    assert Normalize(0.5, 0.5)(Cast(torch.bfloat16)(jnp.ones(2))).dtype == jnp.bfloat16
    with pytest.raises(stoker.PipelineError, match="lacks that type"):
        Cast("bfloat16")(np.ones(2))


@on_each_library
def test_channels_come_first_in_memory_too(library):
    images = noise(2, 5, 6, 3)
    got = run(library, ChannelsFirst(), images)
    assert gap(got, images.transpose(0, 3, 1, 2)) == 0
    assert got.flags.c_contiguous
    assert gap(run(library, ChannelsFirst(), images[0]), images[0].transpose(2, 0, 1)) == 0
    assert gap(run(library, ChannelsFirst(), images[0, ..., 0]), images[:1, ..., 0]) == 0


@on_each_library
def test_one_hot_agrees_with_torch(library):
    for labels in (np.array(2), np.array([3, 0, 255], np.uint8), np.array([[1, 2], [299, 0]])):
        got = run(library, OneHot(300), labels)
        assert got.dtype == np.float32
        assert gap(got, torch.nn.functional.one_hot(torch.tensor(labels).long(), 300).numpy()) == 0


@on_each_library
@pytest.mark.parametrize("label", [-1, 4, 1.5])
def test_a_label_that_is_no_class_is_an_error(library, label):
    with pytest.raises(stoker.DataError, match=f"label {label}, but with num_classes=4"):
        run(library, OneHot(4), np.array([0, label]))


def mixed(library, transform, images, labels):
    return run(
        library, transform.batch, (images, labels), np.random.default_rng(0).random((len(images), transform.draws))
    )


@on_each_library
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.uint8, 0.501), (np.float32, 1e-4)])
def test_mixup_blends_images_in_the_shares_of_their_labels(library, dtype, tolerance):
    images = noise(6, 5, 7, 3).astype(dtype)
    got, labels = mixed(library, MixUp(num_classes=6), images, np.arange(6))
    assert (got.dtype, labels.dtype) == (dtype, np.float32)
    assert gap(got, np.einsum("ij,jhwc->ihwc", labels.astype(float), images)) <= tolerance
    own = np.diag(labels)
    assert len(set(own)) == 6
    assert gap(labels, np.diag(own) + np.roll(np.diag(1 - own), -1, axis=1)) < 1e-6


@pytest.mark.parametrize("alpha", [0.2, 1, 4])
def test_shares_follow_the_beta_distribution(alpha):
    sides = np.arange(8000, dtype=np.float32) % 2
    own = 1 - np.abs(mixed("numpy", MixUp(alpha), sides[:, None], sides)[1] - sides)
    assert own.mean() == pytest.approx(0.5, abs=0.02)
    assert own.var() == pytest.approx(1 / (8 * alpha + 4), rel=0.05)


@on_each_library
@pytest.mark.parametrize("shape", [(8, 20, 30, 3), (8, 20, 30)])
def test_cutmix_pastes_one_box_and_weighs_labels_by_its_area(library, shape):
    images = np.broadcast_to(np.arange(8, dtype=np.uint8), shape[::-1]).T.copy()
    got, labels = mixed(library, CutMix(num_classes=8), images, np.arange(8))
    assert gap(labels, [np.bincount(image.ravel(), minlength=8) / image.size for image in got]) < 1e-6
    assert len(set(np.diag(labels))) > 4
    for row, image in enumerate(got):
        pasted = np.atleast_3d(image == (row - 1) % 8)[..., 0]
        assert (pasted == np.outer(pasted.any(axis=1), pasted.any(axis=0))).all()
        assert np.count_nonzero(np.diff(pasted.any(axis=0))) <= 2


@pytest.mark.parametrize("kind", [MixUp, CutMix])
def test_one_hot_labels_and_a_column_of_classes_mix_as_classes_do(kind):
    images, classes = noise(4, 6, 7, 3), np.array([2, 0, 1, 2])
    expected = mixed("numpy", kind(num_classes=3), images, classes)
    np.testing.assert_equal(mixed("numpy", kind(), images, np.eye(3, dtype=np.float32)[classes]), expected)
    np.testing.assert_equal(mixed("numpy", kind(num_classes=3), images, classes[:, None]), expected)


@on_each_library
@pytest.mark.parametrize("kind", [MixUp, CutMix])
def test_padding_is_never_mixed_into_a_real_sample(library, kind):
    images, valid = noise(4, 16, 16, 3), np.array([True, True, True, False])
    images[3], images[:3] = 255, images[:3] // 2
    element = ({"image": images, "label": np.arange(4)}, valid)
    batch, flags = run(library, lambda given: kind(4, 4)(given, np.random.default_rng(0)), element)
    assert flags.tolist() == valid.tolist()
    assert batch["image"][:3].max() < 128
    assert not batch["label"][:3, 3].any()
    assert batch["label"][1, 0] > 0
