"""Resizing, cropping and flipping agree with Pillow and torch, and boxes and masks follow the image."""

import itertools

import numpy as np
import pytest
import torch
from array_libraries import across_then_down, gap, noise, on_each_library, run, torch_resized
from PIL import Image

import stoker
from stoker.transforms import CenterCrop, RandomFlip, RandomResizedCrop, Resize


def sizes(library):
    """JAX compiles anew for each, so it gets only the one that both shrinks and grows."""
    return [(30, 71)] if library == "jax" else [(11, 17), (30, 71), (50, 53)]


def uniform(transform, count, seed=0):
    return np.random.default_rng(seed).random((count, transform.draws))


@on_each_library
@pytest.mark.parametrize(("name", "tolerance"), [("bilinear", 1), ("bicubic", 2)])
def test_resizing_agrees_with_pillow(library, name, tolerance):
    image = noise(37, 53, 3)
    for height, width in sizes(library):
        expected = across_then_down(Image.fromarray(image), width, height, Image.Resampling[name.upper()])
        got = run(library, Resize((height, width), name), image)
        assert got.dtype == np.uint8
        assert gap(got, expected) <= tolerance


@on_each_library
@pytest.mark.parametrize("antialias", [True, False])
@pytest.mark.parametrize("name", ["bilinear", "bicubic"])
def test_resizing_floats_agrees_with_torch(library, name, antialias):
    image = noise(37, 53, 3).astype(np.float32) / 255
    for size in sizes(library):
        got = run(library, Resize(size, name, antialias=antialias), image)
        assert got.dtype == np.float32
        assert gap(got, torch_resized(image, size, name, antialias)) < 1e-5


@on_each_library
def test_resizing_bytes_without_antialiasing_agrees_with_torch(library):
    image = noise(37, 53, 3)
    for size in sizes(library):
        assert gap(run(library, Resize(size, antialias=False), image), torch_resized(image, size, antialias=False)) <= 1


@on_each_library
def test_nearest_takes_the_pixel_under_each_centre(library):
    image = noise(37, 53, 3)
    expected = Image.fromarray(image).resize((17, 11), Image.Resampling.NEAREST)
    assert gap(run(library, Resize((11, 17), Image.Resampling.NEAREST), image), expected) == 0


