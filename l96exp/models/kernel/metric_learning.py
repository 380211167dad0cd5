"""Hyperparameters estimated from a fitted regressor: the distance metric, and the centre of an odd symmetry."""

import numpy as np

from l96exp.arrays import Array, subsample_evenly
from l96exp.models.kernel.examples import TrainingExamples
from l96exp.models.kernel.regressor import KernelRegressor, compute_squared_distances, evaluate_kernel

_DIFFERENCE_STEP = 1e-4  # of the kernel's finite-difference derivative, in squared length scales
_MAX_OUTPUTS = 8  # bounds the number of gradients
_MIN_EIGENVALUE = 1e-12  # relative; keeps the metric of full rank
# The symmetry centre is found by refining a grid, from ±0.6 standard deviations to a spacing of 0.0003.
_INITIAL_GRID_RADIUS, _GRID_POINTS, _GRID_LEVELS = 0.6, 7, 7


def learn_metric(regressor: KernelRegressor, examples: TrainingExamples) -> Array:
    """Return a projection (inputs, dimensions) that stretches the directions in which the prediction varies most.

    The metric is the square root of the average gradient outer product, as in recursive feature machines
    (Radhakrishnan and others, Science 2024). The gradients exclude the linear term, which needs no kernel.
    """
    points = examples.inputs @ regressor.projection
    distances = compute_squared_distances(points, regressor.centres)
    slopes = evaluate_kernel(regressor.kernel, distances + _DIFFERENCE_STEP)
    slopes -= evaluate_kernel(regressor.kernel, distances)
    outer_product = np.zeros((points.shape[1],) * 2)
    for weights in subsample_evenly(regressor.weights.T[::-1], _MAX_OUTPUTS):
        weighted_slopes = slopes * weights
        gradients = points * weighted_slopes.sum(axis=1, keepdims=True) - weighted_slopes @ regressor.centres
        gradients -= gradients.mean(axis=0)
        outer_product += gradients.T @ gradients
    eigenvalues, axes = np.linalg.eigh(outer_product)
    return regressor.projection @ axes * (np.abs(eigenvalues) / (eigenvalues[-1] + 1e-300) + _MIN_EIGENVALUE) ** 0.25


def estimate_symmetry_centre(regressor: KernelRegressor, examples: TrainingExamples) -> float:
    """Return the value c for which the regressor best predicts the reflected examples, x → 2c - x."""

    def compute_log_error(centre: float) -> float:
        residuals = regressor.predict(2 * centre - examples.inputs) - (2 * centre - examples.outputs)
        return float(np.log(np.square(residuals).mean(axis=1) + 1e-20).mean())

    centre, radius = float(examples.outputs.min() + examples.outputs.max()) / 2, _INITIAL_GRID_RADIUS
    for _ in range(_GRID_LEVELS):
        centre = min(centre + radius * np.linspace(-1, 1, _GRID_POINTS), key=compute_log_error)
        radius /= _GRID_POINTS // 2
    return float(centre)
