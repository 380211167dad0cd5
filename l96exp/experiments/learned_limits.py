"""The optimal filter's results for measured data, from dynamics that are learned from them."""

from typing import Any

import numpy as np

from l96exp.assimilation.optimal_filter import ObservationModel
from l96exp.assimilation.standardized_system import StandardizedSystem
from l96exp.data.dataset import Dataset
from l96exp.data.precision import estimate_noise_variance
from l96exp.errors import NoResultError, UserError
from l96exp.experiments.limit_result import LimitResult
from l96exp.experiments.limits import LimitExperiment
from l96exp.fitting import build_reference_task, fit_forecaster
from l96exp.models.base import Model, TrainingCallback
from l96exp.models.dynamics import LearnedDynamics, compute_invariants, get_dynamics
from l96exp.models.hidden_state import HiddenState
from l96exp.models.state_space import StateSpace
from l96exp.models.state_space.screening import detect_determinism

# Heuristics that bound the cost of a ring that has no equation.
_MAX_RING_NOISE_STD, _RING_RESTARTS = 0.3, 128


def compute_learned_limit(dataset: Dataset, fitted: Any = None, seed: int = 0) -> LimitResult:
    """Run the optimal filter on the dynamics, and with the noise, that `state_space` or `hidden_state` learns.

    Args:
        dataset: Measured data, with their training split.
        fitted: A model that was fitted to them. If it has learned dynamics, nothing is fitted.
        seed: Seed of the fit and of the trajectories.

    Raises:
        NoResultError: No deterministic dynamics fit the data.
        UserError: The data have exogenous channels, or more channels than the model takes.
    """
    if dataset.exogenous_names:
        raise UserError(f"The optimal filter needs autonomous dynamics; got exogenous={dataset.exogenous_names[0]}.")
    dynamics = get_dynamics(fitted) or _learn_dynamics(dataset, seed)
    if (attractor := dynamics.get_attractor()) is None:
        raise _build_refusal(dataset, "the best equations leave forecast errors that observation noise cannot explain")
    system = StandardizedSystem.from_learned_model(attractor.model, attractor.states, seed)
    if system is None or (invariants := compute_invariants(dynamics)) is None:
        raise _build_refusal(dataset, "free runs of the learned equations leave the range of the data")
    exponent, indices = invariants.lyapunov_exponent, attractor.model.observed_indices
    step_duration = exponent.value if exponent.lower > 0 else 0.0
    experiment = LimitExperiment(system, step_duration, dataset.decorrelation_steps, len(system.scale), seed)
    return experiment.compute_limits([ObservationModel(indices, attractor.noise_stds / system.scale[indices])])[0]


def compute_limits_if_deterministic(dataset: Dataset, fitted: Any = None) -> list[LimitResult]:
    """Return `compute_learned_limit` for `build_limit_metrics`, or an empty list where it does not apply.

    Stochastic data are rejected in about 0.1 s. The optimal filter is scored on all channels, so a model's valid time
    is comparable only if all are targets.
    """
    if len(dataset.targets) < dataset.dimension:
        return []
    try:
        return [compute_learned_limit(dataset, fitted)]
    except NoResultError, UserError:
        return []


def _learn_dynamics(dataset: Dataset, seed: int) -> LearnedDynamics:
    model: Model = HiddenState(restarts=_RING_RESTARTS) if dataset.ring else StateSpace()
    model.require_suitable(task := build_reference_task(dataset, dataset.decorrelation_steps))
    if dataset.ring and (noise_std := np.sqrt(estimate_noise_variance(task.train))) > _MAX_RING_NOISE_STD:
        raise _build_refusal(dataset, f"the noise is {noise_std:.2f} standard deviations, above {_MAX_RING_NOISE_STD}")
    if not dataset.ring and not detect_determinism(task):
        raise _build_refusal(
            dataset, "local linear forecasts are no better than a global one, or there are too few rows"
        )
    forecaster = fit_forecaster(dataset, model, None, dataset.decorrelation_steps, seed, TrainingCallback())
    if (dynamics := get_dynamics(forecaster.fitted)) is None:
        raise _build_refusal(dataset, f"{model.name} found no equations")
    return dynamics


def _build_refusal(dataset: Dataset, cause: str) -> NoResultError:
    return NoResultError(
        f"No deterministic dynamics fit {dataset.name}, so it has no optimal filter: {cause}. "
        "For the window that a model needs, run search."
    )
