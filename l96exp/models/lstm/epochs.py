"""The epoch loop that both recipes share: checkpoints, stopping, and selection of the best epoch."""

import time
from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.errors import NoResultError
from l96exp.models.base import TrainingCallback

_CHECKPOINT_INTERVAL_SECONDS = 5.0  # bounds both the lost work and the time spent writing


@dataclass(frozen=True)
class TrainedWeights:
    """The weights of the epoch with the lowest validation loss, and how the training ended."""

    weights: Array  # (parameters,)
    width: int
    epochs: int
    kept_epoch: int
    stopped_by: str

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the size of the network and the outcome of its training."""
        return {
            "parameters": len(self.weights),
            "epochs_run": self.epochs,
            "kept_epoch": self.kept_epoch,
            "stopped_by": self.stopped_by,
        }


class EpochTrainer[Fit]:
    """A resumable training run. `state` holds all that a restart needs."""

    def __init__(self, weights: Array, width: int, epochs: int, minutes: float | None) -> None:
        self.width, self.epochs, self.timeout_seconds = width, epochs, 60 * (minutes or np.inf)
        self.state = {"best": weights, "losses": np.empty((0, 2)), "seconds": np.zeros(())}

    def run(self, callback: TrainingCallback) -> Fit:
        """Train until a stopping condition holds, from the callback's checkpoint if it has one.

        Raises:
            NoResultError: The validation loss was never finite.
        """
        if callback.checkpoint and (state := callback.checkpoint.load()):
            if self._can_resume(state):
                self.state = state
            else:
                callback.checkpoint = None  # it belongs to a longer run, and must not be overwritten
        epoch, saved_at = 0, time.monotonic()
        while True:
            for train_loss, val_loss in self.state["losses"][epoch:]:
                epoch += 1
                callback.report("lstm", epoch, self.epochs, train_loss=train_loss, val_loss=val_loss)
            if reason := self._get_stop_reason():
                break
            self.run_epoch()
            if callback.checkpoint and time.monotonic() - saved_at > _CHECKPOINT_INTERVAL_SECONDS:
                callback.checkpoint.save(self.state)
                saved_at = time.monotonic()
        losses = np.nan_to_num(self.state["losses"][:, 1], nan=np.inf, posinf=np.inf)
        if np.isinf(losses).all():
            raise NoResultError("The training diverged: its loss was never finite. Try another seed.")
        return self._build_fit(TrainedWeights(self.state["best"], self.width, epoch, int(losses.argmin()) + 1, reason))

    def run_epoch(self) -> None:
        """Train for one epoch, and keep the weights if their validation loss is the lowest so far."""
        started_at = time.monotonic()
        train_loss, validation_loss, weights = self._train_epoch(len(self.state["losses"]))
        if validation_loss < self.state["losses"][:, 1].min(initial=np.inf):
            self.state["best"] = weights
        self.state["losses"] = np.vstack([self.state["losses"], [train_loss, validation_loss]])
        self.state["seconds"] = self.state["seconds"] + (time.monotonic() - started_at)

    def _can_resume(self, state: dict[str, Array]) -> bool:
        """Return whether training within this run's limits could have reached `state`."""
        epochs = len(state["losses"])
        seconds_two_epochs_ago = state["seconds"] * (epochs - 2) / epochs
        return epochs <= self.epochs and seconds_two_epochs_ago < self.timeout_seconds

    def _get_stop_reason(self) -> str | None:
        losses = self.state["losses"][:, 1]
        if not np.isfinite(losses).all():
            return "non-finite loss"
        if len(losses) and self._should_stop_early(losses):
            return "stopping rule"
        if len(losses) >= self.epochs:
            return "epoch limit"
        return "time limit" if self.state["seconds"] >= self.timeout_seconds else None

    def _should_stop_early(self, validation_losses: Array) -> bool:
        return False

    def _train_epoch(self, epoch: int) -> tuple[float, float, Array]:
        """Return the epoch's training loss, and the validation loss and the weights after it."""
        raise NotImplementedError

    def _build_fit(self, trained: TrainedWeights) -> Fit:
        raise NotImplementedError
