import numpy as np
from sklearn.linear_model import Ridge

from l96exp.models.common.cross_validation import compute_fold_products
from l96exp.models.common.ridge import compute_r_factor, solve_ridge, solve_ridge_path
from l96exp.models.common.rollout import roll_out

FEATURES, OUTPUTS = np.split(np.random.default_rng(0).normal(size=(40, 7)), [5], axis=1)


def fit_reference_ridge(rows):
    return Ridge(2.0, fit_intercept=False).fit(FEATURES[rows], OUTPUTS[rows]).coef_.T


def test_fold_solutions_equal_ridge_without_excluded_rows():
    fold, complete = solve_ridge(compute_fold_products(FEATURES, OUTPUTS, np.arange(40), np.array([[10, 25]])), 2.0)
    np.testing.assert_allclose(fold, fit_reference_ridge(np.r_[:10, 25:40]))
    np.testing.assert_allclose(complete, fit_reference_ridge(slice(None)))


def test_ridge_path_equals_ridge_and_factors_residuals():
    [(coefficients, factor)] = solve_ridge_path(compute_r_factor(np.hstack([FEATURES, OUTPUTS])), 5, [2.0])
    np.testing.assert_allclose(coefficients, fit_reference_ridge(slice(None)))
    residuals = OUTPUTS - FEATURES @ coefficients
    np.testing.assert_allclose(factor.T @ factor, residuals.T @ residuals)


def test_roll_out_feeds_blocks_back_and_truncates_last_block():
    forecast = roll_out(lambda window, step: window + step + 1, np.array([[[0.0], [10.0]]]), 5)
    assert forecast.ravel().tolist() == [1, 11, 4, 14, 9]
