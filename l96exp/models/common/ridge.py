"""Ridge regression from sufficient statistics.

The normal equations are the fast form, and their statistics can be added and subtracted, which cross-validation uses.
They square the condition number, so nearly collinear features, such as consecutive samples of a smooth series, use the
R factor of a QR decomposition instead.
"""

from collections.abc import Iterable

import numpy as np

from l96exp.arrays import Array

_MIN_DIAGONAL = 1e-17  # below float64's rounding error; keeps the R factor of a zero column invertible


def solve_ridge(products: Array, penalty: Array | float = 0.0) -> Array:
    """Solve the normal equations (X'X + diag(penalty)) W = X'Y by Cholesky decomposition.

    Args:
        products: X'[X, Y], (..., features, features + outputs). Leading axes hold independent problems.
        penalty: The L2 penalty, a scalar or (features,).

    Returns:
        The coefficients W, (..., features, outputs).

    Raises:
        LinAlgError: A penalized Gram matrix is not positive definite.
    """
    import scipy.linalg  # slow

    if products.ndim > 2:
        return np.array([solve_ridge(problem, penalty) for problem in products])
    feature_count = len(products)
    gram = products[:, :feature_count].copy()
    gram.flat[:: feature_count + 1] += penalty
    _, coefficients, status = scipy.linalg.lapack.dposv(
        gram.T, products[:, feature_count:], lower=True, overwrite_a=True
    )
    if status:
        raise np.linalg.LinAlgError("The penalized Gram matrix is not positive definite.")
    return coefficients


def compute_r_factor(matrix: Array) -> Array:
    """Return the upper triangular R of the QR decomposition of `matrix`."""
    return np.asarray(np.linalg.qr(matrix, mode="r"))


def compute_scaled_r_factor(*columns: Array, ridge: float = 0.0) -> Array:
    """Return R with a positive diagonal and R'R = A'A / examples + ridge² I, where A = hstack(columns)."""
    stacked = np.hstack(columns) / np.sqrt(max(1, len(columns[0])))
    r_factor = compute_r_factor(np.vstack([stacked, max(ridge, _MIN_DIAGONAL) * np.eye(stacked.shape[1])]))
    return r_factor * np.where(np.diag(r_factor) < 0, -1.0, 1.0)[:, None]


def solve_r_factor(r_factor: Array, feature_count: int, output_count: int) -> tuple[Array, Array]:
    """Regress the last `output_count` columns on the first `feature_count`. One factor serves all nested models.

    Args:
        r_factor: The R factor of [X, Y], with any penalty already included.
        feature_count: The number of leading columns to use as features.
        output_count: The number of trailing columns to predict.

    Returns:
        The coefficients (features, outputs), and the R factor of the residuals (outputs, outputs).
    """
    import scipy.linalg  # slow

    outputs = r_factor[:, -output_count:]
    coefficients = scipy.linalg.solve_triangular(r_factor[:feature_count, :feature_count], outputs[:feature_count])
    return coefficients, compute_r_factor(outputs[feature_count:])


def solve_ridge_path(r_factor: Array, feature_count: int, penalties: Iterable[float]) -> list[tuple[Array, Array]]:
    """Return the result of `solve_r_factor` for each L2 penalty, from one singular value decomposition.

    Args:
        r_factor: The unpenalized R factor of [X, Y].
        feature_count: The number of columns of X.
        penalties: The values to add to the diagonal of X'X.
    """
    features, outputs = r_factor[:, :feature_count], r_factor[:, feature_count:]
    left_vectors, singular_values, right_vectors = np.linalg.svd(features[:feature_count])
    projected = left_vectors.T @ outputs[:feature_count]
    gains = (singular_values / (singular_values**2 + penalty) for penalty in penalties)
    path = (right_vectors.T @ (projected * gain[:, None]) for gain in gains)
    return [(coefficients, compute_r_factor(outputs - features @ coefficients)) for coefficients in path]


def impute_outputs(features: Array, outputs: Array, iteration_count: int) -> Array:
    """Replace each missing output with its least-squares prediction, by the EM algorithm.

    An imputed cell has no residual, so a fit to the result equals a fit that omits the cell, and all outputs can share
    one factorization. The remaining error is about (missing fraction) ** `iteration_count`.

    Args:
        features: (examples, features), including any constant.
        outputs: (examples, outputs), with NaN for missing cells.
        iteration_count: The number of EM iterations.

    Returns:
        The outputs without NaN.
    """
    is_missing = np.isnan(outputs)
    if not is_missing.any():
        return outputs
    gram = features.T @ features
    # The penalty is the square root of float64's precision, per example: it only makes the Gram matrix invertible.
    inverse = solve_ridge(np.hstack([gram, np.eye(len(gram))]), 1e-8 * len(features))
    imputed, rows = np.where(is_missing, 0, outputs), np.flatnonzero(is_missing.any(axis=1))
    known, incomplete = features.T @ imputed, features[rows]
    fills = np.zeros((len(rows), outputs.shape[1]))
    for _ in range(iteration_count):
        fills = is_missing[rows] * (incomplete @ (inverse @ (known + incomplete.T @ fills)))
    imputed[rows] += fills
    return imputed
