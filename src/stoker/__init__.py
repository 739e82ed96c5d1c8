"""Stoker keeps accelerators fed: it reads training data where it lies and hands batches to any framework."""

from stoker.dataset import Dataset
from stoker.errors import BudgetError, DataError, PipelineError, StateError, StokerError, StorageError, WorkerError
from stoker.formats.tfrecord.features import Fixed, Ragged, Raw, Steps
from stoker.loader import Loader
from stoker.runtime.ragged import RaggedArray
from stoker.runtime.run import Skipped
from stoker.sources.general import from_arrays, from_generator, from_sequence, list_files, mix
from stoker.sources.general import range as range
from stoker.sources.general import zip as zip
from stoker.sources.tfrecord import read_tfrecord, write_tfrecord

__version__ = "0.1.0"

# Without range and zip, so that `import *` leaves the built-in ones alone.
__all__ = [
    "BudgetError",
    "DataError",
    "Dataset",
    "Fixed",
    "Loader",
    "PipelineError",
    "Ragged",
    "RaggedArray",
    "Raw",
    "Skipped",
    "StateError",
    "Steps",
    "StokerError",
    "StorageError",
    "WorkerError",
    "from_arrays",
    "from_generator",
    "from_sequence",
    "list_files",
    "mix",
    "read_tfrecord",
    "write_tfrecord",
]
