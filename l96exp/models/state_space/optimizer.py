"""Maximum a posteriori estimation of a latent model, by two methods that complement each other.

Levenberg–Marquardt steps at a fixed Kalman gain converge quickly if the model can describe the data exactly, and
stall otherwise. Regularized L-BFGS (Kanzow and Steck 2023) on the exact gradient then continues, with the same
Gauss–Newton matrix as its preconditioner.
"""

import collections
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from l96exp.arrays import Array
from l96exp.models.state_space.latent_model import LatentModel
from l96exp.models.state_space.likelihood import FilterPass, get_parameter_vector, replace_parameter_vector
from l96exp.models.state_space.sequences import Sequences

_WEIGHT_PRIOR_STD, _UNIT_PRIOR_STD = 1.0, 3.0  # states and their derivatives are of order one in model time
_MIN_GAIN_RATIO = 0.5  # of the actual to the predicted decrease, above which the exact method lowers its damping
# The damping is relative to the mean diagonal of the Gauss–Newton matrix.
_INITIAL_DAMPING, _MIN_DAMPING, _MAX_DAMPING = 1e-3, 1e-14, 1.0
_DAMPING_DECREASE, _DAMPING_INCREASE, _MAX_TRIALS = 1 / 3, 5.0, 6
_MIN_LOG_VARIANCE_STEP, _MAX_LOG_VARIANCE_STEP = 0.35, 2.0
_STEP_GROWTH = 1.5
_MIN_NOISE_RATIO = 30  # heuristic: observation over process variance; see `take_fixed_gain_step`
_STEPS_PER_ROUND, _SECANT_COUNT = 8, 16  # a round's gradients cost about twice its preconditioner
_PASS_SECONDS, _ROW_SECONDS, _FEATURE_SECONDS, _BATCH_OVERHEAD = 2e-4, 1e-7, 2.2e-9, 6
_TRANSITION_SECONDS, _STAGE_SECONDS, _SENSITIVITY_SECONDS, _GRAM_SECONDS = 1e-6, 3e-7, 3.5e-9, 5e-11
_GRADIENT_PASSES = 3.2  # the measured cost of the adjoint, in runs of the filter


@dataclass
class WorkCounter:
    """Processor seconds, estimated from array sizes so that a fit is reproducible.

    The constants that end in `_SECONDS` were fitted to timings on a 2 GHz Xeon.
    """

    seconds: float = 0.0

    def add_passes(self, model: LatentModel, sequences: Sequences, count: float = 1.0) -> None:
        """Count `count` runs of the filter."""
        field, (length, _, batch_size) = model.field, sequences.emissions.shape
        products = field.tableau.shape[1] * (field.dimension + 1) * field.weights.shape[1]
        row_count = length * field.substeps * (batch_size + _BATCH_OVERHEAD)
        self.seconds += count * (_PASS_SECONDS + row_count * (_ROW_SECONDS + _FEATURE_SECONDS * products))

    def add_linearization(self, model: LatentModel, sequences: Sequences) -> None:
        """Count one Gauss–Newton matrix."""
        field, size = model.field, model.field.parameters.size
        stage = _STAGE_SECONDS + _SENSITIVITY_SECONDS * field.dimension * size
        transition = _TRANSITION_SECONDS + field.tableau.shape[1] * stage
        self.seconds += sequences.rows.size * (
            field.substeps * transition + model.channel_count * _GRAM_SECONDS * size**2
        )


def compute_prior_precisions(model: LatentModel) -> Array:
    """Return the precision of each element of θ under its Gaussian prior with mean 0."""
    counts = model.field.weights.size, model.field.unit_weights.size
    return np.repeat([_WEIGHT_PRIOR_STD**-2, _UNIT_PRIOR_STD**-2], counts)


def find_free_parameters(model: LatentModel) -> Array:
    """Return a mask over θ that excludes the equations of the inputs."""
    is_free = np.repeat(~model.is_input, model.field.weights.shape[1])
    return np.append(is_free, np.ones(model.field.unit_weights.size, dtype=bool))


