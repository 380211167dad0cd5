"""The square-root and ensemble filters, against closed forms and statsmodels."""

import itertools
import math

import numpy as np
import pytest
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

from l96exp.assimilation.ensemble_kalman_filter import run_ensemble_kalman_filter
from l96exp.assimilation.optimal_filter import RECOVERY_ERROR, ObservationModel, find_recovery_window
from l96exp.assimilation.square_root_filter import accumulate_propagators, assimilate_block, propagate_covariance_factor

OBSERVED, NOISE_STD = np.array([0, 2]), 0.3


def find_window(jacobian, noise_std):
    """Observe the first variable of a time-invariant system, for 1,000 samples in chunks of 10."""
    chunks, n = itertools.repeat(np.tile(jacobian, (10, 1, 1)), 100), len(jacobian)
    return find_recovery_window(chunks, np.eye(n), ObservationModel(np.arange(1), noise_std), n)


def run_statsmodels(jacobians, emissions):
    kalman = KalmanFilter(2, 3, tolerance=0)
    kalman.bind(emissions.copy())
    kalman["design"], kalman["obs_cov"] = np.eye(3)[OBSERVED], NOISE_STD**2 * np.eye(2)
    kalman["transition"] = jacobians.transpose(1, 2, 0)
    kalman.initialize_known(np.zeros(3), np.eye(3))
    return kalman.filter()


@pytest.mark.parametrize("noise_std", [0.05, 0.55, 2.01])
def test_recovery_window_of_a_constant_state(noise_std):
    """After k observations its variance is 1 / (1 + k / noise²)."""
    assert find_window(np.eye(1), noise_std) == math.floor(noise_std**2 * (RECOVERY_ERROR**-2 - 1)) + 1


def test_recovery_window_of_a_rotation_follows_its_observability_gramian():
    rotation = np.array([[np.cos(0.05), np.sin(0.05)], [-np.sin(0.05), np.cos(0.05)]])

    def compute_error(count):
        rows = np.array([np.linalg.matrix_power(rotation, k)[0] for k in range(count)]) / 0.2
        return np.sqrt(np.trace(np.linalg.inv(np.eye(2) + rows.T @ rows)) / 2)

    expected = next(count for count in itertools.count(1) if compute_error(count) < RECOVERY_ERROR)
    assert find_window(rotation, 0.2) == expected


def test_unobservable_state_is_never_recovered():
    assert find_window(np.eye(2), 0.2) == np.inf


def test_square_root_covariances_match_statsmodels():
    jacobians = np.random.default_rng(0).normal(size=(40, 3, 3))
    expected = run_statsmodels(jacobians, np.zeros((40, 2)))
    variances = propagate_covariance_factor(np.eye(3), jacobians, OBSERVED, NOISE_STD)
    np.testing.assert_allclose(variances, np.diagonal(expected.filtered_state_cov), atol=1e-9)

    factors, blocks = np.eye(3)[None], list(accumulate_propagators(jacobians))
    assert len(blocks) > 1
    for propagators in blocks:
        assimilate_block(factors, propagators, OBSERVED, NOISE_STD)
    np.testing.assert_allclose(factors[0] @ factors[0].T, expected.predicted_state_cov[..., -1], atol=1e-9)


def test_large_ensemble_matches_statsmodels():
    rng = np.random.default_rng(0)
    transition, emissions = np.eye(3) + 0.3 * rng.normal(size=(3, 3)), NOISE_STD * rng.normal(size=(4, 2))
    expected = run_statsmodels(np.tile(transition, (4, 1, 1)), emissions)
    prior = rng.normal(size=(50_000, 3))
    *_, members = run_ensemble_kalman_filter(lambda x: x @ transition.T, prior, emissions, OBSERVED, NOISE_STD, rng)
    np.testing.assert_allclose(members.mean(axis=0), expected.filtered_state[:, -1], atol=0.01)
    np.testing.assert_allclose(np.cov(members.T), expected.filtered_state_cov[..., -1], rtol=0.03, atol=1e-3)
