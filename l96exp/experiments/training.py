"""The steps after a model's first fit: validation, interval calibration, the refit on all rows, and the test."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from l96exp.arrays import Array
from l96exp.data.dataset import Dataset, SplitName
from l96exp.data.windows import Segment, concatenate_segments
from l96exp.evaluation.backtest import Backtest
from l96exp.evaluation.calibration import calibrate_intervals, compute_coverage
from l96exp.evaluation.evaluator import Evaluator
from l96exp.evaluation.importance import compute_importance
from l96exp.evaluation.learned_dynamics import evaluate_dynamics
from l96exp.evaluation.objective import Objective
from l96exp.evaluation.result import EvaluationResult
from l96exp.evaluation.scores import Scores, compute_scores
from l96exp.evaluation.window_curve import compute_window_curve
from l96exp.experiments.config import ExperimentConfig
from l96exp.fitting import refit_forecaster
from l96exp.forecaster import Forecaster
from l96exp.models import BUILT_IN
from l96exp.models.base import Curves
from l96exp.parallel import submit_to_thread

# Bounds channels² * window, to which the cost of the importance is proportional. Beyond it, a user must request it.
_MAX_IMPORTANCE_COST = 10_000
_MAX_SAMPLE_STEPS, _MAX_SAMPLE_VALUES = 1000, 20_000  # bound the stored trajectory
_REFIT_STATEMENT = (
    "The returned model was then refitted on all rows. The scores are those of the fit that had not seen the test rows."
)


@dataclass(frozen=True)
class TrainedModels:
    """The evaluated and the returned forecaster. For a simulation, which needs no refit, they are the same object."""

    evaluated: Forecaster  # has not seen the test rows
    refitted: Forecaster  # fitted to all rows


@dataclass(frozen=True)
class Training:
    """A fit to the training split, and the steps that follow it.

    Attributes:
        config: The model, the seed and the evaluation settings.
        dataset: The data.
        first_fit: The forecaster that was fitted to the training split.
        window: The requested `t_l`, or None if the model selects it.
        leads: The number of scored leads.
    """

    config: ExperimentConfig
    dataset: Dataset
    first_fit: Forecaster
    window: int | None
    leads: int

    @functools.cached_property
    def validation_backtest(self) -> Backtest:
        """The backtest of the validation split."""
        return self.build_backtest("validation")

    def build_backtest(self, split_name: SplitName) -> Backtest:
        """Return the backtest of a split, with a refit for each fold of rolling-origin validation."""
        stages = [(fold.first, self._refit(fold.training)) for fold in self.dataset.refits if fold.part == split_name]
        if not stages or stages[0][0] > 0:
            stages.insert(0, (0, self.first_fit))
        return Backtest(getattr(self.dataset, split_name), stages)

    def validate(self, evaluator: Evaluator, backtest: Backtest, curves: Curves, with_valid_time: bool) -> Scores:
        """Return the validation scores, with the objective. `curves` are the losses of the first fit."""
        scores = compute_scores(backtest, evaluator, self.config.seed, with_valid_time)
        _add_fit_metrics(scores, self.first_fit, curves, self.config.evaluation.objective)
        return scores

    def calibrate_and_refit(self, validation: Backtest) -> TrainedModels:
        """Calibrate the intervals on `validation`, and refit on all rows with intervals from both held-out splits."""
        test, dataset = self.build_backtest("test"), self.dataset
        evaluated = attach_intervals(test.forecaster, validation, dataset, self.leads)
        if dataset.all_rows is None:
            return TrainedModels(evaluated, evaluated)
        intervals = calibrate_intervals([validation, test], dataset, dataset.all_rows, self.leads)
        refitted = replace(self._refit(dataset.all_rows), bands=intervals, preprocessor=dataset.all_rows_preprocessor)
        return TrainedModels(evaluated, refitted)

    def run(
        self, validation: Evaluator, test: Evaluator, curves: Curves, on_models_ready: Callable[[TrainedModels], None]
    ) -> tuple[TrainedModels, EvaluationResult]:
        """Run all steps.

        Args:
            validation: The evaluator of the validation split.
            test: The evaluator of the test split.
            curves: The losses of the first fit.
            on_models_ready: Called with the models before the test, so that a failure in the test does not lose them.

        Returns:
            The models, and the test result with the validation metrics.
        """
        backtest = self.validation_backtest
        validation_scores = submit_to_thread(lambda: self.validate(validation, backtest, curves, with_valid_time=True))
        on_models_ready(models := self.calibrate_and_refit(backtest))
        result = evaluate_forecaster(models.evaluated, test, self.config.seed, self.config.evaluation.objective, curves)
        add_dynamics(result, models.refitted, self.dataset)
        if self._is_importance_reported():
            result.importance = compute_importance(backtest, validation.origins, self.leads)
        result.validation = validation_scores.result().metrics
        if models.refitted is not models.evaluated:
            result.statements.append(_REFIT_STATEMENT)
        return models, result

    def _is_importance_reported(self) -> bool:
        """Return whether some channel is only an input, and the importance is cheap to measure."""
        dataset = self.dataset
        is_cheap = (
            self.config.model.name in BUILT_IN and dataset.dimension**2 * self.first_fit.window <= _MAX_IMPORTANCE_COST
        )
        return is_cheap and len(dataset.targets) < dataset.dimension and not dataset.ring

    def _refit(self, rows: Segment) -> Forecaster:
        return refit_forecaster(self.first_fit, self.dataset, rows, self.window, self.leads, self.config.seed)


def attach_intervals(forecaster: Forecaster, validation: Backtest, dataset: Dataset, leads: int) -> Forecaster:
    """Return `forecaster` with intervals that are calibrated on `validation`, without reading a test row."""
    training_segment = next((fold.training for fold in dataset.refits if fold.part == "test"), None)
    if training_segment is None:
        training_segment = concatenate_segments(
            [dataset.reference, dataset.validation.slice_rows(dataset.validation.context)]
        )
    return replace(forecaster, bands=calibrate_intervals([validation], dataset, training_segment, leads))


def evaluate_forecaster(
    forecaster: Forecaster, evaluator: Evaluator, seed: int, objective: Objective, curves: Curves
) -> EvaluationResult:
    """Score a forecaster on the test split.

    Args:
        forecaster: A forecaster with prediction intervals.
        evaluator: The evaluator of the test split.
        seed: The seed of the sampled long rollout.
        objective: The objective, whose terms are added to the metrics.
        curves: The losses of the fit.

    Returns:
        The scores, with `coverage_90` and the model's diagnostics.
    """
    dataset, model = evaluator.dataset, forecaster.model
    backtest = Backtest(evaluator.segment, [(0, forecaster)])
    coverage = submit_to_thread(lambda: compute_coverage(backtest, dataset, evaluator.leads))
    scores = compute_scores(backtest, evaluator, seed)
    _add_fit_metrics(scores, forecaster, curves, objective)
    scores.metrics["coverage_90"] = coverage.result()
    if dataset.lyapunov:
        scores.metrics["lyapunov_exponent"] = dataset.lyapunov
    diagnostics = model.diagnose(forecaster.fitted, dataset, forecaster.window, forecaster.mean, forecaster.scale)
    result = EvaluationResult.from_scores(scores, evaluator)
    result.fit_tags = get_fit_tags(forecaster) | dict(diagnostics.statements)
    result.statements = [*diagnostics.statements.values(), *filter(None, [model.assumption])]
    result.curves, result.loss_axes, result.traces = curves, model.loss_axes, dict(diagnostics.traces)
    result.sample = _get_sampled_trajectory(backtest, scores, evaluator, seed)
    if model.has_window_curve:
        result.valid_steps_by_window = compute_window_curve(forecaster, dataset, scores.metrics["valid_steps"])
    return result


def add_dynamics(result: EvaluationResult, forecaster: Forecaster, dataset: Dataset) -> None:
    """Add any learned dynamics to `result`. A simulation's own exponent then becomes `true_lyapunov_exponent`."""
    if dynamics := evaluate_dynamics(forecaster, dataset):
        if "lyapunov_exponent" in result.metrics:
            result.metrics["true_lyapunov_exponent"] = result.metrics.pop("lyapunov_exponent")
        result.dynamics = dynamics
        result.metrics.update(dynamics.metrics)


