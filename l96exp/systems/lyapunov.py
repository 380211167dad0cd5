"""The leading Lyapunov exponent, by Benettin's method."""

import numpy as np

from l96exp.systems.simulator import NO_VARIABLES, Simulator

_RELATIVE_SEPARATION = 1e-9  # in the linear regime, and far above rounding error
_TRANSIENT_FRACTION = 0.05  # of the intervals, in which the separation aligns with the leading direction
_MIN_INTERVALS, _MAX_PASSES = 20, 8
_INCONCLUSIVE_GROWTH = (5, 200)  # e-foldings: enough to indicate chaos, but too few for a precise average


def estimate_leading_exponent(simulator: Simulator, sample_count: int, interval: int) -> float:
    """Estimate the exponent per time unit from two nearby trajectories.

    Args:
        simulator: The system.
        sample_count: The samples of one pass. While the total growth is inconclusive, further passes follow.
        interval: The samples between renormalizations of the separation.
    """
    rng = np.random.default_rng(0)
    pair = np.repeat(simulator.spin_up(rng), 2, axis=0)
    # The time t is not perturbed: a difference in t never decays, which would hide a negative exponent.
    variable_count = pair.shape[1] - simulator.system.is_time_dependent
    separation = _RELATIVE_SEPARATION * max(1.0, float(np.linalg.norm(pair[0, :variable_count])))
    direction = rng.normal(size=int(pair.shape[1]))
    direction[variable_count:] = 0
    interval_count, log_growths = max(_MIN_INTERVALS, sample_count // interval), list[float]()
    for _ in range(_MAX_PASSES):
        for _ in range(interval_count):
            pair[1] = pair[0] + direction * (separation / np.linalg.norm(direction))
            simulator.advance(pair, interval, NO_VARIABLES)
            direction = pair[1] - pair[0]
            if not direction.any():
                return -np.inf
            log_growths.append(np.log(np.linalg.norm(direction) / separation))
        if not _INCONCLUSIVE_GROWTH[0] < sum(log_growths) < _INCONCLUSIVE_GROWTH[1]:
            break
    return float(np.mean(log_growths[int(_TRANSIENT_FRACTION * interval_count) :]) / (interval * simulator.dt))
