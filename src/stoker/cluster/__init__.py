"""Clusters data that need not fit in memory."""

from stoker.cluster.kmeans import KMeans

__all__ = ["KMeans"]


def __dir__() -> list[str]:
    return __all__
