"""Ridge regression of a block of leads on the features of a window."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from l96exp.arrays import Array
from l96exp.data.windows import Segment
from l96exp.models.common.cross_validation import NO_FOLDS, compute_fold_products, expand_to_folds
from l96exp.models.common.ridge import impute_outputs, solve_ridge
from l96exp.models.linear.hyperparameters import (
    JOINT,
    MAX_UNSHARED_FEATURES,
    SEASONAL_LAGS,
    SHARED,
    LinearHyperparameters,
)
from l96exp.packing import stored_as

_CHUNK_VALUES, _MAX_VALUES = 1_000_000, 12_000_000  # bound one chunk of windows to 8 MB, and the examples to 96 MB
_MIN_ORIGINS, _MIN_SAMPLED_ORIGINS = 4, 100  # for any fit, and whatever the budget
# The cost of copying a value and of gathering one, in multiplications: rough estimates for the example budget.
_COPY_COST, _GATHER_COST = 400, 200
_IMPUTATION_ITERATIONS = 12  # leaves an error of 1e-6 if 30% of the outputs are missing
_FREE_PENALTY, _PROHIBITIVE_PENALTY = 1e-6, 1e12  # on the intercept, to include or exclude it


@dataclass(frozen=True)
class WindowFeatures:
    """Each channel's features of several windows, before centring."""

    values: Array  # (..., channels, origins, features)
    means: Array  # (..., channels, origins, 1) of the windows
    unit_response: Array | float  # the change in the features when the channel is shifted by 1

    @classmethod
    def extract(cls, history: Array, parameters: LinearHyperparameters, pooling: Array | None) -> WindowFeatures:
        """Extract the features of (..., origins, time, channels). Unpooled features are the rows, newest first."""
        history = history[..., -parameters.window :, :]
        if parameters.inputs is not None:
            lags, sources = np.moveaxis(parameters.inputs, -1, 0)
            is_own_channel = sources == np.arange(len(sources))[:, None]
            values, means = history[..., -lags, sources], history.mean(axis=-2)[..., None]
            return cls(values.swapaxes(-2, -3), means.swapaxes(-2, -3), is_own_channel[:, None])
        rows = np.ascontiguousarray(np.moveaxis(history, -1, -3))
        means = rows.mean(axis=-1, keepdims=True)
        if pooling is None:
            return cls(rows[..., ::-1], means, 1.0)
        return cls(rows @ pooling, means, pooling.sum(axis=0))

    def build_design_matrix(self, parameters: LinearHyperparameters) -> tuple[Array, Array]:
        """Return the inputs (..., channels or 1, origins, inputs), the last a constant, and the subtracted level."""
        level = self.means * parameters.is_centred
        values = self.values - level * self.unit_response
        if parameters.sharing == JOINT:
            values = _flatten_channels(values)
        return np.concatenate([values, np.ones((*values.shape[:-1], 1))], axis=-1), level


@dataclass(frozen=True)
class LinearRegressor:
    """A linear map from a window to the next block of rows."""

    weights: Array  # (channels or 1, inputs, outputs), with an optional leading axis for the folds
    parameters: LinearHyperparameters = stored_as("design")
    pooling: Array | None = stored_as("basis")  # (window, features)

    def forecast(self, history: Array) -> Array:
        """Map (..., origins, time, channels) to (..., origins, leads, channels)."""
        features = WindowFeatures.extract(history, self.parameters, self.pooling)
        return self.predict(*features.build_design_matrix(self.parameters))

    def predict(self, design_matrix: Array, level: Array) -> Array:
        """As `forecast`, from the result of `WindowFeatures.build_design_matrix`."""
        outputs = design_matrix @ self.weights
        if self.parameters.sharing == JOINT:
            *fold_shape, channel_count, origin_count, _ = level.shape
            outputs = np.moveaxis(outputs.reshape(*fold_shape, origin_count, channel_count, -1), -2, -3)
        return np.moveaxis(outputs + level, -3, -1)


