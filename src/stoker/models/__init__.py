"""Models as pipeline stages, on machines with little memory."""

from stoker.models.comparison import ShrinkReport
from stoker.models.pool import ModelPool
from stoker.models.predict import Predict
from stoker.models.shrinking import shrink

__all__ = ["ModelPool", "Predict", "ShrinkReport", "shrink"]


def __dir__() -> list[str]:
    return __all__
