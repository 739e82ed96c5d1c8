"""A Lightning callback that keeps the loader's state in checkpoints."""

from __future__ import annotations

import inspect
import warnings
from typing import Any

from stoker.errors import PipelineError
from stoker.interop.frameworks import changed, framework
from stoker.loader import steering
from stoker.loader.iterator import Progress
from stoker.loader.state import Place

__all__ = ["LoaderState"]

_Callback: Any = framework("lightning.pytorch", "LoaderState").Callback

# Only now, so that where both are absent the error names the extra that brings both.
from stoker.interop.torch import TorchDataset, torch  # noqa: E402

_KEY = "stoker"


class LoaderState(_Callback):  # type: ignore[misc]
    """Makes `trainer.fit(ckpt_path=)` go on from the batch after the checkpoint, at any world size.

    The training data must be `dataset.to_torch()`, alone or in a DataLoader with no workers.
    """

    def __init__(self) -> None:
        self._data: TorchDataset | None = None
        self._loaded: dict[str, Any] | None = None
        self._ended_an_epoch = False
        # Bookmarks: before the latest fetch, and before and after the latest training step.
        self._fetched = self._before = self._after = Progress(Place(0))

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if trainer.state.fn == "fit":
            self._loaded = checkpoint.get(_KEY)
            if self._loaded is None:
                warnings.warn("This checkpoint was saved without LoaderState, so data may repeat.", stacklevel=1)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.fit_loop.setup_data()  # If the resumed epoch is due new data, they would come too late for the state.
        self._ended_an_epoch = False
        data, loaded, self._loaded = self._attach(trainer), self._loaded, None
        if loaded:
            data.load_state_dict(loaded["states"])
            _align(trainer, data, loaded)
            iter(trainer.fit_loop._data_fetcher)  # Lightning has begun a pass already, from the wrong place.
        self._before = self._after = Progress(data._start)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if self._ended_an_epoch and trainer.reload_dataloaders_every_n_epochs:
            self._attach(trainer).set_epoch(self._after.start.epoch)  # New data would start at epoch 0.

    def _attach(self, trainer: Any) -> TorchDataset:
        given = trainer.train_dataloader
        data = given.dataset if isinstance(given, torch.utils.data.DataLoader) else given
        if not isinstance(data, TorchDataset):
            raise PipelineError(
                f"LoaderState needs the training data to be one dataset.to_torch(), but it is a {type(data).__name__}. "
                "Combine several datasets with stoker.zip or stoker.mix."
            )
        if getattr(given, "num_workers", 0):
            raise PipelineError(
                "LoaderState cannot tell how far a DataLoader's workers have read ahead. Pass num_workers=0: the "
                "pipeline runs in parallel by itself."
            )
        size = getattr(given, "batch_size", None) or 1

        def before_each(count: int) -> None:
            if count % size == 0:
                self._fetched = steering.bookmark(data.loader)

        self._data, data._before_each = data, before_each
        return data

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._before = self._after
        self._note(trainer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._note(trainer)  # A step that takes `dataloader_iter` fetches for itself.

    def _note(self, trainer: Any) -> None:
        assert self._data is not None
        if trainer.is_last_batch:
            self._after = Progress(Place(self._data._start.epoch + 1))
        elif _is_ahead(trainer):
            self._after = self._fetched
        else:
            self._after = steering.bookmark(self._data.loader)

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        assert self._data is not None
        self._ended_an_epoch = True
        if steering.bookmark(self._data.loader).finished and self._after.delivery:  # It ended sooner than expected.
            self._after = Progress(Place(self._after.start.epoch + 1))
        if self._after.delivery is None:
            # Lightning stops by counting, and the loader does not take a pass of one batch for an epoch.
            steering.move(self._data.loader, self._after.start)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._data is None:
            return
        steps = trainer.fit_loop.epoch_loop.batch_progress.current
        state = steering.state_at(self._data.loader, self._after if steps.processed == steps.ready else self._before)
        states = [state] * trainer.world_size
        if trainer.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_gather_object(states, state)
        checkpoint[_KEY] = {"states": states, "length": steering.length_or_none(self._data.loader)}
        # Lightning keeps a state too, and loads it first. That one is rank 0's, and may be a batch ahead.
        own = checkpoint["loops"]["fit_loop"]["state_dict"]
        if own.get("combined_loader"):
            own["combined_loader"] = [states]


def _is_ahead(trainer: Any) -> bool:
    """With no length, Lightning reads one batch ahead, unless the step fetches for itself."""
    batches = getattr(trainer.fit_loop._data_fetcher, "batches", None)
    if (
        batches is None
        and "dataloader_iter" not in inspect.signature(trainer.lightning_module.training_step).parameters
    ):
        raise changed("Lightning", "LoaderState", "it cannot tell how far the trainer has read ahead")
    return bool(batches)


def _align(trainer: Any, data: TorchDataset, loaded: dict[str, Any]) -> None:
    """Lightning ends an epoch by its own count of batches, which must agree with what the loader has left."""
    progress, batches = trainer.fit_loop.epoch_loop.batch_progress, trainer.num_training_batches
    at_epoch_end = trainer.fit_loop.restarted_on_epoch_end and progress.current.completed == progress.current.processed
    if at_epoch_end and progress.is_last_batch:
        progress.reset_on_run()  # Under max_steps it keeps the last epoch's count, and would end this one at once.
    length = steering.length_or_none(data.loader)
    if length is None or (length, trainer.world_size) == (loaded["length"], len(loaded["states"])):
        return
    if steering.next_place(data.loader).cursor is None:
        if progress.is_last_batch:
            progress.current.increment_by(batches - progress.current.processed)
    elif batches == len(trainer.train_dataloader):  # Or else limit_train_batches ends the epoch.
        size = getattr(trainer.train_dataloader, "batch_size", None) or 1
        left = -(-steering.elements_left(data.loader, loaded["states"]) // size)
        progress.current.increment_by(max(batches - left, 0) - progress.current.processed)
