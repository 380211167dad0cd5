"""Fitting of `hidden_state`: propose coefficients, train the initializer, refine the coefficients, and validate."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from l96exp.arrays import Array
from l96exp.data.precision import FLOAT32_NOISE, estimate_noise_variance
from l96exp.errors import NoResultError
from l96exp.models.base import Task, TrainingCallback, compute_forecast_errors
from l96exp.models.hidden_state.estimator import StateEstimator
from l96exp.models.hidden_state.fitted import HiddenStateFit
from l96exp.models.hidden_state.initializer_training import SimulationDivergedError, train_initializer
from l96exp.models.hidden_state.moment_matching import match_moments
from l96exp.models.hidden_state.parameter_refinement import INITIAL_MODEL_ERROR_STD, refine_coefficients
from l96exp.models.hidden_state.restarts import RestartSearch
from l96exp.models.hidden_state.ring_model import DECORRELATION_TIME, RingModel
from l96exp.models.hidden_state.vector_field import TERMS

# These bound the cost of a fit.
_REFINEMENT_HISTORIES, _REFINEMENT_DECORRELATIONS = 32, 5  # their number, and their length in decorrelation times
_VALIDATION_FORECASTS = 16
_MAX_PROPOSALS = 4  # each needs its own initializer
# Empirical thresholds.
_MAX_VALIDATION_ERROR = 0.25  # the median error, one decorrelation time ahead, in standard deviations
_MAX_PREFERRED_COST = 15  # coefficients whose moments have a lower cost are tried before any restart


def fit_hidden_state(
    task: Task, seed: int, monitor: TrainingCallback, *, prior: str, restarts: int, train_steps: int
) -> HiddenStateFit:
    """Return the first proposal that forecasts the validation data. The result does not depend on `task.window`.

    Args:
        task: The standardized observations of a ring.
        seed: Seed of the search, of the initializer and of the choice of histories.
        monitor: Receives the loss curves.
        prior: As for `HiddenState`.
        restarts: As for `HiddenState`.
        train_steps: The initializer's optimizer steps.

    Raises:
        NoResultError: No proposal has a validation error below `_MAX_VALIDATION_ERROR`.
    """
    noise_std = max(float(np.sqrt(estimate_noise_variance(task.train))), FLOAT32_NOISE)
    time_step, ring_size = DECORRELATION_TIME / task.decorrelation_steps, task.ring or len(task.sites)
    ring, rng = (
        RingModel(np.zeros(len(TERMS)), task.sites, ring_size, time_step, noise_std),
        np.random.default_rng(seed),
    )
    training = task.training_segment
    longest_series = int(training.count_remaining_rows(training.find_origins(0, 1)).max())
    length = min(_REFINEMENT_DECORRELATIONS * task.decorrelation_steps + 1, longest_series // 2)
    proposals = itertools.islice(_propose_coefficients(task, ring, prior, restarts, seed, monitor), _MAX_PROPOSALS)
    for count, (coefficients, proposal_prior) in enumerate(proposals, start=1):
        model, initializer = replace(ring, coefficients=coefficients), None
        if len(task.sites) < ring_size:
            try:
                initializer = train_initializer(model, train_steps, rng, monitor)
            except SimulationDivergedError:
                continue
        histories = training.get_inputs(training.sample_origins(length, 0, _REFINEMENT_HISTORIES, rng), length)
        refinement = refine_coefficients(StateEstimator(model, initializer, INITIAL_MODEL_ERROR_STD), histories)
        fitted = HiddenStateFit(*refinement, proposal_prior)
        error = _compute_validation_error(fitted, task, 2 * length)
        monitor.report("proposals", count, count, val_loss=error)
        if error < _MAX_VALIDATION_ERROR:
            return fitted
    raise NoResultError(
        f"hidden_state did not converge: no equation that it found with restarts={restarts} and "
        f"train_steps={train_steps} has a validation error below {_MAX_VALIDATION_ERROR} standard deviations. "
        "Observe more sites, raise restarts or train_steps, or use model=delay_net."
    )


def _propose_coefficients(
    task: Task, ring: RingModel, prior: str, restarts: int, seed: int, monitor: TrainingCallback
) -> Iterator[tuple[Array, str]]:
    """Yield approximate coefficients, each with the prior under which it was found."""
    match = None if prior == "none" else match_moments(task.training_segment, ring, seed)
    if match and match[1] < _MAX_PREFERRED_COST:
        yield match[0], "energy"
        match = None
    search = RestartSearch(task.train, ring, prior, restarts, seed)
    for candidate in search.generate_candidates(monitor):
        yield search.refine_candidate(candidate), candidate.prior
    if match:
        yield match[0], "energy"


def _compute_validation_error(fitted: HiddenStateFit, task: Task, max_window: int) -> float:
    """The median error one decorrelation time ahead."""
    lead, validation = task.decorrelation_steps, task.validation_segment
    row_count = validation.count_remaining_rows(validation.find_origins(0, 0)).max()
    window = min(max_window, max(validation.context, row_count // 2))
    origins = validation.sample_origins(window, lead, _VALIDATION_FORECASTS, np.random.default_rng(0))
    forecasts = fitted.rollout(validation.get_inputs(origins, window), lead)
    return float(np.median(compute_forecast_errors(forecasts, validation.get_targets(origins, lead))[:, -1]))
