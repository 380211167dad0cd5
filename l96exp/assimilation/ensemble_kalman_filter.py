"""The ensemble Kalman filter with perturbed observations, which needs no Jacobian."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from scipy.linalg import solve

from l96exp.arrays import Array


def run_ensemble_kalman_filter(
    advance_members: Callable[[Array], Array],
    members: Array,
    emissions: Iterable[Array],
    observed_indices: Array,
    noise_std: float | Array,
    rng: np.random.Generator,
    *,
    inflation: float = 1.0,
) -> Iterator[Array]:
    """Yield the analysis ensemble after each emission.

    With P the sample covariance of the forecast ensemble, each member becomes

        x ← x + P Hᵀ (H P Hᵀ + r I)⁻¹ (y + v − H x),      v ~ N(0, r I)

    Args:
        advance_members: Maps an ensemble to the next sample.
        members: The prior ensemble at the first emission, shape (members, n).
        emissions: Each of shape (m,).
        observed_indices: The state index of each emission channel.
        noise_std: √r, the standard deviation of the observation error: one value, or one for each channel.
        rng: The source of the perturbations v.
        inflation: The factor on the forecast anomalies, which compensates for sampling error.
    """
    for emission in emissions:
        anomalies = inflation * (members - (mean := members.mean(axis=0)))
        members = mean + anomalies
        cross_covariance = anomalies[:, observed_indices].T @ anomalies / (len(members) - 1)
        covariance = cross_covariance[:, observed_indices] + noise_std**2 * np.eye(len(observed_indices))
        perturbations = noise_std * rng.normal(size=(len(members), len(observed_indices)))
        innovations = emission + perturbations - perturbations.mean(axis=0) - members[:, observed_indices]
        members = members + innovations @ solve(covariance, cross_covariance, assume_a="pos")
        yield members
        members = advance_members(members)
