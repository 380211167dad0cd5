"""The evolutionary hyperparameter search at one problem size.

Candidates are scored by closed-loop forecasts, because the best one-step predictor is often unstable in a rollout.
"""

import contextlib
import functools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array
from l96exp.models.base import Task, compute_feedback_bounds
from l96exp.models.common.cross_validation import NO_FOLDS, Folds
from l96exp.models.common.exogenous import get_fold_future
from l96exp.models.kernel.examples import OriginPool, TrainingExamples
from l96exp.models.kernel.hyperparameters import KernelHyperparameters, SearchSpace
from l96exp.models.kernel.metric_learning import estimate_symmetry_centre, learn_metric
from l96exp.models.kernel.nystrom import NystromProblem
from l96exp.models.kernel.regressor import KernelRegressor

_MIN_EXAMPLES = 8
_PROBE_COUNT, _MAX_ENSEMBLE_SIZE = 200, 13  # cost limits: examples for metric learning, and regressors
_SEEDING_LAG_COUNT = 6  # at half a time scale apart, they span about half a period
# The remaining constants are heuristics that balance exploration against exploitation.
_SYMMETRY_INTERVAL, _METRIC_LEARNING_PROBABILITY = 20, 0.2  # how often a mutation is one of these estimates
_MUTATIONS_PER_PARENT_RANK = 12  # the mean rank of a parent falls by one in this many mutations
_MAX_ERROR_CORRELATION = 0.75  # trials whose errors correlate more are duplicates
_ENSEMBLE_SIZE_REWARD = 0.1  # in log error per log size
_METRIC_LEAKAGE_EXPONENT = 0.3  # a learned metric has seen the folds' rows, and is penalized by tolerance ** this


class ProblemSize(NamedTuple):
    """The numbers of examples and centres in a regression."""

    example_count: int
    centre_count: int


@dataclass(frozen=True)
class ProblemBuilder:
    """A factory of regression problems of one size on the training segment."""

    space: SearchSpace
    pool: OriginPool
    bounds: Array  # (2, channels) for feedback
    size: ProblemSize
    exogenous: tuple[int, ...] = ()  # with any, a block is one row, since it could not read the inputs within it

    @classmethod
    def from_task(cls, task: Task, space: SearchSpace, size: ProblemSize, rng: np.random.Generator) -> ProblemBuilder:
        """Sample the origins of the examples and centres."""
        offsets = np.minimum(np.arange(_SEEDING_LAG_COUNT) * space.time_scale / 2, space.window - 1)
        pool = OriginPool.sample(task.training_segment, 2 * size.example_count, rng)
        pool = pool.prioritize_centres(1 + np.unique(offsets.astype(int)), size.centre_count, rng)
        return cls(space, pool, compute_feedback_bounds(task.train, shared=task.ring is not None), size, task.exogenous)

    def build_problem(self, parameters: KernelHyperparameters, excluded_ranges: Array = NO_FOLDS) -> NystromProblem:
        """Build the problem for `parameters`. Raises LinAlgError if it has too few examples or is singular."""
        parameters = replace(parameters, block_size=1) if self.exogenous else parameters
        embedding, (example_count, centre_count) = self.space.build_embedding(parameters), self.size
        examples = self.pool.build_examples(embedding, example_count, parameters.jitter, parameters.upsampling_factor)
        if len(examples.origins) < _MIN_EXAMPLES:
            raise np.linalg.LinAlgError(f"Expected at least {_MIN_EXAMPLES} examples; got {len(examples.origins)}.")
        return NystromProblem.build(parameters, embedding, examples, centre_count, excluded_ranges)

    def build_probes(self, regressor: KernelRegressor) -> TrainingExamples:
        """Build a small set of examples on which to analyse `regressor`."""
        return self.pool.build_examples(regressor.embedding, _PROBE_COUNT)


@dataclass(frozen=True)
class Trial:
    """One candidate: its problem, its fit to all examples, and its cross-validation forecasts and error."""

    problem: NystromProblem
    regressor: KernelRegressor
    forecasts: Array  # (folds, origins, horizon, targets)
    error: float

    @property
    def parameters(self) -> KernelHyperparameters:
        """The candidate's hyperparameters."""
        return self.problem.parameters


