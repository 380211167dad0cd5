"""Adapters that run the default model and the peers on the tasks of `benchmarks.series`.

The tasks call a model through two functions, which an adapter replaces. The splits, the origins and the scores are
therefore defined only there.
"""

import contextlib
import functools
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

import numpy as np

from benchmarks import series
from benchmarks.harness import build_benchmark_config
from benchmarks.peers.tuning import TunedPeer, import_peer
from l96exp import Task
from l96exp.arrays import Array, subsample_evenly
from l96exp.evaluation.evaluator import Evaluator
from l96exp.evaluation.scores import compute_scores
from l96exp.experiments.training import Training
from l96exp.fitting import fit_forecaster, refit_forecaster
from l96exp.models.adapters.base import adapt_model
from l96exp.models.adapters.custom_class import CustomFit
from l96exp.models.base import TrainingCallback

_train_default = series.train
_WINDOW = 512  # or three of the longest cycle, as for our `linear`
_simulations: dict[str, Evaluator] = {}


@dataclass(frozen=True)
class BenchmarkConfig:
    """The limits of one group of tasks. Slow peers cannot forecast from every origin, so all use the same subset."""

    budget_seconds: float  # a peer's processor seconds for tuning on one series
    starts: int | None = None  # evenly spread; by default as many as the task has
    system_stride: int = 1  # of the dysts systems
    is_scored_by_valid_time: bool = False

    @property
    def subset(self) -> str:
        """A description of the subset."""
        return (
            f"{self.starts} starts"
            if self.starts
            else f"one system in {self.system_stride}"
            if self.system_stride > 1
            else "all"
        )


class DefaultForecaster:
    """l96exp's default model."""

    def __init__(self, config: BenchmarkConfig) -> None:
        self.config = config
        self.tuned_peers: list[TunedPeer] = []

    def get_processor_time(self) -> float:
        """Return the processor seconds."""
        return time.process_time()

    @contextlib.contextmanager
    def patch_tasks(self) -> Iterator[None]:
        """Make the tasks score this forecaster inside the block."""
        with mock.patch.object(series, "train", self.train):
            yield

    def train(self, **parameters: Any) -> Any:
        """As `l96exp.train`, for the subset of starts."""
        if not self.config.starts:
            return self._train(parameters)
        result = self._train(parameters | {"starts": self.config.starts})
        model = SimpleNamespace(
            window=result.model.window, rollout=functools.partial(self._predict_subset, result.model)
        )
        return SimpleNamespace(metrics=result.metrics, model=model)

    def _train(self, parameters: dict[str, Any]) -> Any:
        return _train_default(**parameters)

    def _predict_subset(self, model: Any, history: Array, steps: int) -> Array:
        """Forecast from the subset of origins. The other rows are masked, so that a mean skips them."""
        forecasts = np.ma.masked_array(np.zeros((len(history), steps, history.shape[2])), mask=True)
        origins = subsample_evenly(np.arange(len(history)), self.config.starts or len(history))
        forecasts[origins] = model.rollout(history[origins], steps)
        return forecasts


class PeerForecaster(DefaultForecaster):
    """Another library's forecaster, scored on its raw output."""

    def __init__(self, config: BenchmarkConfig, name: str, directory: Path) -> None:
        super().__init__(config)
        import_peer(name)
        self.name, self._directory, self._setup_seconds = name, directory, 0.0

    def get_processor_time(self) -> float:
        """Return the processor seconds, excluding simulation, reading and the baselines."""
        return time.process_time() - self._setup_seconds

    @contextlib.contextmanager
    def patch_tasks(self) -> Iterator[None]:
        with super().patch_tasks(), mock.patch.object(series, "forecast_series", self.forecast_series):
            yield

    def forecast_series(self, history: Array, horizon: int) -> Array:
        """Tune on the train file of the system, or else on `history`. Then fit to all of `history`."""
        tuning_series = _load_dysts_train_series(self._directory).get(history[:100].tobytes(), history)
        tuning_series, scaled = (
            ((values - values.mean()) / values.std())[:, None] for values in (tuning_series, history)
        )
        cut, window = round(0.65 * len(tuning_series)), len(history) // 4
        task = Task.from_arrays(
            tuning_series[:cut],
            tuning_series[cut - window :],
            window,
            leads=min(horizon, (len(tuning_series) - cut) // 3),
        )
        (model := TunedPeer(self.name, self.config.budget_seconds)).fit(task)
        self.tuned_peers.append(model)
        model.fit(Task.from_arrays(scaled, scaled, window, leads=task.leads))
        return history.mean() + history.std() * model.rollout(scaled[None], horizon)[0, :, 0]

    def _train(self, parameters: dict[str, Any]) -> Any:
        """The steps of `l96exp.train` that lead to the scores. A score that is not computed is NaN."""
        start_time, metrics = time.process_time(), defaultdict[str, float](lambda: np.nan)
        experiment = build_benchmark_config(**parameters)
        if not (evaluator := _simulations.get(str(parameters)) if "system" in parameters else None):
            evaluator = experiment.evaluation.build_evaluator(experiment.source.load_dataset(), "test")
            _simulations.update({str(parameters): evaluator} if "system" in parameters else {})
        dataset, leads, _ = evaluator.dataset, evaluator.leads, evaluator.baselines
        self._setup_seconds += time.process_time() - start_time
        if self.name == "mstl" and not dataset.cycles:
            return SimpleNamespace(metrics=metrics, model=SimpleNamespace(window=0))

        if by_valid_time := self.config.is_scored_by_valid_time:  # tune on forecasts that are long enough to fail
            leads = round(3 / (dataset.lyapunov * dataset.dt)) if dataset.lyapunov else 5 * leads
        if dataset.is_simulated or not by_valid_time:  # a long run would cost more than all the rest
            evaluator.long_run = None
        window = min(dataset.longest_window, max([_WINDOW, *(3 * cycle for cycle in dataset.cycles)]))
        fitted = fit_forecaster(
            dataset,
            adapt_model(TunedPeer(self.name, self.config.budget_seconds)),
            window,
            leads,
            experiment.seed,
            TrainingCallback(),
        )
        self.tuned_peers.append(tuned := cast(CustomFit, fitted.fitted).inner)
        fitted = replace(fitted, model=adapt_model(replace(tuned)))  # later fits keep the chosen settings
        if isinstance(parameters.get("data", ""), str | np.ndarray):
            backtest = Training(experiment, dataset, fitted, window, leads).build_backtest("test")
            metrics.update(compute_scores(backtest, evaluator, experiment.seed, by_valid_time).metrics)
        elif dataset.all_rows:  # a table, whose task scores the refitted model
            fitted = refit_forecaster(fitted, dataset, dataset.all_rows, window, leads, experiment.seed)
        return SimpleNamespace(metrics=metrics, model=fitted)


@functools.cache
def _load_dysts_train_series(directory: Path) -> dict[bytes, Array]:
    """Return each finite dysts train series, keyed by the first values of its test series."""
    by_prefix: dict[bytes, Array] = {}
    for points in (15, 100):
        train, test = (np.load(directory / "dysts2021" / f"{split}_{points}.npz") for split in ("train", "test"))
        with train, test:
            by_prefix |= {
                test[name][:100].tobytes(): train[name] for name in test.files if np.isfinite(train[name]).all()
            }
    return by_prefix
