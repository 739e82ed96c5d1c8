"""Transforms of images and labels, to pass to `map`."""

from stoker.transforms.color import ColorJitter
from stoker.transforms.decode import DecodeImage
from stoker.transforms.mixing import CutMix, MixUp
from stoker.transforms.spatial import CenterCrop, RandomFlip, RandomResizedCrop, Resize
from stoker.transforms.values import Cast, ChannelsFirst, Normalize, OneHot

__all__ = [
    "Cast",
    "CenterCrop",
    "ChannelsFirst",
    "ColorJitter",
    "CutMix",
    "DecodeImage",
    "MixUp",
    "Normalize",
    "OneHot",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
]


def __dir__() -> list[str]:
    return __all__