@pytest.mark.parametrize("shape", [(20, 30), (20, 30, 1), (20, 30, 2), (20, 30, 4), (20, 30, 13), (1, 1, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.float16, np.float64])
def test_any_channels_and_type_are_kept(shape, dtype):
    image = noise(*shape).astype(dtype)
    got = Resize((9, 41))(image)
    assert (got.shape, got.dtype) == ((9, 41, *shape[2:]), dtype)
    assert gap(np.atleast_3d(got), torch_resized(np.atleast_3d(image).astype(float), (9, 41))) < 0.6


def test_a_nan_reaches_only_the_pixels_whose_filter_covers_it():
    depth = np.ones((40, 40), np.float32)
    depth[20, 20] = np.nan
    assert np.argwhere(np.isnan(Resize(10)(depth))).tolist() == [[4, 4], [4, 5], [5, 4], [5, 5]]


@pytest.mark.parametrize(
    ("shape", "max_size", "expected"),
    [((30, 50), None, (20, 33)), ((50, 30), None, (33, 20)), ((30, 90), 40, (13, 40)), ((1, 900), 40, (1, 40))],
)
def test_one_number_is_the_shorter_side(shape, max_size, expected):
    assert Resize(20, max_size=max_size)(noise(*shape, 3)).shape == (*expected, 3)


@on_each_library
@pytest.mark.parametrize(
    ("size", "box"),
    [(4, (3, 2, 7, 6)), ((6, 7), (2, 2, 9, 8)), ((12, 13), (-1, -1, 12, 11)), ((3, 14), (-2, 3, 12, 6))],
)
def test_a_centre_crop_rounds_and_pads_as_torchvision_does(library, size, box):
    image = noise(9, 10, 3)
    assert gap(run(library, CenterCrop(size), image), Image.fromarray(image).crop(box)) == 0


@on_each_library
@pytest.mark.parametrize(("direction", "axis"), [("horizontal", 1), ("vertical", 0)])
@pytest.mark.parametrize("shape", [(4, 5, 6, 3), (4, 5, 6)])
def test_each_sample_is_flipped_by_its_own_draw(library, direction, axis, shape):
    images = noise(*shape)
    got = run(library, RandomFlip(0.3, direction=direction).batch, images, [[0.1], [0.3], [0.9], [0.29]])
    assert gap(got, [np.flip(images[0], axis), images[1], images[2], np.flip(images[3], axis)]) == 0


@on_each_library
def test_a_random_crop_is_pillows_crop_and_then_its_resize(library):
    images, crop = noise(6, 40, 56, 3), RandomResizedCrop((16, 24))
    draws = uniform(crop, 6)
    for image, row, got in zip(images, draws, run(library, crop.batch, images, draws), strict=True):
        top, left, height, width = crop.geometry(40, 56, row)[:4]
        piece = Image.fromarray(image).crop((left, top, left + width, top + height))
        assert gap(got, piece.resize((24, 16), Image.Resampling.BILINEAR)) <= 1


def test_random_boxes_are_spread_evenly_over_scale_log_ratio_and_place():
    crop = RandomResizedCrop(8, scale=(0.1, 0.4), ratio=(0.5, 2))
    top, left, height, width = np.array([crop.geometry(900, 1000, row)[:4] for row in uniform(crop, 4000)]).T
    shares = [(height * width / 9e5 - 0.1) / 0.3, (np.log2(width / height) + 1) / 2, top / (900 - height)]
    shares.append(left / (1000 - width))
    quantiles = np.linspace(0, 1, 11)
    assert gap(np.quantile(shares, quantiles, axis=1).T, [quantiles] * 4) < 0.03
    assert gap(np.corrcoef(shares), np.eye(4)) < 0.06


@pytest.mark.parametrize(("shape", "box"), [((30, 900), (0, 430, 30, 40)), ((900, 30), (430, 0, 40, 30))])
def test_where_no_random_box_fits_the_middle_is_taken(shape, box):
    crop = RandomResizedCrop(8, scale=(0.5, 1))
    assert crop.geometry(*shape, uniform(crop, 1)[0])[:4] == box


def scene(count=5):
    """A white rectangle in each image, with its box and its mask."""
    boxes = np.array([[[12 + row, 8, 40, 30 - row]] for row in range(count)])
    masks = np.zeros((count, 40, 56), np.int32)
    for mask, [[x1, y1, x2, y2]] in zip(masks, boxes, strict=True):
        mask[y1:y2, x1:x2] = 7
    return {"image": np.stack([(masks > 0) * np.uint8(255)] * 3, -1), "boxes": boxes, "mask": masks}


def extent(area):
    rows, columns = np.nonzero(area)
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


FOLLOWED = {"boxes": "boxes", "masks": "mask"}
MOVERS = [
    Resize((30, 80), **FOLLOWED),
    CenterCrop((16, 70), **FOLLOWED),
    RandomResizedCrop(32, scale=(0.3, 0.6), **FOLLOWED),
    RandomFlip(**FOLLOWED),
    RandomFlip(direction="vertical", **FOLLOWED),
]


@pytest.mark.parametrize(
    ("library", "transform"), [*itertools.product(("numpy", "torch"), MOVERS), ("jax", MOVERS[1]), ("jax", MOVERS[2])]
)
def test_boxes_and_masks_follow_the_image(library, transform):
    got = run(library, transform.batch, scene(), uniform(transform, 5))
    assert (got["boxes"].dtype, got["mask"].dtype) == (np.float32, np.int32)
    assert set(np.unique(got["mask"])) == {0, 7}
    for image, [box], mask in zip(got["image"], got["boxes"], got["mask"], strict=True):
        assert gap(box, extent(mask)) <= 0.501
        assert gap(box, extent(image[..., 0] > 127)) <= 1


@pytest.mark.parametrize("transform", MOVERS, ids=lambda transform: transform.name)
def test_a_sample_alone_comes_out_as_it_does_in_a_batch(transform):
    batch, draws = scene(), uniform(transform, 5)
    together = transform.batch(batch, draws)
    for row in range(5):
        alone = transform.sample({name: values[row] for name, values in batch.items()}, draws[row])
        np.testing.assert_equal(alone, {name: values[row] for name, values in together.items()})


def test_a_box_outside_the_crop_keeps_its_place_and_has_no_area():
    _, boxes = CenterCrop(4, boxes=1)((noise(10, 10, 3), [[0, 0, 2, 2], [2, 4, 5, 9]]))
    assert boxes.tolist() == [[0, 0, 0, 0], [0, 1, 2, 4]]


def test_a_sample_may_have_no_boxes_and_no_masks():
    _, boxes, masks = Resize(5, boxes=1, masks=2)((noise(10, 10, 3), [], np.zeros((0, 10, 10), bool)))
    assert (boxes.shape, masks.shape) == ((0, 4), (0, 5, 5))


def test_boxes_may_differ_in_number_within_a_batch():
    boxes = stoker.RaggedArray([[0, 0, 1, 1], [1, 2, 3, 4], [2, 0, 8, 1]], [0, 1, 1, 3])
    flip, draws = RandomFlip(boxes=1), np.array([[0.9], [0.9], [0.1]])
    expected = [[[0, 0, 1, 1]], [], [[5, 2, 7, 4], [0, 0, 6, 1]]]
    assert flip.batch((noise(3, 6, 8, 3), boxes), draws)[1].tolist() == expected
    assert [each.tolist() for each in flip.batch((noise(3, 6, 8, 3), list(boxes)), draws)[1]] == expected


def test_ragged_boxes_still_batch_as_ragged_after_a_transform():
    boxes = stoker.RaggedArray([[0, 0, 1, 1], [1, 2, 3, 4], [2, 0, 8, 1]], [0, 1, 3])
    batch = stoker.from_arrays((noise(2, 6, 8, 3), boxes)).map(RandomFlip(1, boxes=1)).batch(2).peek()
    assert batch[1].tolist() == [[[7, 0, 8, 1]], [[5, 2, 7, 4], [0, 0, 6, 1]]]


@on_each_library
def test_instance_masks_have_their_count_first(library):
    masks = noise(5, 6, 8) > 127
    got = run(library, RandomFlip(1, key=0, masks=1), (noise(6, 8, 3), masks))[1]
    np.testing.assert_array_equal(got, masks[:, :, ::-1], strict=True)


def test_a_palette_mask_keeps_its_classes_and_a_palette_image_gets_its_colours():
    picture = Image.fromarray(noise(6, 8, 3)).quantize(5)
    got = RandomFlip(1, masks=["a", "b"])({"image": picture, "a": picture, "b": np.eye(6, 8)})
    assert gap(got["image"], np.fliplr(picture.convert("RGB"))) == 0
    assert gap(got["a"], np.fliplr(picture)) == 0
    assert gap(got["b"], np.fliplr(np.eye(6, 8))) == 0


def test_a_batch_of_images_of_several_sizes_is_resized_into_one_array():
    images = [noise(9, 12, 3), noise(20, 7, 3)]
    batch = stoker.from_sequence(images).batch(2, collate_fn=list).map(Resize((5, 6))).peek()
    assert gap(batch, [torch_resized(image, (5, 6)) for image in images]) < 0.6


def test_a_result_never_shares_the_memory_of_its_input():
    image = noise(8, 8, 3)
    for transform in (RandomFlip(0), CenterCrop(8), Resize(8)):
        assert not np.shares_memory(transform(image), image)
        assert transform(tensor := torch.tensor(image)).data_ptr() != tensor.data_ptr()
