"""The fitted linear model: a weighted mean of linear regressors, applied block by block."""

from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.models.common.exogenous import roll_out_with_inputs
from l96exp.models.common.rollout import roll_out
from l96exp.models.linear.regression import LinearRegressor
from l96exp.packing import stored_as


@dataclass(frozen=True)
class LinearEnsemble:
    """Each block is forecast directly, and later blocks are forecast recursively from the earlier ones."""

    residuals: Array  # (examples, block_size, channels) of `stationary_regressor`
    bounds: Array  # (2, channels) from the training data
    regressors: tuple[LinearRegressor, ...] = stored_as("maps")
    weights: Array = stored_as("shares")  # (regressors, block_size)
    stationary_regressor: LinearRegressor = stored_as("anchored")  # mean-reverting; continues sample paths
    max_slope: Array = stored_as("steepest")  # (channels,) per row: the rate at which the bounds widen
    exogenous: tuple[int, ...] = ()  # with any, a block is one row, and the arrays include the lead channels

    @property
    def window(self) -> int:
        """The number of history rows that are read."""
        return max(regressor.parameters.window for regressor in (*self.regressors, self.stationary_regressor))

    @property
    def block_size(self) -> int:
        """The number of leads that are forecast directly."""
        return self.weights.shape[1]

    def rollout(
        self, history: Array, steps: int, rng: np.random.Generator | None = None, future: Array | None = None
    ) -> Array:
        """As `FittedModel.rollout`."""
        history = history[..., -self.window :, :]
        if future is not None:  # the bounds then follow the trajectory, since an input can drive it out of its range
            return roll_out_with_inputs(lambda window: self.rollout(window, 1, rng), history, future, self.exogenous)
        margin = (self.bounds[1] - self.bounds[0]) / 2
        low = np.minimum(history.min(axis=-2, keepdims=True), self.bounds[0]) - margin
        high = np.maximum(history.max(axis=-2, keepdims=True), self.bounds[1]) + margin

        def predict_block(window: Array, step: int) -> Array:
            if rng is None or step == 0:
                members = zip(self.regressors, self.weights)
                block = sum(weights[:, None] * regressor.forecast(window) for regressor, weights in members)
            else:
                block = self.stationary_regressor.forecast(window)
            if rng is not None:
                block += self.residuals[rng.integers(len(self.residuals), size=len(window))]
            drift = self.max_slope * (step + self.block_size)
            return np.clip(block, low - drift, high + drift)

        return roll_out(predict_block, history, steps)

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the size of the ensemble and the hyperparameters of its main regressor."""
        main = self.regressors[0].parameters
        return {
            "parameters": sum(int(np.count_nonzero(regressor.weights)) for regressor in self.regressors),
            "linear_maps": len(self.regressors),
            "linear_design": f"{main.sharing}, {main.feature_type} of {main.window}{', centred' * main.is_centred}",
            "ridge": main.ridge,
        }
