"""The tolerances hold on every real image."""

import numpy as np
import pytest
from array_libraries import across_then_down, gap, on_each_library, run, torch_resized
from PIL import Image, ImageEnhance, ImageOps

from stoker.transforms import CenterCrop, ColorJitter, RandomFlip, RandomResizedCrop, Resize

BILINEAR, BICUBIC = Image.Resampling.BILINEAR, Image.Resampling.BICUBIC


@pytest.fixture(scope="module")
def pictures(samples):
    found = {}
    for path in sorted(samples.rglob("*")):
        if path.suffix.lower() in (".jpg", ".jpeg", ".png"):
            with Image.open(path) as picture:
                found[path.name] = picture.convert("RGBA").convert("RGB")
    assert found
    return found


@on_each_library
def test_real_images_resize_and_crop_as_pillow_and_torch_do(library, pictures):
    """JAX compiles anew for each size of image, so it gets one resize of each, and the others four."""
    crop = RandomResizedCrop(64)
    for (name, picture), draws in zip(
        pictures.items(), np.random.default_rng(0).random((99, crop.draws)), strict=False
    ):
        image = np.array(picture)
        top, left, height, width = crop.geometry(*image.shape[:2], draws)[:4]
        expected = picture.crop((left, top, left + width, top + height)).resize((64, 64), BILINEAR)
        assert gap(run(library, crop.sample, image, draws), expected) <= 1, name
        if library == "jax":
            continue
        assert gap(run(library, Resize((64, 64)), image), picture.resize((64, 64), BILINEAR)) <= 1, name
        cubic = run(library, Resize((64, 64), BICUBIC), image)
        assert gap(cubic, across_then_down(picture, 64, 64, BICUBIC)) <= 2, name
        plain = run(library, Resize((64, 64), antialias=False), image)
        assert gap(plain, torch_resized(image, (64, 64), antialias=False)) <= 1, name


@on_each_library
def test_real_images_flip_and_change_colour_as_in_pillow(library, pictures):
    enhancers = [ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color]
    for name, whole in pictures.items():
        image = CenterCrop(128)(whole)
        picture = Image.fromarray(image)
        assert gap(run(library, RandomFlip(1), image), ImageOps.mirror(picture)) == 0, name
        for place, enhancer in enumerate(enhancers):
            jitter = ColorJitter(*[0] * place, (1.4, 1.4))
            assert gap(run(library, jitter, image), enhancer(picture).enhance(1.4)) <= 1, name
