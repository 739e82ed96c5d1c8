"""A user's program, for mypy alone. Under --strict an `ignore` that hides no error is itself an error."""

from typing import Any, assert_type

import stoker
from stoker import _native
from stoker.models import Predict

batches = stoker.read_tfrecord("train-*", {"x": stoker.Raw("float64", (377,))}).shuffle().batch(8)
assert_type(batches, stoker.Dataset)
with batches.loader(memory="1GB") as loader:
    assert_type(loader, stoker.Loader)
    assert_type(loader.state_dict(), dict[str, Any])
    assert_type(loader.report().input_bound, bool | None)

# Names that are imported on first use.
assert_type(stoker.transforms.Resize(8), stoker.transforms.Resize)
assert_type(stoker.cluster.KMeans(8).fit(batches), stoker.cluster.KMeans)
assert_type(stoker.models.Predict("model.onnx"), Predict)
assert_type(next(iter(stoker.watch([1]))), int)
assert_type(stoker.read_image_folder("train").classes[0], str)

batches.batch("8")  # type: ignore[arg-type]
stoker.transforms.RandomFlip(chance=0.5)  # type: ignore[call-arg]
stoker.cluster.KMeans("8")  # type: ignore[arg-type]
print(stoker.no_such_name)  # type: ignore[attr-defined]
print(_native.no_such_name)  # type: ignore[attr-defined]
