"""Transforms of images and labels, to pass to `map`."""
