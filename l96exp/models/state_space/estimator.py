"""State estimation for a fitted latent model, with the filter and the smoother of `l96exp.assimilation`."""

import functools
from dataclasses import dataclass

import numpy as np

from l96exp.arrays import Array, compute_array_digest, subsample_evenly
from l96exp.assimilation.extended_kalman_filter import FilterConfig, FilterOutput, extended_kalman_filter
from l96exp.assimilation.extended_kalman_smoother import SmoothingProblem, extended_kalman_smoother
from l96exp.assimilation.normal_equations import ErrorVariances
from l96exp.assimilation.state_space_model import StateSpaceModel
from l96exp.models.dynamics import StateEstimate
from l96exp.models.state_space.latent_model import LatentModel
from l96exp.models.state_space.sequences import AnalogueIndex

_START_COUNT = 3  # analogues from which the filter may start
_MAX_ANALOGUES = 2500  # their search then costs a fifth of the filter
_CACHE_SIZE = 4000  # final states; evaluation and sampling forecast repeatedly from the same histories
_MAX_INNOVATION_RATIO = 2.0  # relative to `innovation_variance`; above it, the next analogue is tried
# Heuristic gains of `FilterConfig`, which let the filter recover from a poor analogue. The first is per model time².
_LINEARIZATION_VARIANCE, _COVARIANCE_INFLATION = 0.1, 0.1
_SMOOTHER_ITERATIONS, _MAX_SMOOTHER_STEP = 8, 0.3  # the step is in standard deviations
_DEFECT_WEIGHT = 0.1  # this part of a squared defect is added to its variance, which tolerates a jump of the filter
_MIN_VARIANCE_RATIO = 1e-8  # of process to observation noise; it keeps the normal equations well conditioned
_PRIOR_VARIANCE = 100.0  # a weak prior on every state, which bounds it in a long gap


@dataclass(frozen=True)
class StateEstimator:
    """A latent model, with the training rows whose states initialize its filter.

    Attributes:
        model: The dynamics and the noise, for the rows of the task.
        library: The rows to which `model.states` belong, (rows, channels).
        library_stride: The number of task rows between consecutive library rows.
        analogue_length: The number of library rows over which an analogue is matched.
        innovation_variance: The larger mean squared innovation of the training and the validation rows.
        forecast_noise_factor: Multiplies the process variances in a forecast's filter and in its point ensemble.
    """

    model: LatentModel
    library: Array
    library_stride: int
    analogue_length: int
    innovation_variance: float
    forecast_noise_factor: float = 1.0

    @functools.cached_property
    def forecast_model(self) -> LatentModel:
        """`model` with its process variances times `forecast_noise_factor`."""
        return self.model.scale_noise(self.forecast_noise_factor, 1.0)

    def estimate_final_state(self, history: Array) -> tuple[Array, Array]:
        """Return the filtered mean at the last row of `history`, (n,), and the symmetric root of its covariance."""
        if (analysis := self._cache.get(key := compute_array_digest(history))) is None:
            means, covariance = self._filter_with_restarts(self.forecast_model, history)
            variances, axes = np.linalg.eigh(np.nan_to_num(covariance))
            if len(self._cache) >= _CACHE_SIZE:
                self._cache.clear()
            analysis = self._cache[key] = means[-1].copy(), axes * np.sqrt(np.maximum(variances, 0)) @ axes.T
        return analysis

    def _filter_history(self, model: LatentModel, history: Array) -> FilterOutput:
        """Filter `history` (rows, channels) from the state of an analogue. The output has one row per transition."""
        emissions, attempts = self._expand_history(history), []
        linearization_variance = _LINEARIZATION_VARIANCE * (model.field.time_step / model.field.substeps) ** 2
        config = FilterConfig(
            model.observation_variances,
            model.process_variances,
            linearization_variance=linearization_variance,
            covariance_inflation=_COVARIANCE_INFLATION,
        )
        for row in self.analogue_index.find_nearest(history[None, :: self.library_stride], _START_COUNT)[0]:
            initial_state = model.states[row], np.diag(model.initial_variances)
            output = extended_kalman_filter(
                self._dynamics, emissions, *initial_state, config, starts_at_first_emission=True
            )
            error = output.mean_squared_innovations[len(emissions) // 2 :].mean()
            attempts.append((np.inf if np.isnan(error) else error, output))
            if error < _MAX_INNOVATION_RATIO * self.innovation_variance:
                break
        return min(attempts, key=lambda attempt: attempt[0])[1]

    def _filter_with_restarts(self, model: LatentModel, history: Array) -> tuple[Array, Array]:
        """Return the filtered mean at each transition and the final covariance, restarting after each divergence."""
        substeps, pieces, first_row = model.field.substeps, [], 0
        while first_row < len(history):
            output = self._filter_history(model, history[first_row:])
            row_count = max(1, int(np.isfinite(output.filtered_means[::substeps, 0]).sum()))
            pieces.append(output.filtered_means[: row_count * substeps])
            first_row += row_count
        return np.concatenate(pieces), output.final_covariance

    def smooth_history(self, history: Array) -> StateEstimate:
        """Estimate the state at each row of `history` (rows, channels) from all of its rows."""
        model, emissions = self.model, self._expand_history(history)
        nodes = np.nan_to_num(self._filter_with_restarts(model, history)[0])
        problem = SmoothingProblem(emissions[:, None], nodes, np.full(nodes.shape, _PRIOR_VARIANCE))
        process_variances = np.maximum(model.process_variances, _MIN_VARIANCE_RATIO * model.observation_variances.max())

        def compute_variances(defects: Array) -> ErrorVariances:
            observation_variances = np.tile(model.observation_variances, (len(nodes), 1))
            return ErrorVariances(observation_variances, process_variances + _DEFECT_WEIGHT * defects**2)

        def apply_step(nodes: Array, step: Array) -> Array:
            return nodes + np.clip(np.nan_to_num(step), -_MAX_SMOOTHER_STEP, _MAX_SMOOTHER_STEP)

        error_models = [compute_variances] * _SMOOTHER_ITERATIONS
        output = extended_kalman_smoother(self._dynamics, problem, nodes, error_models, apply_step=apply_step)
        stds = np.sqrt(np.diagonal(output.equations.compute_marginal_covariances(), axis1=1, axis2=2))
        means, stds = output.smoothed_means[:: model.field.substeps].copy(), stds[:: model.field.substeps]
        inputs = np.flatnonzero(model.is_input)  # inputs are constant between rows
        means[:, inputs] = np.where(np.isnan(history[:, inputs]), means[:, inputs], history[:, inputs])
        return StateEstimate(means, stds)

    def _expand_history(self, history: Array) -> Array:
        return self.model.expand_substeps(history)[: self.model.field.substeps * (len(history) - 1) + 1].astype(float)

    @functools.cached_property
    def _cache(self) -> dict[str, tuple[Array, Array]]:
        return {}

    @property
    def _dynamics(self) -> StateSpaceModel:
        return self.model.field.to_state_space_model(np.arange(self.model.channel_count))._replace(steps_per_sample=1)

    @functools.cached_property
    def analogue_index(self) -> AnalogueIndex:
        """The nearest-neighbour index of the windows of `library`."""
        return AnalogueIndex(
            self.library, subsample_evenly(np.arange(len(self.library)), _MAX_ANALOGUES), self.analogue_length
        )
