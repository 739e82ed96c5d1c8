"""Runs a pipeline: epochs, saved state and shutdown."""

from stoker.loader.loader import Loader

__all__ = ["Loader"]
