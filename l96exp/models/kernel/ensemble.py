"""The fitted kernel model: a median ensemble of kernel regressors."""

from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array
from l96exp.models.base import widen_feedback_bounds
from l96exp.models.common.exogenous import roll_out_with_inputs
from l96exp.models.kernel.hyperparameters import KernelHyperparameters, SearchSpace
from l96exp.models.kernel.regressor import KernelRegressor, ResidualSampler
from l96exp.packing import stored_as


@dataclass(frozen=True)
class KernelEnsemble:
    """The point forecast is the median over the regressors. One of them generates the sample paths."""

    bounds: Array  # (2, channels) for feedback
    # The warm start of a refit:
    space: SearchSpace
    shortlist: tuple[KernelHyperparameters, ...]  # those of the regressors, then the next best
    example_count: int = stored_as("examples")
    centre_count: int = stored_as("centres")

    regressors: tuple[KernelRegressor, ...] = stored_as("rules")
    sampling_index: int = stored_as("sampler")  # of the regressor that generates sample paths
    sampler: ResidualSampler = stored_as("scatter")
    exogenous: tuple[int, ...] = ()  # with any, a block is one row, and the arrays include the lead channels

    @property
    def window(self) -> int:
        """The number of history rows that are read."""
        return max(regressor.embedding.window for regressor in self.regressors)

    def rollout(
        self, history: Array, steps: int, rng: np.random.Generator | None = None, future: Array | None = None
    ) -> Array:
        """As `FittedModel.rollout`."""
        if future is not None:
            return self._roll_out_with_inputs(history[:, -self.window :], rng, future)
        if rng is not None:
            return self.regressors[self.sampling_index].sample(history, steps, self.bounds, self.sampler, rng)
        return np.median([regressor.rollout(history, steps, self.bounds) for regressor in self.regressors], axis=0)

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the size of the ensemble and the hyperparameters of its best regressor."""
        best = self.regressors[0]
        return {
            "parameters": sum(regressor.weights.size + regressor.slopes.size for regressor in self.regressors),
            "kernel_rules": len(self.regressors),
            "kernel_shape": best.kernel,
            "kernel_inputs": len(best.embedding.lags),
            "kernel_centres": len(best.centres),
            "kernel_block": best.embedding.block_size,
            "kernel_ridge": self.shortlist[0].ridge,
        }

    def _roll_out_with_inputs(self, history: Array, rng: np.random.Generator | None, future: Array) -> Array:
        extended = np.concatenate([history, history[..., self.exogenous]], axis=-1)
        low, high = (bound[:, None] for bound in widen_feedback_bounds(extended, self.bounds))

        def predict_row(window: Array) -> Array:
            if rng is not None:
                return np.clip(self.rollout(window, 1, rng), low, high)
            return np.clip(
                np.median([regressor.predict_block(window) for regressor in self.regressors], axis=0), low, high
            )

        return roll_out_with_inputs(predict_row, history, future, self.exogenous)
