"""A twin experiment: an ensemble Kalman filter with the true, nonlinear equations, on noisy observations of the truth.

It is what a practical filter achieves, and so a lower bound on the optimal filter's skill. All errors are in
climatological standard deviations.
"""

from typing import NamedTuple

import numpy as np

from l96exp.arrays import Array
from l96exp.assimilation.ensemble_kalman_filter import run_ensemble_kalman_filter
from l96exp.assimilation.optimal_filter import RECOVERY_ERROR, ObservationModel
from l96exp.assimilation.standardized_system import StandardizedSystem

_MEMBERS_PER_VARIABLE, _ENSEMBLE_SIZE_BOUNDS = 10, (100, 400)  # far more than variables, so no localization is needed
_INFLATION = 1.01  # per sample; without it, 2 of 4 runs on Lorenz 96 at s = 4 and 1% noise did not converge


class TwinOutput(NamedTuple):
    """The result of one run."""

    recovery_window: float  # the number of samples from which the error stays below `RECOVERY_ERROR`; inf if never
    valid_steps: Array  # (windows,)


def run_twin_experiment(
    system: StandardizedSystem,
    state: Array,
    observation: ObservationModel,
    scored_count: int,
    windows: Array,
    max_lead: int,
    valid_error: float,
    rng: np.random.Generator,
) -> TwinOutput:
    """Filter from a climatological ensemble, and forecast from the ensemble mean after each of the windows.

    Args:
        system: The dynamics.
        state: The true state at the first sample.
        observation: What each sample observes.
        scored_count: The recovery error is that of this many leading variables.
        windows: In increasing order.
        max_lead: A forecast that is still valid here counts with this many steps.
        valid_error: A forecast is valid until its root mean square error on the observed variables exceeds this.
        rng: The source of the observation noise and of the ensemble.
    """
    following = system.integrate(state[None].copy(), windows[-1] - 1, np.arange(len(state)))[0]
    truth = np.vstack([state, following]) / system.scale
    emissions = truth[:, observation.indices]
    emissions += observation.noise_std * rng.normal(size=emissions.shape)
    member_count = int(np.clip(_MEMBERS_PER_VARIABLE * len(state), *_ENSEMBLE_SIZE_BOUNDS))
    members = rng.choice(system.states, member_count) / system.scale
    low, high = (function(system.states, axis=0) / system.scale for function in (np.min, np.max))
    if system.is_time_dependent:
        members[:, -1] = truth[0, -1] + np.linalg.norm(system.covariance_factor[-1]) * rng.normal(size=member_count)
        low[-1], high[-1] = -np.inf, np.inf
    low, high = low - 1, high + 1

    def advance_members(ensemble: Array) -> Array:
        # An update can leave the basin of attraction. Such a member is kept within one deviation of the attractor.
        advanced = system.advance_states(ensemble * system.scale) / system.scale
        return np.clip(np.where(np.isfinite(advanced), advanced, ensemble), low, high)

    errors, valid_steps = list[float](), []
    analyses = run_ensemble_kalman_filter(advance_members, members, emissions, *observation, rng, inflation=_INFLATION)
    for true_state, analysis in zip(truth, analyses):
        mean = analysis.mean(axis=0)
        errors.append(np.sqrt(np.square(mean - true_state)[:scored_count].mean()))
        if len(errors) in windows:
            state, error = true_state * system.scale, (mean - true_state)[None]
            valid_steps.append(system.count_valid_steps(state, error, observation.indices, max_lead, valid_error)[0])
    recovered_count = int(np.logical_and.accumulate(np.array(errors[::-1]) < RECOVERY_ERROR).sum())
    is_recovered = recovered_count >= len(errors) / 4  # a short final run can be chance
    return TwinOutput(len(errors) - recovered_count + 1 if is_recovered else np.inf, np.array(valid_steps))
