"""A linear forecast from whitened delays, plus a network that predicts its residual."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solve_triangular

from l96exp.arrays import Array
from l96exp.data.windows import Segment
from l96exp.models.base import Task
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.models.common.whitening import MAX_LINEAR_EXAMPLES, WhitenedRegression
from l96exp.models.delay_net.examples import JITTER_SIGNS, LossCallback, NetworkExamples
from l96exp.models.delay_net.network import saturate
from l96exp.models.delay_net.network_config import NetworkConfig, count_features
from l96exp.models.delay_net.noise import NoiseFilter
from l96exp.models.delay_net.operations import NUMPY_OPERATIONS
from l96exp.packing import stored_as

_VALIDATION_EXAMPLES, _CHUNK_VALUES = 10_000, 500_000  # cost limits
_EXPLAINED_VARIANCE, _MAX_COMPONENTS = 0.9999, 128  # of the residuals' PCA; the loss is 1% of the linear RMSE
_NOISE_LEVEL_RANGE = 3  # a uniform covariate of this range has a standard deviation near 1


@dataclass(frozen=True)
class Predictor:
    """For each group, outputs = linear forecast + residual_scale * (network(whitened delays) @ decoder).

    A one-step predictor is Gaussian: its network outputs a mean and a log standard deviation per component.
    """

    linear: WhitenedRegression
    weights: Array  # flat
    decoder: Array  # (components, outputs)
    residual_scale: Array  # (noise levels, outputs): the linear forecast's error, relative to that without noise
    feature_count: int = stored_as("features")  # the leading whitened delays that the network reads
    layer_sizes: Array = stored_as("sizes")  # from the input to the output
    has_shift: bool = stored_as("exchanges")  # see SHIFT_OFFSETS
    max_feature_rms: float = stored_as("largest_input")  # over the training examples


def prepare_training(
    task: Task,
    grouping: ChannelGrouping,
    leads: int,
    jitter: float,
    config: NetworkConfig,
    rng: np.random.Generator,
    noise_filter: NoiseFilter | None = None,
) -> Callable[[LossCallback], Predictor]:
    """Fit the linear forecast and build the network's examples, without TensorFlow.

    Args:
        task: The data.
        grouping: The channels that share weights.
        leads: The number of rows to predict. With 1, the network is Gaussian.
        jitter: The standard deviation of the noise added to every history.
        config: The network's size and training budget.
        rng: The source of all randomness.
        noise_filter: If given, some histories get more noise and are filtered, and the level is a covariate.

    Returns:
        A function that trains the network and returns the predictor.
    """
    noise_filter, group_count = noise_filter or NoiseFilter.build_identity(), grouping.group_count
    signs = np.array(JITTER_SIGNS if leads == 1 else [1.0])

    def add_jitter(values: Array) -> Array:
        windows = values.reshape(-1, 1, group_count, values.shape[1])
        noise = rng.standard_normal(windows.shape, dtype=np.float32)
        return (windows + jitter * signs[:, None, None] * noise).reshape(-1, values.shape[1])

    def get_pairs(segment: Segment, origins: Array) -> tuple[Array, Array]:
        outputs = grouping.group_rows(segment.get_targets(origins, leads))
        # A sample that is fed back must be as noisy as the training inputs.
        return grouping.embed_delays(segment.get_inputs(origins, task.window)), add_jitter(
            outputs
        ) if leads == 1 else outputs

    def sample_origins(segment: Segment, example_count: int) -> Array:
        return segment.sample_origins(task.window, leads, grouping.count_origins(example_count), rng)

    training_origins = sample_origins(task.training_segment, config.example_count)
    delays, outputs = get_pairs(task.training_segment, training_origins[: grouping.count_origins(MAX_LINEAR_EXAMPLES)])
    recent_count, feature_count = count_features(grouping, task.window)
    linear, residual_factor = WhitenedRegression.fit(add_jitter(delays), outputs, recent_count)
    encoder, decoder = _fit_residual_encoding(residual_factor, leads)
    to_features, to_forecast = linear.compute_projections(feature_count)
    scale = np.sqrt(1 + noise_filter.compute_added_variance(to_forecast) / np.square(residual_factor).sum(axis=0))

    @np.errstate(over="ignore", invalid="ignore")  # an overflow is reported later, as a non-finite loss
    def build_examples(segment: Segment, origins: Array) -> tuple[NetworkExamples, float]:
        """Return the examples, and the largest root mean square of their features."""
        maskable = slice(None if np.isnan(segment.values).any() else 0)
        row_count, stop, max_rms = len(origins) * len(signs) * group_count, 0, 0.0
        inputs, targets = (np.empty((row_count, matrix.shape[1]), np.float32) for matrix in (to_features, encoder))
        is_missing, levels = np.empty((row_count, len(encoder[maskable])), bool), np.empty(row_count, int)
        chunk_count = len(origins) * len(task.sites) * (task.window + leads) // _CHUNK_VALUES + 1
        for chunk in np.array_split(origins, min(len(origins), chunk_count)):
            delays, outputs = get_pairs(segment, chunk)
            delays, chunk_levels = noise_filter.filter_delays(
                noise_filter.add_noise(delays, group_count, rng), group_count
            )
            centred, rows = add_jitter(delays - linear.centre), slice(stop, stop := stop + len(outputs))
            levels[rows], is_missing[rows] = chunk_levels.repeat(len(signs)), np.isnan(outputs[:, maskable])
            residuals = (outputs - linear.offset - centred @ to_forecast) / scale[levels[rows]]
            residuals[:, maskable][is_missing[rows]] = 0
            features = (centred @ to_features).astype(np.float32)
            inputs[rows], targets[rows] = saturate(NUMPY_OPERATIONS, features), residuals @ encoder
            max_rms = max(max_rms, float(compute_row_rms(features).max()))
        stencil = grouping.index_neighbors(len(signs) * len(origins)), build_covariates(grouping, levels, len(scale))
        encoding = decoder[:, maskable].astype(np.float32), encoder[maskable].astype(np.float32)
        return NetworkExamples(inputs, *stencil, targets, is_missing, *encoding), max_rms

    validation_origins = sample_origins(task.validation_segment, _VALIDATION_EXAMPLES)
    training, max_rms = build_examples(task.training_segment, training_origins)
    validation, _ = build_examples(task.validation_segment, validation_origins)

    def train_predictor(callback: LossCallback) -> Predictor:
        from l96exp.models.delay_net.training import convert_examples, train_network

        nonlocal training  # rebinding it frees the NumPy arrays
        training = convert_examples(training)
        sizes, weights = train_network(
            training, convert_examples(validation), group_count, config, leads == 1, rng, callback
        )
        return Predictor(linear, weights, decoder, scale, feature_count, sizes, config.has_shift, max_rms)

    return train_predictor


def build_covariates(grouping: ChannelGrouping, noise_levels: Array, level_count: int) -> Array:
    """Return (rows, covariates): each row's one-hot stencil type, and its noise level if there are several."""
    stencil_types = grouping.encode_stencil_types(len(noise_levels) // grouping.group_count)
    if level_count == 1:
        return stencil_types
    return np.column_stack([stencil_types, _NOISE_LEVEL_RANGE * noise_levels / level_count]).astype(np.float32)


def compute_row_rms(features: Array) -> Array:
    """Return the root mean square of each row."""
    return np.sqrt(np.einsum("ij,ij->i", features, features) / features.shape[1])


def _fit_residual_encoding(residual_factor: Array, leads: int) -> tuple[Array, Array]:
    """Return the encoder and decoder between the network's targets and residuals of covariance R'R."""
    if leads == 1:  # full whitening, so that independent samples decode to correlated channels
        return solve_triangular(residual_factor, np.eye(len(residual_factor))), residual_factor
    stds = np.linalg.norm(residual_factor, axis=0)  # each lead is scaled by the linear forecast's error
    _, singular_values, components = np.linalg.svd(residual_factor / stds)
    explained = np.cumsum(np.square(singular_values)) / np.square(singular_values).sum()
    rank = min(int(np.searchsorted(explained, _EXPLAINED_VARIANCE)) + 1, _MAX_COMPONENTS)
    rms = np.sqrt(np.square(singular_values[:rank]).mean())
    return components[:rank].T / stds[:, None] / rms, rms * components[:rank] * stds
