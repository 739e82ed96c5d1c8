"""Transforms of images and labels, to pass to `map`."""

from stoker.transforms.spatial import CenterCrop, RandomFlip, RandomResizedCrop, Resize
from stoker.transforms.values import Cast, ChannelsFirst, Normalize, OneHot

__all__ = [
    "Cast",
    "CenterCrop",
    "ChannelsFirst",
    "Normalize",
    "OneHot",
    "RandomFlip",
    "RandomResizedCrop",
    "Resize",
]