@dataclass(frozen=True)
class TrainingExamples:
    """The features of training windows, and the values that follow them."""

    pooling: Array | None
    origins: Array
    lead_indices: Array  # (leads,); 0 is the row at the origin
    features: WindowFeatures
    outputs: Array  # (channels, origins, leads)

    @classmethod
    def sample(
        cls, parameters: LinearHyperparameters, segment: Segment, lead_indices: Array, multiplication_budget: float
    ) -> TrainingExamples:
        """Sample as many examples as the budget allows. Raises LinAlgError if the segment has too few."""
        if parameters.inputs is None and (stride := -(-segment.values.shape[1] // MAX_UNSHARED_FEATURES)) > 1:
            segment = segment.transform(lambda values: values[:, ::stride])  # only SHARED is feasible at this width
        window, block_size, channel_count = parameters.window, lead_indices[-1] + 1, segment.values.shape[1]
        pooling, origins = parameters.build_pooling_matrix(), segment.find_origins(window, block_size)
        if len(origins) < _MIN_ORIGINS:
            raise np.linalg.LinAlgError(f"Expected at least {_MIN_ORIGINS} forecast origins; got {len(origins)}.")
        feature_count = next((array.shape[1] for array in (pooling, parameters.inputs) if array is not None), window)
        example_cost = (feature_count + _COPY_COST) * (feature_count + block_size) + _GATHER_COST * window
        max_examples = min(multiplication_budget / example_cost, _MAX_VALUES / (feature_count + block_size))
        if len(origins) > (origin_count := max(_MIN_SAMPLED_ORIGINS, round(max_examples / channel_count))):
            origins = np.sort(np.random.default_rng(0).choice(origins, origin_count, replace=False))
        chunks = np.array_split(origins, min(len(origins), len(origins) * window * channel_count // _CHUNK_VALUES + 1))
        windows = sliding_window_view(segment.inputs, window, axis=0).swapaxes(1, 2)
        parts = [WindowFeatures.extract(windows[chunk - window], parameters, pooling) for chunk in chunks]
        values, means = np.hstack([part.values for part in parts]), np.hstack([part.means for part in parts])
        outputs = np.moveaxis(segment.values[origins[:, None] + lead_indices], -1, 0)
        return cls(pooling, origins, lead_indices, WindowFeatures(values, means, parts[0].unit_response), outputs)


@dataclass(frozen=True)
class RidgeProblem:
    """The sufficient statistics of one regression, from which it can be solved for any ridge."""

    pooling: Array | None
    lead_indices: Array
    products: list[Array]  # from `compute_fold_products`, for each channel if they are SEPARATE
    excluded_ranges: Array  # (folds, 2)
    example_count: int  # in each of the products

    @classmethod
    def build(
        cls, parameters: LinearHyperparameters, examples: TrainingExamples, excluded_ranges: Array = NO_FOLDS
    ) -> RidgeProblem:
        """Accumulate the statistics for each fold and for all examples."""
        inputs, level = examples.features.build_design_matrix(parameters)
        outputs, origins = examples.outputs - level, examples.origins
        if parameters.sharing == JOINT:
            outputs = _flatten_channels(outputs)
        elif parameters.sharing == SHARED:
            origins = origins.repeat(len(outputs))
            inputs, outputs = (array.swapaxes(0, 1).reshape(1, len(origins), -1) for array in (inputs, outputs))
        products = [
            compute_fold_products(x, impute_outputs(x, y, _IMPUTATION_ITERATIONS), origins, excluded_ranges)
            for x, y in zip(inputs, outputs)
        ]
        return cls(examples.pooling, examples.lead_indices, products, excluded_ranges, len(origins))

    def solve(self, parameters: LinearHyperparameters) -> tuple[LinearRegressor, LinearRegressor]:
        """Return the regressor batched over the folds, and the regressor fitted to all examples."""
        penalty = np.full(self.products[0].shape[1], parameters.ridge * self.example_count)
        penalty[-1] = _FREE_PENALTY if parameters.has_intercept else _PROHIBITIVE_PENALTY * self.example_count
        if parameters.feature_type == SEASONAL_LAGS:
            lags = parameters.get_seasonal_lags(self.lead_indices)
            solutions = [_solve_each_lead(products, penalty, lags) for products in self.products]
        else:
            solutions = [solve_ridge(products, penalty) for products in self.products]
        weights = expand_to_folds(np.stack(solutions, axis=1), self.excluded_ranges)
        fold_regressor = LinearRegressor(weights[:-1], parameters, self.pooling)
        return fold_regressor, replace(fold_regressor, weights=weights[-1])


def _flatten_channels(values: Array) -> Array:
    """Reshape (..., channels, origins, values) to (..., 1, origins, channels * values)."""
    return np.moveaxis(values, -3, -2).reshape(*values.shape[:-3], 1, values.shape[-2], -1)


def _solve_each_lead(products: Array, penalty: Array, feature_indices: Array) -> Array:
    """As `solve_ridge`, in one batch, with each lead restricted to its row of `feature_indices` and the constant."""
    size, leads = products.shape[1], np.arange(len(feature_indices))[:, None]
    rows = np.hstack([feature_indices, np.full_like(leads, size - 1)])
    grams = products[:, rows[:, :, None], rows[:, None]] + penalty[rows][..., None] * np.eye(rows.shape[1])
    weights = np.zeros((len(products), size, len(leads)))
    weights[:, rows, leads] = np.linalg.solve(grams, products[:, rows, size + leads][..., None])[..., 0]
    return weights