@dataclass
class Population:
    """The trials at one problem size, sorted by error."""

    builder: ProblemBuilder
    folds: Folds
    trials: list[Trial] = field(default_factory=list)

    @functools.cached_property
    def target_folds(self) -> Folds:
        """The folds with the truth of the target channels only, as in the trials' forecasts."""
        targets = self.folds.targets
        return replace(self.folds, truth=self.folds.truth[..., targets], targets=np.arange(len(targets)))

    def add_trial(self, parameters: KernelHyperparameters, ridge_factors: tuple[float, ...] = (1,)) -> None:
        """Cross-validate a candidate with the best of `ridge_factors` * its ridge. A singular one is skipped."""
        trials: list[Trial] = []
        with contextlib.suppress(np.linalg.LinAlgError):
            problem = self.builder.build_problem(parameters, self.folds.excluded_ranges)
            for factor in ridge_factors:
                scaled = replace(
                    parameters, ridge=factor * parameters.ridge, fitc_weight=factor * parameters.fitc_weight
                )
                fold_regressor, regressor = problem.solve(scaled.ridge)
                forecasts = self._forecast_targets(fold_regressor)
                error = self.target_folds.compute_geometric_mean_error(forecasts)
                if parameters.metric is not None and self.folds.excluded_ranges.any():
                    error *= _compute_tolerance(error) ** _METRIC_LEAKAGE_EXPONENT
                trials.append(Trial(replace(problem, parameters=scaled), regressor, forecasts, error))
                if len(trials) > 1 and error > trials[-2].error:
                    break
        if trials:
            best = min(trials, key=lambda trial: trial.error)
            self.trials.append(replace(best, problem=best.problem.drop_folds()))
            self.trials.sort(key=lambda trial: trial.error)

    def evolve(self, mutation_count: int, rng: np.random.Generator) -> None:
        """Add `mutation_count` mutations of good trials, under increasing selection pressure."""
        builder = self.builder
        errors_with_learned_metric: set[float] = set()
        for index in range(mutation_count if self.trials else 0):
            mean_rank = 1 + (mutation_count - index) / _MUTATIONS_PER_PARENT_RANK
            parent = self.trials[min(int(rng.exponential(mean_rank)), len(self.trials) - 1)]
            with contextlib.suppress(np.linalg.LinAlgError):
                if builder.space.channel_count == 1 and index % _SYMMETRY_INTERVAL == 0:
                    child = self._add_symmetry(parent)
                elif rng.random() < _METRIC_LEARNING_PROBABILITY and parent.error not in errors_with_learned_metric:
                    errors_with_learned_metric.add(parent.error)
                    child = self._add_metric(parent.parameters, parent.regressor)
                else:
                    child = builder.space.mutate(parent.parameters, rng)
                    if child.metric is None and parent.parameters.metric is not None:
                        child = self._add_metric(child, builder.build_problem(child).fit_regressor())
                self.add_trial(child)

    def rank_trials(self) -> list[Trial]:
        """Return the trials by error, with near-duplicates of better trials after the other competitive ones.

        Mutation produces near-duplicates, and a median gains only from members with different errors.
        """
        competitive = self.trials[: self._count_competitive()]
        errors = np.nan_to_num([(trial.forecasts - self.target_folds.truth).ravel() for trial in competitive])
        errors = np.sign(errors) * np.sqrt(np.abs(errors))  # reduces the influence of outliers
        errors /= np.linalg.norm(errors, axis=1, keepdims=True) + 1e-300
        correlations, distinct = errors @ errors.T, [0]
        for index in range(1, len(competitive)):
            if correlations[index, distinct].max() < _MAX_ERROR_CORRELATION:
                distinct.append(index)
        return [self.trials[index] for index in dict.fromkeys([*distinct, *range(len(self.trials))])]

    def select_ensemble_size(self) -> int:
        """Return the number of top-ranked trials whose median has the lowest error, favouring larger ensembles."""
        members = self.rank_trials()[: min(_MAX_ENSEMBLE_SIZE, self._count_competitive())]
        forecasts = [trial.forecasts for trial in members]
        sizes = [size for size in range(1, len(forecasts) + 1) if size % 2 or size <= 4]
        errors = [self.target_folds.compute_geometric_mean_error(np.median(forecasts[:size], axis=0)) for size in sizes]
        return sizes[int(np.argmin(np.log(errors) - _ENSEMBLE_SIZE_REWARD * np.log(sizes)))]

    def compute_lead_error(self, lead_index: int) -> float:
        """Return the best trial's median error at one lead, in standard deviations."""
        return float(
            np.median(np.nan_to_num(self.target_folds.compute_errors(self.trials[0].forecasts)[:, lead_index], nan=1))
        )

    def compute_error(self, regressor: KernelRegressor) -> float:
        """Return the error of a regressor from another population. No fold may lie in the training segment."""
        return self.target_folds.compute_geometric_mean_error(self._forecast_targets(regressor))

    @functools.cached_property
    def _future(self) -> Array | None:
        return get_fold_future(self.folds, self.builder.exogenous)

    def _forecast_targets(self, regressor: KernelRegressor) -> Array:
        folds, exogenous = self.folds, self.builder.exogenous
        if self._future is not None:
            forecasts = regressor.forecast_with_inputs(folds.histories, self._future, exogenous, self.builder.bounds)
            return forecasts[..., folds.targets]
        return regressor.forecast_channels(folds.histories, folds.horizon, self.builder.bounds, folds.targets)

    def _count_competitive(self) -> int:
        best_error = self.trials[0].error
        return sum(trial.error <= best_error * _compute_tolerance(best_error) for trial in self.trials)

    def _add_metric(self, parameters: KernelHyperparameters, regressor: KernelRegressor) -> KernelHyperparameters:
        return replace(parameters, metric=learn_metric(regressor, self.builder.build_probes(regressor)))

    def _add_symmetry(self, parent: Trial) -> KernelHyperparameters:
        """Estimate the centre from an unconstrained regressor, since a symmetric one would return its own."""
        unconstrained = (trial for trial in (parent, *self.trials) if trial.parameters.symmetry_centre is None)
        regressor = next(unconstrained, parent).regressor
        centre = estimate_symmetry_centre(regressor, self.builder.build_probes(regressor))
        return replace(parent.parameters, symmetry_centre=centre)


def _compute_tolerance(error: float) -> float:
    """Return the factor within which errors tie. Large errors are mostly irreducible, so they vary less."""
    return float(np.clip(error**-0.25, 1.02, 2))
