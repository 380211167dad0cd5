"""Forecasts from the two predictors: recursive for the one-step network, and direct for the multi-step network."""

import numpy as np

from l96exp.arrays import Array
from l96exp.models.base import widen_feedback_bounds
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.models.common.rollout import roll_out
from l96exp.models.delay_net.network import advance_delays, run_network, saturate, unflatten_weights
from l96exp.models.delay_net.operations import NUMPY_OPERATIONS
from l96exp.models.delay_net.predictor import Predictor, build_covariates, compute_row_rms

# Estimated break-even points: TensorFlow's import against NumPy, and XLA's compilation, which is repeated per shape.
_MAX_NUMPY_ROWS, _MAX_NUMPY_STEPS, _MIN_XLA_STEPS = 700, 2000, 20_000
_OUT_OF_DISTRIBUTION_FACTOR = 3.0  # heuristic: times the largest feature RMS in the training data


def forecast_recursive(
    predictor: Predictor,
    grouping: ChannelGrouping,
    bounds: Array,
    history: Array,
    steps: int,
    rng: np.random.Generator | None,
) -> Array:
    """Roll out a one-step predictor to (origins, steps, channels), feeding back its mean, or with `rng` a sample."""
    origin_count, linear, delays = len(history), predictor.linear, grouping.embed_delays(history)
    shape = (steps, len(delays), grouping.group_size)
    noise = np.zeros(shape, np.float32) if rng is None else rng.standard_normal(shape, dtype=np.float32)
    layers = unflatten_weights(NUMPY_OPERATIONS, predictor.weights, predictor.layer_sizes)
    low, high = (grouping.group_rows(bound[:, None]) for bound in widen_feedback_bounds(history, bounds))
    constants = (
        (np.where(low < 0, low, -np.inf), np.where(high > 0, high, np.inf)),  # a constant channel has bounds of 0
        (grouping.index_neighbors(origin_count), grouping.encode_stencil_types(origin_count)),
        layers,
        (linear.centre, linear.offset, *linear.compute_projections(predictor.feature_count), predictor.decoder),
    )
    if len(delays) > _MAX_NUMPY_ROWS or steps > _MAX_NUMPY_STEPS:
        from l96exp.models.delay_net.graph_rollout import build_rollout_graph

        outputs = build_rollout_graph(len(layers), steps >= _MIN_XLA_STEPS)(delays, noise, *constants).numpy()
        return outputs.reshape(steps, origin_count, -1).transpose(1, 0, 2)

    def predict_row(_: Array, step: int) -> Array:
        nonlocal delays
        delays = advance_delays(NUMPY_OPERATIONS, delays, noise[step], grouping.group_size, *constants)
        return delays[:, : grouping.group_size].reshape(origin_count, 1, -1)

    return roll_out(predict_row, history[:, :0], steps)


def forecast_direct(
    predictor: Predictor, grouping: ChannelGrouping, history: Array, noise_levels: Array
) -> tuple[Array, Array]:
    """Return a multi-step predictor's forecast (origins, leads, channels), and which histories are in distribution."""
    whitened = predictor.linear.whiten(grouping.embed_delays(history))
    features = whitened[:, : predictor.feature_count]
    outputs = run_network(
        NUMPY_OPERATIONS,
        unflatten_weights(NUMPY_OPERATIONS, predictor.weights, predictor.layer_sizes),
        saturate(NUMPY_OPERATIONS, features),
        grouping.index_neighbors(len(history)),
        build_covariates(grouping, noise_levels, len(predictor.residual_scale)),
        grouping.group_count if predictor.has_shift else None,
    )
    forecast = predictor.linear.predict(whitened) + predictor.residual_scale[noise_levels] * (
        outputs @ predictor.decoder
    )
    max_rms = compute_row_rms(features).reshape(len(history), -1).max(axis=1)
    return grouping.ungroup_rows(forecast), max_rms <= _OUT_OF_DISTRIBUTION_FACTOR * predictor.max_feature_rms