def get_fit_tags(forecaster: Forecaster) -> dict[str, str]:
    """Return the string values of `Forecaster.get_fit_info`, which are logged as tags."""
    return {name: value for name, value in forecaster.get_fit_info().items() if isinstance(value, str)}


def _add_fit_metrics(scores: Scores, forecaster: Forecaster, curves: Curves, objective: Objective) -> None:
    """Add the numeric values of `Forecaster.get_fit_info`, and the objective."""
    fit_info = forecaster.get_fit_info()
    scores.metrics = {
        key: float(value) for key, value in fit_info.items() if not isinstance(value, str)
    } | scores.metrics
    if not all(math.isfinite(loss) for curve in curves.values() for _, loss in curve):
        scores.metrics["diverged"] = 1.0
        scores.notes.append("The training diverged: its loss was not finite.")
    scores.metrics |= objective.compute_metrics(scores.metrics)


def _get_sampled_trajectory(backtest: Backtest, scores: Scores, evaluator: Evaluator, seed: int) -> Array:
    """Return the start of the long rollout, or a new sample if the test split is too short for one."""
    steps = max(evaluator.leads, min(_MAX_SAMPLE_STEPS, _MAX_SAMPLE_VALUES // len(evaluator.targets)))
    if scores.rollout is not None:
        return scores.rollout[:steps]
    steps, rng = min(steps, evaluator.horizon), np.random.default_rng([seed, 1])
    return backtest.sample_trajectories(evaluator.origins[:1], steps, rng)[0][:, evaluator.targets]
