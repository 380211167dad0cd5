"""From a task to a `StateSpaceFit`: the search, the calibration of the noise, and the test of the dynamics."""

from dataclasses import replace

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.models.base import Task, TrainingCallback
from l96exp.models.common.cross_validation import Folds
from l96exp.models.common.exogenous import get_fold_future
from l96exp.models.state_space.estimator import StateEstimator
from l96exp.models.state_space.fitted import StateSpaceFit
from l96exp.models.state_space.forecasting import simulate_ensemble
from l96exp.models.state_space.latent_model import LatentModel
from l96exp.models.state_space.likelihood import FilterPass
from l96exp.models.state_space.optimizer import compute_prior_precisions, find_free_parameters
from l96exp.models.state_space.screening import detect_determinism
from l96exp.models.state_space.selection import StructureSearch
from l96exp.models.state_space.sequences import AnalogueIndex
from l96exp.models.state_space.training_data import TrainingData, count_analogue_rows

_MAX_NIS = 16  # bounds an outlier's normalized innovation squared; it lowers the mean of normal errors by 0.01%
# Heuristic bounds for `_detect_attractor`. Times are in model time, and sizes in standard deviations of the data.
_RUN_COUNT, _RUN_TIME, _SPREAD_TIME = 32, 100, 3
_NEGLIGIBLE_SPREAD, _MAX_SPREAD = 0.01, 0.12
_MIN_SIGNAL_STD, _MAX_STD_RATIO, _MAX_VALIDATION_NIS = 0.5, 1.3, 3.0
# On ten noisy systems, the selected factor gave 3% to 110% more valid steps than 1. Stochastic data need 1.
_FORECAST_NOISE_FACTORS = (1.0, 0.1, 0.01)
_SELECTION_TIME, _SELECTION_ORIGINS, _HORIZON_DIVISOR = (
    60,
    48,
    3,
)  # ten periods; the last two bound the cost and overlap


def fit_state_space(
    task: Task, work_budget: float, max_dimension: int, seed: int, callback: TrainingCallback
) -> StateSpaceFit:
    """Search for the best latent model, within `work_budget` seconds of `WorkCounter`.

    Raises:
        UserError: The task has too few consecutive rows.
        NoResultError: The filter diverges from every initial model.
    """
    data = TrainingData.from_task(task)
    model = StructureSearch(data, work_budget, seed, callback).select_model(max_dimension)
    return _select_forecast_noise(_build_fit(model, data, task), task, data.time_step / data.stride)


def refit_state_space(fitted: StateSpaceFit, task: Task, work_budget: float, seed: int) -> StateSpaceFit:
    """Continue the optimization of `fitted` on the rows of `task`. Return `fitted` if its filter diverges on them."""
    data = TrainingData.from_task(task, fitted.estimator.library_stride)
    model = _scale_time_step(fitted.model, data.stride)
    analogues = fitted.estimator.analogue_index.find_nearest(data.training.emissions.transpose(2, 0, 1))[:, 0]
    states = np.resize(model.states, (len(data.filled), model.field.dimension))  # the filter overwrites them
    states[data.training.initial_rows] = model.states[analogues]
    search = StructureSearch(data, work_budget, seed, TrainingCallback())
    if (refined := search.refine_model(replace(model, states=states))) is None:
        return fitted
    return _replace_forecast_noise(_build_fit(refined, data, task), fitted.estimator.forecast_noise_factor)