class Optimizer:
    """The state of one model's optimization.

    Attributes:
        model: The best model so far.
        loss: Its negative log posterior, which is infinite if its filter diverges.
    """

    def __init__(self, model: LatentModel, sequences: Sequences, work: WorkCounter) -> None:
        self._sequences, self._work = sequences, work
        self._damping = self._exact_damping = _INITIAL_DAMPING
        self._secants: collections.deque[tuple[Array, Array]] = collections.deque(maxlen=_SECANT_COUNT)
        self._noise_steps = np.full(1 + model.channel_count, -2 * _MIN_LOG_VARIANCE_STEP)
        is_free_noise = ~np.append(model.is_input, model.is_input[: model.channel_count])
        self._is_free, self._noise_count = np.append(find_free_parameters(model), is_free_noise), is_free_noise.sum()
        self._prior = np.append(compute_prior_precisions(model), np.zeros(len(is_free_noise)))[self._is_free]
        self._pass, self.loss = self._evaluate(model)

    @property
    def model(self) -> LatentModel:
        """The best model so far."""
        return self._pass.model

    @np.errstate(all="ignore")
    def take_fixed_gain_step(self, noise_estimates: Array) -> float:
        """Take one step in θ, then one in the process noise and in each observation variance.

        Args:
            noise_estimates: Model-free observation variances, (channels,). With a poor model the fitted ones would
                shrink to zero, a local optimum, so they go below these only together with the process noise.

        Returns:
            The decrease of the loss.
        """
        initial_loss, (matrix, gradient) = self.loss, self._linearize()
        self._secants.clear()
        for _ in range(_MAX_TRIALS):
            step = _solve_damped(matrix, np.full(len(matrix), self._damping * np.diag(matrix).mean()), -gradient)
            is_accepted = self._try_step(np.append(step, np.zeros(self._noise_count)))
            factor = _DAMPING_DECREASE if is_accepted else _DAMPING_INCREASE
            self._damping = np.clip(self._damping * factor, _MIN_DAMPING, _MAX_DAMPING)
            if is_accepted or self._damping == _MAX_DAMPING:
                break
        self._adapt_noise(noise_estimates)
        return self._finish_update(initial_loss)

    @np.errstate(all="ignore")
    def run_exact_round(self) -> float:
        """Take several L-BFGS steps in θ and all variances with one preconditioner. Return the loss decrease."""
        initial_loss, gradient, count = self.loss, self._compute_gradient(), self._noise_count
        is_free_noise = self._is_free[self.model.field.parameters.size :]
        noise_matrix = self._pass.compute_noise_information()[np.ix_(is_free_noise, is_free_noise)] + np.eye(count)
        self._work.add_passes(self.model, self._sequences, len(is_free_noise))
        matrix = scipy.linalg.block_diag(self._linearize()[0], noise_matrix)
        metric = np.repeat([np.diag(matrix)[:-count].mean(), len(self._pass.losses)], [len(matrix) - count, count])
        for _ in range(_STEPS_PER_ROUND):
            previous_loss = self.loss
            for _ in range(_MAX_TRIALS):
                step = self._solve_quasi_newton(matrix, self._exact_damping * metric, gradient)
                step[-count:] /= max(1.0, np.abs(step[-count:]).max() / _MAX_LOG_VARIANCE_STEP)
                if self._try_step(step):
                    break
                self._exact_damping *= _DAMPING_INCREASE
            else:
                self._secants.clear()
                break
            if self.loss - previous_loss < _MIN_GAIN_RATIO * gradient @ step / 2:
                self._exact_damping = max(_MIN_DAMPING, self._exact_damping * _DAMPING_DECREASE)
            previous_gradient, gradient = gradient, self._compute_gradient()
            self._secants.append((step, gradient - previous_gradient))
        return self._finish_update(initial_loss)

    def _adapt_noise(self, noise_estimates: Array) -> None:
        """Try a step in each log variance. It grows after a success, and shrinks and reverses after a failure."""
        count = self.model.channel_count
        for index in np.flatnonzero(np.append(True, ~self.model.is_input[:count])):
            step = self._noise_steps[index]
            factors = np.exp(step * (np.arange(1 + count) == index))
            trial = self.model.scale_noise(factors[0], factors[1:])
            floors = np.minimum(noise_estimates, _MIN_NOISE_RATIO * trial.process_variances[:count])
            is_allowed = not index or step > 0 or trial.observation_variances[index - 1] >= floors[index - 1]
            step *= _STEP_GROWTH if is_allowed and self._try_model(trial) else -1 / _STEP_GROWTH
            self._noise_steps[index] = np.sign(step) * np.clip(
                abs(step), _MIN_LOG_VARIANCE_STEP, _MAX_LOG_VARIANCE_STEP
            )

    def _finish_update(self, initial_loss: float) -> float:
        """Restart the sequences from the new filtered states, and return the decrease up to now."""
        decrease, (result, loss) = initial_loss - self.loss, self._evaluate(self._pass.update_states())
        if np.isfinite(loss):
            self._pass, self.loss = result, loss
        return decrease

    def _evaluate(self, model: LatentModel) -> tuple[FilterPass, float]:
        self._work.add_passes(model, self._sequences)
        result = FilterPass(model, self._sequences)
        loss = result.losses.sum() + self._prior @ get_parameter_vector(model)[self._is_free] ** 2 / 2
        return result, float(loss) if np.isfinite(loss) else np.inf

    def _try_model(self, model: LatentModel) -> bool:
        result, loss = self._evaluate(model)
        if is_better := loss < self.loss:
            self._pass, self.loss = result, loss
        return is_better

    def _try_step(self, step: Array) -> bool:
        vector = get_parameter_vector(self.model)
        vector[self._is_free] += step
        return bool(np.isfinite(step).all()) and self._try_model(replace_parameter_vector(self.model, vector))

    def _linearize(self) -> tuple[Array, Array]:
        """The Gauss–Newton matrix and the gradient by the free part of θ, including the prior."""
        self._work.add_linearization(self.model, self._sequences)
        matrix, gradient = self._pass.linearize_at_fixed_gain()
        is_free, prior = self._is_free[: len(gradient)], self._prior[: -self._noise_count]
        gradient = gradient[is_free] + prior * self.model.field.parameters[is_free]
        return matrix[np.ix_(is_free, is_free)] + np.diag(prior), gradient

    def _compute_gradient(self) -> Array:
        self._work.add_passes(self.model, self._sequences, _GRADIENT_PASSES)
        vector = get_parameter_vector(self.model)[self._is_free]
        return self._pass.compute_gradient()[self._is_free] + self._prior * vector

    def _solve_quasi_newton(self, matrix: Array, damping: Array, gradient: Array) -> Array:
        """The two-loop recursion of L-BFGS, for the Hessian plus `damping`."""
        pairs = [(step, change + damping * step) for step, change in self._secants]
        pairs = [(step, change) for step, change in pairs if step @ change > 0]
        direction, multipliers = -gradient, []
        for step, change in reversed(pairs):
            multipliers.append(step @ direction / (step @ change))
            direction = direction - multipliers[-1] * change
        direction = _solve_damped(matrix, damping, direction)
        for (step, change), multiplier in zip(pairs, reversed(multipliers)):
            direction += (multiplier - change @ direction / (step @ change)) * step
        return direction


def _solve_damped(matrix: Array, damping: Array, right_side: Array) -> Array:
    """The solution is NaN if rounding makes the damped matrix indefinite."""
    _, solution, status = scipy.linalg.lapack.dposv(matrix + np.diag(damping), right_side)
    return solution * np.nan if status else solution
