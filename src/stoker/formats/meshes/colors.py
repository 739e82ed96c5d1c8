"""Gives every format's colours one form: RGBA, from 0 to 1."""

from __future__ import annotations

import numpy as np

from stoker.runtime.ragged import Array


def rgba(channels: Array, full: int | None = None) -> Array:
    """From 3 or 4 columns, with NaN for what a row lacks. `full` is the brightest value, if the file says.

    Otherwise it is 255 if any value is above 1. Writers mix the scales, so alpha is judged apart.
    """
    colors = np.ones((len(channels), 4))
    colors[:, : channels.shape[1]] = channels
    brightest = full or (255 if (colors[:, :3] > 1).any() else 1)
    colors[:, :3] /= brightest
    if channels.shape[1] == 4:
        colors[:, 3] /= full or (255 if (colors[:, 3] > 1).any() else 1)
    colors[:, 3] = np.where(np.isnan(colors[:, 0]), np.nan, np.nan_to_num(colors[:, 3], nan=1))
    return colors
