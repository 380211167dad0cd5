"""Kernel ridge regression by the Nyström method: a limited number of centres, fitted to many more examples."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from l96exp.arrays import Array, subsample_evenly
from l96exp.models.common.cross_validation import NO_FOLDS, compute_fold_products, expand_to_folds
from l96exp.models.common.ridge import solve_ridge
from l96exp.models.kernel.examples import TrainingExamples
from l96exp.models.kernel.hyperparameters import KernelHyperparameters
from l96exp.models.kernel.regressor import DelayEmbedding, KernelRegressor, compute_squared_distances, evaluate_kernel

_CHUNK_VALUES = 4_000_000  # bounds one chunk of the kernel matrix to 32 MB
# Diagonal terms, 10 and 50 times float64's precision, that keep matrices positive definite despite rounding.
_NUGGET_PER_CENTRE, _RELATIVE_NUGGET = 2e-15, 1e-14
_MAX_RESIDUALS, _NEIGHBOURS_PER_CENTRE = 1500, 24  # bound the size of the stored residual sampler
_MAX_LEVERAGE = 0.99  # limits the leave-one-out correction 1 / (1 - leverage) to 100


@dataclass(frozen=True)
class NystromProblem:
    """The sufficient statistics of one regression, from which it can be solved for any ridge."""

    parameters: KernelHyperparameters
    embedding: DelayEmbedding
    examples: TrainingExamples
    projection: Array  # (inputs, dimensions)
    centre_indices: Array  # (centres,) into the examples
    cholesky_factor: Array  # (centres, centres), of the kernel matrix of the centres
    excluded_ranges: Array  # (folds, 2)
    products: Array  # from `compute_fold_products`

    @classmethod
    def build(
        cls,
        parameters: KernelHyperparameters,
        embedding: DelayEmbedding,
        examples: TrainingExamples,
        centre_count: int,
        excluded_ranges: Array,
    ) -> NystromProblem:
        """Accumulate the statistics for each fold and for all examples."""
        projection = parameters.compute_projection(embedding, examples.inputs)
        centres = np.argsort(examples.centre_ranks)[:centre_count]
        problem = cls(parameters, embedding, examples, projection, centres, np.empty(0), excluded_ranges, np.empty(0))
        gram = problem._compute_kernel_matrix(centres)
        gram.flat[:: len(centres) + 1] += _NUGGET_PER_CENTRE * len(centres)
        problem = replace(problem, cholesky_factor=cholesky(gram.T, lower=True, overwrite_a=True, check_finite=False))
        chunk_size = max(len(centres) // 2, _CHUNK_VALUES // len(centres))
        products = (
            compute_fold_products(*problem._build_weighted_rows(rows)[:2], examples.origins[rows], excluded_ranges)
            for rows in (slice(start, start + chunk_size) for start in range(0, len(examples.origins), chunk_size))
        )
        return replace(problem, products=sum(products, start=next(products)))

    def solve(self, ridge: float) -> tuple[KernelRegressor, KernelRegressor]:
        """Return the regressor batched over the folds, and the regressor fitted to all examples."""
        solutions = expand_to_folds(solve_ridge(self.products, self._compute_penalty(ridge)), self.excluded_ranges)
        centre_count = len(self.centre_indices)
        stacked = np.hstack(list(solutions[:, :centre_count]))
        weights = solve_triangular(self.cholesky_factor, stacked, lower=True, trans="T", check_finite=False)
        weights = np.ascontiguousarray(weights.reshape(centre_count, len(solutions), -1).swapaxes(0, 1))
        slopes, intercept = self.parameters.linear_scale * solutions[:, centre_count:-1], solutions[:, -1:]
        if not self.parameters.linear_scale:
            slopes = np.zeros((len(solutions), len(self.projection), solutions.shape[2]))
        centres = self._project(self.centre_indices)
        if (symmetry_centre := self.parameters.symmetry_centre) is not None:
            centres, weights = np.vstack([centres, self._reflect(centres)]), np.hstack([weights, -weights])
            intercept = symmetry_centre * (1 - slopes.sum(axis=1, keepdims=True))
        shared_fields = (self.parameters.kernel, self.projection, centres)
        return (
            KernelRegressor(*shared_fields, weights[:-1], slopes[:-1], intercept[:-1], self.embedding),
            KernelRegressor(*shared_fields, weights[-1], slopes[-1], intercept[-1], self.embedding),
        )

    def fit_regressor(self) -> KernelRegressor:
        """Return the regressor fitted to all examples, with the ridge of `parameters`."""
        return self.solve(self.parameters.ridge)[1]

    def drop_folds(self) -> NystromProblem:
        """Return the problem without the statistics of the folds, to free their memory."""
        return replace(self, excluded_ranges=NO_FOLDS, products=self.products[-1:].copy())

    def compute_residuals(self) -> tuple[Array, Array, Array]:
        """Compute leave-one-out residuals, which remain unbiased where the fit interpolates the examples.

        Returns:
            The residuals of a subsample, (examples, outputs); the indices of those nearest to each centre,
            (centres, neighbours); and each example's squared distance to the nearest centre other than itself.
        """
        rows = subsample_evenly(np.arange(len(self.examples.origins)), _MAX_RESIDUALS)
        (features, outputs, example_weights), size = self._build_weighted_rows(rows), self.products.shape[1]
        gram, cross_products = self.products[-1, :, :size], self.products[-1, :, size:]
        factor = cholesky(gram + np.diag(self._compute_penalty(self.parameters.ridge)), lower=True)
        whitened = solve_triangular(factor, features.T, lower=True)
        residuals = outputs - whitened.T @ solve_triangular(factor, cross_products, lower=True)
        residuals /= (1 - np.minimum(np.square(whitened).sum(axis=0), _MAX_LEVERAGE))[:, None] * example_weights
        distances = compute_squared_distances(self._project(self.centre_indices), self._project(rows))
        neighbour_count = min(_NEIGHBOURS_PER_CENTRE, len(rows) // 2)
        neighbours = np.argpartition(distances, neighbour_count, axis=1)[:, :neighbour_count]
        is_centre = np.isin(rows, self.centre_indices)
        nearest_distances = np.partition(distances, 1, axis=0)[is_centre.astype(int), np.arange(len(rows))]
        if self.parameters.symmetry_centre is not None:
            residuals, neighbours = np.vstack([residuals, -residuals]), np.vstack([neighbours, neighbours + len(rows)])
        return residuals, neighbours, nearest_distances

    def _project(self, rows: Array | slice) -> Array:
        return self.examples.inputs[rows] @ self.projection

    def _reflect(self, points: Array) -> Array:
        return 2 * (self.parameters.symmetry_centre or 0.0) * self.projection.sum(axis=0) - points

    def _compute_kernel_matrix(self, rows: Array | slice) -> Array:
        """Return (examples, centres). With a symmetry centre the kernel is antisymmetrized, so the fit is odd."""
        points, centres, kernel = self._project(rows), self._project(self.centre_indices), self.parameters.kernel
        matrix = evaluate_kernel(kernel, compute_squared_distances(points, centres))
        if self.parameters.symmetry_centre is not None:
            matrix -= evaluate_kernel(kernel, compute_squared_distances(points, self._reflect(centres)))
        return matrix

    def _build_weighted_rows(self, rows: Array | slice) -> tuple[Array, Array, Array]:
        """Return the weighted features (Nyström, linear, constant), the weighted outputs, and the weights."""
        offset, linear_scale = self.parameters.symmetry_centre or 0.0, self.parameters.linear_scale
        matrix = self._compute_kernel_matrix(rows)
        nystrom = solve_triangular(self.cholesky_factor, matrix.T, lower=True, overwrite_b=True, check_finite=False)
        linear = [linear_scale * (self.examples.inputs[rows] - offset)] if linear_scale else []
        constant = np.full((nystrom.shape[1], 1), self.parameters.symmetry_centre is None)
        weights = self._compute_example_weights(rows, nystrom)
        features = np.hstack([nystrom.T, *linear, constant])
        return weights * features, weights * (self.examples.outputs[rows] - offset), weights

    def _compute_example_weights(self, rows: Array | slice, nystrom_features: Array) -> Array:
        """Return weights (examples, 1) that treat the Nyström approximation's error as noise.

        This is the FITC approximation to a Gaussian process (Snelson and Ghahramani, 2006). Without it, examples far
        from the centres force large coefficients, which make rollouts unstable.
        """
        prior_variance = np.ones(nystrom_features.shape[1])
        if self.parameters.symmetry_centre is not None:
            points = self._project(rows)
            distances = np.square(points - self._reflect(points)).sum(axis=1)
            prior_variance -= evaluate_kernel(self.parameters.kernel, distances)
        unexplained = np.maximum(prior_variance - np.einsum("ij,ij->j", nystrom_features, nystrom_features), 0)
        return (1 + self.parameters.fitc_weight * unexplained[:, None] / self.parameters.ridge) ** -0.5

    def _compute_penalty(self, ridge: float) -> Array:
        return ridge + _RELATIVE_NUGGET * np.diagonal(self.products[-1])
