"""The initial models of the search: delay embeddings of the data, each with a vector field fitted by regression."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array
from l96exp.models.common.monomials import count_monomials
from l96exp.models.common.ridge import solve_ridge
from l96exp.models.state_space.growth import add_units
from l96exp.models.state_space.latent_model import LatentModel
from l96exp.models.state_space.training_data import TrainingData
from l96exp.models.state_space.vector_field import VectorField, evaluate_features

# Heuristic sets: the dimension, the degree, the ridge functions and, for an ODE, the model time
# that its delay window spans. Three is the lowest dimension of a chaotic ODE.
_ODE_STARTS = ((3, 2, 0, 3.0), (3, 1, 12, 4.0), (4, 1, 20, 2.0), (3, 1, 12, 2.0), (4, 1, 12, 4.0))
_MAP_STARTS = ((2, 2, 0), (1, 2, 0), (3, 1, 16))
_FORCED_START = (2, 1, 12, 1.5)  # before its two oscillator variables
_INPUT_LEADS = (0.5, 0.0, 1.0)  # an input that varies smoothly, is held after its row, or is held up to its row
_MIN_MAP_STEP = 0.6  # model time per row; a finer sampling resolves a flow
# Of a Runge–Kutta step. Without latent variables the coefficients are results, and must not absorb truncation error.
_MAX_STEP, _MAX_IDENTIFIABLE_STEP = 0.6, 0.2
_MAX_WINDOW_ROWS, _MIN_WINDOW_ROWS = 41, 4
_RIDGE = 1e-4  # per row; it bounds the coefficients of nearly collinear features
# The initial noise lets the filter track the data with a poor model. The process noise is this part of a step's change.
_RELATIVE_PROCESS_STD, _MAX_PROCESS_STD = 0.17, 0.05
_MIN_NOISE_VARIANCE, _MAX_NOISE_VARIANCE, _MAX_MAP_NOISE_VARIANCE = 1e-5, 0.3, 0.005
_ZERO_PADDING = 16  # resolves a spectral line's phase to 0.2 rad over the whole series
_LINE_NEIGHBORHOOD = 10  # frequency bins on each side
_MIN_LINE_RATIO = 12  # over the neighborhood's median; a bin of a flat spectrum exceeds it with probability 2⁻¹²


class _Start(NamedTuple):
    latents: Array  # (rows, latent variables)
    degree: int
    unit_count: int
    is_map: bool = False


def generate_initial_models(data: TrainingData, max_dimension: int, rng: np.random.Generator) -> Iterator[LatentModel]:
    """Yield the initial models with at most `max_dimension` variables, most promising first."""
    channel_count, leads = data.filled.shape[1], _INPUT_LEADS if data.is_input.any() else (0.0,)
    for start, lead in itertools.product(_list_starts(data, max_dimension - channel_count), leads):
        yield _build_model(start, lead, data, rng)


def _list_starts(data: TrainingData, max_latent_count: int) -> list[_Start]:
    signals, starts = data.filled[:, ~data.is_input], []
    signal_count, channel_count = signals.shape[1], data.filled.shape[1]

    def count_latents(dimension: int) -> int:
        """With many channels, a start of dimension 3 has no latent variable and one of dimension 4 has one."""
        return int(np.clip(max(dimension - channel_count, dimension - 3), 0, max_latent_count))

    def embed_flow(dimension: int, degree: int, unit_count: int, window_time: float) -> _Start:
        latents = _embed_principal_components(signals, count_latents(dimension), window_time / data.time_step)
        return _Start(latents, degree, unit_count)

    if 1 < channel_count < _ODE_STARTS[0][0]:
        starts.append(_Start(signals[:, :0], 2, 0))
    starts += itertools.starmap(embed_flow, _ODE_STARTS)
    if data.time_step >= _MIN_MAP_STEP:
        delays = signals[np.maximum(np.arange(len(signals))[:, None] - np.arange(1, 3), 0)].reshape(len(signals), -1)
        maps = [_Start(delays[:, : count_latents(size)], degree, units, True) for size, degree, units in _MAP_STARTS]
        starts[1:1] = maps
    if max_latent_count > 2 and signal_count == channel_count and (oscillator := _embed_oscillator(signals)).size:
        start = embed_flow(*_FORCED_START)
        starts.insert(2, start._replace(latents=np.hstack([start.latents, oscillator])))
    return starts


def _embed_principal_components(values: Array, latent_count: int, window: float) -> Array:
    """Return the leading components of a centered delay window (Broomhead and King 1986), apart from `values`."""
    radius, channel_count = max(_MIN_WINDOW_ROWS, window) / 2, values.shape[1]
    offsets = np.unique(np.linspace(-radius, radius, _MAX_WINDOW_ROWS).round().astype(int))
    delays = values[np.clip(np.arange(len(values))[:, None] + offsets, 0, len(values) - 1)].reshape(len(values), -1)
    components = np.linalg.svd(delays - delays.mean(axis=0), full_matrices=False)[0][:, : channel_count + latent_count]
    complement = np.linalg.svd(values.T @ components)[2][channel_count:]
    return components @ complement.T * np.sqrt(len(values))


def _embed_oscillator(values: Array) -> Array:
    """Return the cosine and the sine at the spectrum's peak if it is a line, as with periodic forcing, or no column."""
    row_count, radius = len(values), _LINE_NEIGHBORHOOD * _ZERO_PADDING
    spectrum = np.fft.rfft(values * np.hanning(row_count)[:, None], _ZERO_PADDING * row_count, axis=0)
    if len(powers := np.square(np.abs(spectrum)).sum(axis=1)) <= 2 * radius:
        return values[:, :0]
    peak = radius + int(np.argmax(powers[radius:-radius]))
    if powers[peak] < _MIN_LINE_RATIO * np.median(powers[peak - radius : peak + radius]):
        return values[:, :0]
    phases = 2 * np.pi * peak / (_ZERO_PADDING * row_count) * np.arange(row_count)
    return np.sqrt(2) * np.column_stack([np.cos(phases), np.sin(phases)])


