"""The search over the structure of a latent model: several starts, successive halving, and then greedy growth."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from l96exp.errors import NoResultError
from l96exp.models.base import TrainingCallback
from l96exp.models.state_space import growth
from l96exp.models.state_space.latent_model import MIN_OBSERVATION_VARIANCE, LatentModel
from l96exp.models.state_space.likelihood import FilterPass
from l96exp.models.state_space.optimizer import Optimizer, WorkCounter, find_free_parameters
from l96exp.models.state_space.starts import generate_initial_models
from l96exp.models.state_space.training_data import TrainingData

# Heuristic shares of the work budget: for all starts, for each survivor of a stage, and for each enlargement.
_START_SHARE, _STAGES, _GROWTH_SHARE = 0.2, ((3, 0.05), (1, 0.15)), 0.15
_START_STEP_COUNT = 10
# Heuristic bounds on the observation variance over its estimate from differences, which includes some signal.
_MIN_NOISE_FACTOR, _MAX_NOISE_FACTOR = 0.3, 1.5
_SHRINK_FACTORS = (1.0, 0.5, 0.2, 0.0)  # of the nonlinear terms, tried in turn while an initial filter diverges
_TOLERANCE, _STALL_STEP_COUNT = 2e-3, 3  # a decrease per value, 0.2% of the one-step error, within this many steps
_DIVERGED_LOSS = 3.0  # of a validation value: about that of an error of two standard deviations without a filter
_PROCESS_NOISE_REDUCTION = 0.01  # if the loss tolerates this factor, the model is exact
_EXACT_ERROR = 1e-5  # so it is below this one-step error, which is ten times the floor of the observation noise
_DIMENSION_PENALTY = 0.01  # heuristic, per value and variable: a redundant variable adds a spurious Lyapunov exponent
_MAX_PARAMETERS, _MAX_DEGREE, _MAX_SUBSTEPS = 420, 3, 4  # they bound the cost of a step to about 0.3 s
_ADDED_UNIT_COUNT = 8


class _Candidate(NamedTuple):
    score: float  # the training and the validation loss, the number of parameters (Akaike), and the dimension penalty
    validation_loss: float
    optimizer: Optimizer


class StructureSearch:
    """One search, which ends when no enlargement helps or when the work budget is spent.

    Args:
        data: The rows.
        work_budget: In seconds of `WorkCounter`.
        seed: The seed of the initial ridge functions and added variables.
        callback: Receives each candidate's losses.
    """

    def __init__(self, data: TrainingData, work_budget: float, seed: int, callback: TrainingCallback) -> None:
        self._data, self._budget, self._callback = data, work_budget, callback
        self._rng, self._work = np.random.default_rng(seed), WorkCounter()
        self._value_count = int((data.training.rows >= 0).sum() * (~data.is_input).sum())
        self._noise_estimates = np.maximum(data.estimate_noise_variances(), MIN_OBSERVATION_VARIANCE)
        self._min_noise = _MIN_NOISE_FACTOR * self._noise_estimates
        self._tolerance = max(1.0, _TOLERANCE * self._value_count)

    def select_model(self, max_dimension: int) -> LatentModel:
        """Return the best model with at most `max_dimension` variables.

        Raises:
            NoResultError: The filter diverges from every initial model.
        """
        candidates: list[_Candidate] = []
        for model in generate_initial_models(self._data, max_dimension, self._rng):
            if candidates and self._work.seconds > _START_SHARE * self._budget:
                break
            if optimizer := self._start_optimizer(model):
                for _ in range(_START_STEP_COUNT):
                    optimizer.take_fixed_gain_step(self._min_noise)
                candidates.append(self._score_candidate(optimizer))
        if not candidates:
            raise NoResultError("The Kalman filter of state_space diverges on these data. Choose another model.")
        for count, share in _STAGES:
            survivors = sorted(candidates, key=lambda candidate: candidate.score)[:count]
            candidates = [self._optimize(candidate.optimizer, share) for candidate in survivors]
        return self._grow_model(candidates[0], max_dimension)

    def refine_model(self, model: LatentModel) -> LatentModel | None:
        """Optimize `model` without changing its structure. Return None if its filter diverges."""
        optimizer = Optimizer(model, self._data.training, self._work)
        return self._optimize(optimizer, 1.0).optimizer.model if np.isfinite(optimizer.loss) else None

    def _start_optimizer(self, model: LatentModel) -> Optimizer | None:
        for factor in _SHRINK_FACTORS:
            field = replace(model.field, weights=model.field.weights.copy())
            field.weights[:, field.dimension + 1 :] *= factor
            if np.isfinite((optimizer := Optimizer(replace(model, field=field), self._data.training, self._work)).loss):
                return optimizer
        return None

    def _optimize(self, optimizer: Optimizer, share: float) -> _Candidate:
        """Take fixed-gain steps until they stall, and then exact ones, within `share` of the budget."""
        work_limit, decreases = min(self._budget, self._work.seconds + share * self._budget), list[float]()
        while self._work.seconds < work_limit:
            if len(decreases) < _STALL_STEP_COUNT or sum(decreases[-_STALL_STEP_COUNT:]) > self._tolerance:
                decreases.append(optimizer.take_fixed_gain_step(self._min_noise))
            elif optimizer.run_exact_round() < self._tolerance:
                break
        return self._score_candidate(optimizer)

    def _score_candidate(self, optimizer: Optimizer) -> _Candidate:
        self._work.add_passes(optimizer.model, self._data.validation)
        losses = np.fmin(FilterPass(optimizer.model, self._data.validation).losses, _DIVERGED_LOSS)
        mean_losses = {"train_loss": optimizer.loss / self._value_count, "val_loss": losses.sum() / max(1, len(losses))}
        self._callback.report("search", min(100, int(100 * self._work.seconds / self._budget)), 100, **mean_losses)
        penalty = find_free_parameters(optimizer.model).sum()
        penalty += _DIMENSION_PENALTY * self._value_count * optimizer.model.field.dimension
        return _Candidate(float(optimizer.loss + penalty + losses.sum()), float(losses.sum()), optimizer)

    def _grow_model(self, best: _Candidate, max_dimension: int) -> LatentModel:
        """Try the enlargements in turn. Each contains the best model so far, and so starts from its loss."""
        enlargements: list[Callable[[LatentModel], LatentModel]] = [
            functools.partial(growth.add_units, count=_ADDED_UNIT_COUNT, rng=self._rng),
            functools.partial(growth.add_variable, rng=self._rng),
            growth.raise_degree,
            growth.double_substeps,
        ]
        if not len(best.optimizer.model.field.unit_weights):  # a polynomial may be exact, so it stays one for longer
            enlargements = enlargements[2:] + enlargements[1::-1]
        failure_count = 0
        for enlarge in itertools.cycle(enlargements):
            if failure_count == len(enlargements) or self._work.seconds >= self._budget or self._is_exact(best):
                break
            failure_count, field = failure_count + 1, (model := enlarge(best.optimizer.model)).field
            sizes = field.dimension, field.parameters.size, field.degree, field.substeps
            limits = max_dimension, _MAX_PARAMETERS, _MAX_DEGREE, 1 if field.is_map else _MAX_SUBSTEPS
            if np.less_equal(sizes, limits).all() and (optimizer := self._start_optimizer(model)):
                candidate = self._optimize(optimizer, _GROWTH_SHARE)
                if candidate.score < best.score - self._tolerance and candidate.validation_loss <= best.validation_loss:
                    best, failure_count = candidate, 0
        return best.optimizer.model

    def _is_exact(self, candidate: _Candidate) -> bool:
        """Whether the model needs no process noise, and does not treat part of the signal as observation noise."""
        if candidate.optimizer.loss < np.log(_EXACT_ERROR) * self._value_count:
            return True
        if (candidate.optimizer.model.observation_variances > _MAX_NOISE_FACTOR * self._noise_estimates).any():
            return False
        model = candidate.optimizer.model.scale_noise(_PROCESS_NOISE_REDUCTION, 1.0)
        return Optimizer(model, self._data.training, self._work).loss - candidate.optimizer.loss < self._tolerance