def _select_forecast_noise(fitted: StateSpaceFit, task: Task, time_step: float) -> StateSpaceFit:
    """Scale the process noise by the error of long validation forecasts.

    The likelihood scores one step, at which excess process noise costs little. In a forecast it shortens the filter's
    memory of slow variables, and spreads the ensemble.
    """
    segment = task.validation_segment
    run_length = int(segment.count_remaining_rows(segment.find_origins(0, 1)).max())
    horizon = int(np.clip(_SELECTION_TIME / time_step, 1, max(1, run_length // _HORIZON_DIVISOR)))
    window = int(min(_SELECTION_TIME / time_step, max(1, segment.context, run_length // _HORIZON_DIVISOR)))
    folds = Folds.from_task(task, window, horizon, 0, _SELECTION_ORIGINS, use_held_out=True)
    future = get_fold_future(folds, task.exogenous)

    def compute_error(candidate: StateSpaceFit) -> float:
        forecasts = candidate.rollout(folds.histories[0], horizon, future=None if future is None else future[0])
        return folds.compute_geometric_mean_error(forecasts[None])

    return min((_replace_forecast_noise(fitted, factor) for factor in _FORECAST_NOISE_FACTORS), key=compute_error)


def _replace_forecast_noise(fitted: StateSpaceFit, factor: float) -> StateSpaceFit:
    return replace(fitted, estimator=replace(fitted.estimator, forecast_noise_factor=factor))


def _build_fit(model: LatentModel, data: TrainingData, task: Task) -> StateSpaceFit:
    result, length = FilterPass(model, data.training), count_analogue_rows(data.time_step)
    # Student's t fits a scale below the standard deviation. A common factor of all variances leaves the gain unchanged.
    factor = _compute_mean_nis(result)
    model = _fill_spin_up_states(result.update_states(), data, length).scale_noise(factor, factor)
    has_attractor = not data.is_input.any() and _detect_attractor(model, data, task)
    parameter_factor = _compute_parameter_factor(result)
    model = _add_parameter_noise(model, parameter_factor, len(result.losses))
    passes = result, FilterPass(model, data.validation)
    innovation_variance = max(_compute_mean_square(item.innovations, 1.0) for item in passes)
    model = _scale_time_step(model, 1 / data.stride)
    estimator = StateEstimator(model, data.filled, data.stride, length, innovation_variance)
    return StateSpaceFit(estimator, parameter_factor, has_attractor)


def _compute_mean_nis(result: FilterPass) -> float:
    return _compute_mean_square(result.normalized_innovations, np.sqrt(_MAX_NIS))


def _compute_mean_square(values: Array, bound: float) -> float:
    """An absolute value above `bound`, or NaN, counts as `bound`. The mean of no values is 0."""
    return float(np.square(np.fmin(np.abs(values), bound)).sum() / max(1, len(values)))


def _scale_time_step(model: LatentModel, factor: float) -> LatentModel:
    """Return the same ODE for rows that are `factor` times as far apart."""
    return replace(model, field=replace(model.field, time_step=factor * model.field.time_step)).scale_noise(factor, 1.0)


def _fill_spin_up_states(model: LatentModel, data: TrainingData, length: int) -> LatentModel:
    """Give each row without a filtered state the state of its analogue."""
    scored_rows = np.unique(data.training.rows[data.training.rows >= 0])
    other_rows, states = np.setdiff1d(np.arange(len(data.filled)), scored_rows), model.states.copy()
    queries = data.filled[np.minimum(other_rows[:, None] + np.arange(length), len(states) - 1)]
    states[other_rows] = states[AnalogueIndex(data.filled, scored_rows, length).find_nearest(queries)[:, 0]]
    return replace(model, states=states)


def _compute_parameter_factor(result: FilterPass) -> Array:
    """The Laplace approximation: the principal axes of the inverse Gauss–Newton matrix, times their lengths."""
    is_free, prior = find_free_parameters(result.model), compute_prior_precisions(result.model)
    precisions, axes = np.linalg.eigh((result.linearize_at_fixed_gain()[0] + np.diag(prior))[np.ix_(is_free, is_free)])
    factor = np.zeros((len(is_free), len(precisions)))
    factor[is_free] = axes / np.sqrt(np.maximum(precisions, prior.min()))
    return factor


def _add_parameter_noise(model: LatentModel, parameter_factor: Array, value_count: int) -> LatentModel:
    """Add process noise that stands for the error of θ, without which a long filter run becomes overconfident.

    k effective parameters add about r k / N to the variance of a fitted value. A random walk with variance q that is
    observed with variance r has the smoothing variance √(q r) / 2. Equating the two gives q = 4 r (k / N)².
    """
    prior_share = compute_prior_precisions(model) @ np.square(parameter_factor).sum(axis=1)
    ratio = (parameter_factor.shape[1] - prior_share) / value_count
    noise = model.observation_variances[~model.is_input[: model.channel_count]].min()
    return replace(model, process_variances=model.process_variances + 4 * noise * ratio**2 / model.field.substeps)


def _detect_attractor(model: LatentModel, data: TrainingData, task: Task) -> bool:
    """Whether the equations describe the data without their process noise.

    The filter must be calibrated on the validation rows, noise-free runs must vary as much as the signal, and process
    noise must hardly affect a short run. A seasonal series can pass these tests, so it must also beat a linear model
    unless that effect is negligible.
    """
    signal_std = np.sqrt(model.states[:, : model.channel_count].var(axis=0).mean())
    if signal_std < _MIN_SIGNAL_STD or _compute_mean_nis(FilterPass(model, data.validation)) > _MAX_VALIDATION_NIS:
        return False
    states = subsample_evenly(model.states, _RUN_COUNT)
    step_count, lead = (int(np.ceil(time / data.time_step)) for time in (_RUN_TIME, _SPREAD_TIME))
    runs = simulate_ensemble(model, states, np.zeros((step_count, *states.T.shape)))
    if not 1 / _MAX_STD_RATIO < np.sqrt(runs[:, step_count // 2 :].var(axis=1).mean()) / signal_std < _MAX_STD_RATIO:
        return False
    noisy_runs = simulate_ensemble(model, states, np.random.default_rng(0).normal(size=(lead, *states.T.shape)))
    spread = np.sqrt(np.median(np.square(noisy_runs - runs[:, :lead]).mean(axis=(1, 2))))
    return bool(spread < _NEGLIGIBLE_SPREAD or (spread < _MAX_SPREAD and detect_determinism(task)))