def _build_model(start: _Start, input_lead: float, data: TrainingData, rng: np.random.Generator) -> LatentModel:
    states, latent_count = np.hstack([data.filled, start.latents]), start.latents.shape[1]
    n, time_step = states.shape[1], 1.0 if start.is_map else data.time_step
    max_step = _MAX_STEP if latent_count or start.unit_count else _MAX_IDENTIFIABLE_STEP
    substeps = 1 if start.is_map else int(np.ceil(time_step / max_step))
    weights = np.zeros((n, count_monomials(n, start.degree))), np.zeros((0, 1 + n))
    field = VectorField(*weights, start.degree, time_step, substeps, start.is_map)
    max_noise = _MAX_MAP_NOISE_VARIANCE if start.is_map else _MAX_NOISE_VARIANCE
    noise = np.clip(data.estimate_noise_variances(), _MIN_NOISE_VARIANCE, max_noise)
    model = LatentModel(field, np.ones(n), noise, np.pad(data.is_input, (0, latent_count)), states, input_lead)
    model = replace(model, states=model.align_inputs(states))
    # Delay coordinates are exact for a map. For a flow, regression on ridge functions fits the embedding's errors.
    if start.is_map:
        model = _regress_weights(add_units(model, start.unit_count, rng), data.is_gap)
    else:
        model = add_units(_regress_weights(model, data.is_gap), start.unit_count, rng)
    return model.scale_noise(min(_RELATIVE_PROCESS_STD * time_step, _MAX_PROCESS_STD) ** 2 / substeps, 1.0)


def _regress_weights(model: LatentModel, is_gap: Array) -> LatentModel:
    """Fit W to the differences of the states, by the trapezoidal rule for an ODE. Inputs get no dynamics."""
    field, is_used = model.field, ~(is_gap[1:] | is_gap[:-1])
    features = evaluate_features(model.states.T.copy(), field.monomial_index, field.unit_weights).T
    if not field.is_map:
        following = np.where(model.is_input, model.states[:-1], model.states[1:]).T.copy()
        features[:-1] = (features[:-1] + evaluate_features(following, field.monomial_index, field.unit_weights).T) / 2
    features, slopes = features[:-1][is_used], np.diff(model.states, axis=0)[is_used] / field.time_step
    weights = solve_ridge(features.T @ np.hstack([features, slopes * ~model.is_input]), _RIDGE * len(features))
    return replace(model, field=replace(field, weights=weights.T.copy()))
