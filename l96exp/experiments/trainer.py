"""The `train` workflow, and the interface through which tracking and progress displays observe it."""

import contextlib
import functools
import threading
from collections.abc import Callable, MutableMapping, Sequence
from dataclasses import dataclass

import pandas as pd

from l96exp.data.dataset import Dataset
from l96exp.evaluation.importance import compute_importance
from l96exp.evaluation.result import EvaluationResult
from l96exp.experiments.config import ExperimentConfig
from l96exp.experiments.optimal_share import compute_optimal_share, load_optimal_valid_steps
from l96exp.experiments.training import TrainedModels, Training
from l96exp.fitting import build_reference_task, fit_forecaster, require_window
from l96exp.forecaster import Forecaster
from l96exp.models.base import TrainingCallback
from l96exp.parallel import submit_to_thread


@dataclass(frozen=True)
class TrainingResult:
    """The trained models, their scores, and a function that measures the importance of each channel."""

    models: TrainedModels
    evaluation: EvaluationResult
    compute_importance: Callable[[], pd.DataFrame]


class TrainerCallback:
    """Hooks into a `Trainer`. They do nothing by default."""

    def observe_training(self, trainer: Trainer) -> contextlib.AbstractContextManager[None]:
        """Return a context around the training. On entry it may set `trainer.monitor.checkpoint`."""
        return contextlib.nullcontext()

    def on_step(self, stage: str, step: int, total: int, losses: dict[str, float]) -> None:
        """Handle the losses after `step` of the `total` steps of `stage`. Calls are serialized across threads."""

    def on_first_fit(self, trainer: Trainer, forecaster: Forecaster) -> None:
        """Handle the fit to the training split, which has no prediction intervals yet."""

    def on_models_ready(self, trainer: Trainer, models: TrainedModels) -> None:
        """Handle the calibrated models, before they are tested."""

    def on_training_end(self, trainer: Trainer, result: TrainingResult) -> None:
        """Handle the result."""


class Trainer:
    """Fits a model, calibrates its prediction intervals, and scores it on test data.

    Args:
        config: The data source, the model, the seed and the metrics.
        dataset: The data set of that source.
        window: The window `t_l`, or None for the model's default.
        cache: A cache of the entropies of true series, and of the optimal filter's valid time.

    Raises:
        UserError: If the data or the model do not allow the window.
    """

    def __init__(
        self,
        config: ExperimentConfig,
        dataset: Dataset,
        window: int | None,
        cache: MutableMapping[str, float] | None = None,
    ) -> None:
        self.config, self.dataset, self.window, self.monitor = config, dataset, window, TrainingCallback()
        self._cache = cache
        self.validation = config.evaluation.build_evaluator(dataset, "validation", cache)
        self.test = config.evaluation.build_evaluator(dataset, "test", cache)
        require_window(dataset, window or 1)
        config.model.require_suitable(build_reference_task(dataset, self.validation.leads, window or 1))

    def run(self, callbacks: Sequence[TrainerCallback] = ()) -> TrainingResult:
        """Train and evaluate. The baselines, noise floors and optimal filter are computed concurrently with the fit."""
        config, leads, lock = self.config, self.test.leads, threading.Lock()

        def notify_step(stage: str, step: int, total: int, losses: dict[str, float]) -> None:
            with lock:  # stages may train concurrently
                for callback in callbacks:
                    callback.on_step(stage, step, total, losses)

        def notify_models_ready(models: TrainedModels) -> None:
            for callback in callbacks:
                callback.on_models_ready(self, models)

        self.monitor.listener = notify_step
        with contextlib.ExitStack() as stack:
            for callback in callbacks:
                stack.enter_context(callback.observe_training(self))
            preparation = submit_to_thread(self._prepare_evaluators)
            optimal_steps = submit_to_thread(lambda: load_optimal_valid_steps(config, self._cache))
            forecaster = fit_forecaster(self.dataset, config.model, self.window, leads, config.seed, self.monitor)
            for callback in callbacks:
                callback.on_first_fit(self, forecaster)
            preparation.result()
            training = Training(config, self.dataset, forecaster, self.window, leads)
            models, evaluation = training.run(self.validation, self.test, self.monitor.curves, notify_models_ready)
            evaluation.metrics.update(compute_optimal_share(evaluation.metrics["valid_steps"], optimal_steps.result()))
            measure = functools.partial(
                compute_importance, training.validation_backtest, self.validation.origins, leads
            )
            result = TrainingResult(models, evaluation, measure)
            for callback in callbacks:
                callback.on_training_end(self, result)
        return result

    def _prepare_evaluators(self) -> None:
        self.validation.prepare()
        if not self.dataset.refits:  # both splits then have the same baselines
            self.test.baselines = self.validation.baselines
        self.test.prepare()
