"""Ten independent repeats of a search on a weak signal. Usage: python -m benchmarks.search_reliability

The series is a slow AR(1) signal in white noise, so the gain of each window over climatology is known exactly. The
table gives the fraction of the best window's gain that the recommended window retains, and the fraction of the other
repeats whose recommendation lies in this one's 90% interval. The first table is for lead 50 alone, and the second,
on other series, for leads 1 to 50.
"""

import numpy as np
from scipy.linalg import solve_toeplitz, toeplitz
from scipy.signal import lfilter

import l96exp
from benchmarks.harness import print_table
from l96exp.arrays import Array

COEFFICIENT, NOISE_STD, ROW_COUNT = 0.99, 0.8, 20_000  # the signal has unit variance; the gain at lead 50 is 10%
LEAD_COUNT, MAX_WINDOW, REPEAT_COUNT = 50, 60, 10


def simulate_weak_signal(seed: int) -> Array:
    """Return the noisy series, of shape (ROW_COUNT,)."""
    innovations, noise = np.random.default_rng(seed).normal(size=(2, ROW_COUNT))
    return lfilter([np.sqrt(1 - COEFFICIENT**2)], [1, -COEFFICIENT], innovations) + NOISE_STD * noise


def compute_expected_gain(window: int, leads: Array) -> float:
    """Return the mean gain over climatology at `leads` of the iterated Yule-Walker autoregression of that order."""
    autocovariance = COEFFICIENT ** np.arange(window + leads.max())
    autocovariance[0] += NOISE_STD**2
    transition = np.eye(window, k=-1)
    transition[0] = solve_toeplitz(autocovariance[:window], autocovariance[1 : window + 1])
    weights = np.array([np.linalg.matrix_power(transition, lead)[0] for lead in leads])  # (leads, window)
    cross_covariances = autocovariance[leads[:, None] + np.arange(window)]
    explained = (weights * (2 * cross_covariances - weights @ toeplitz(autocovariance[:window]))).sum(axis=1)
    return float(1 - np.sqrt(1 - explained / autocovariance[0]).mean())


def measure_repeat(seed: int, lead: int | None) -> dict[str, float]:
    """Search one series with a linear autoregression, and return the search's metrics and `retained_gain`."""
    metrics = l96exp.search(
        data=simulate_weak_signal(seed),
        model="polynomial",
        degree=1,
        t_l_max=MAX_WINDOW,
        leads=LEAD_COUNT,
        lead=lead,
        workers=1,
        track=False,
    ).metrics
    leads = np.array([lead]) if lead else np.arange(1, LEAD_COUNT + 1)
    recommended, best = (compute_expected_gain(int(metrics[name]), leads) for name in ("recommended_t_l", "best_t_l"))
    return metrics | {"retained_gain": recommended / best}


def print_repeats(first_seed: int, lead: int | None) -> None:
    """Print a row for each repeat, with the fraction of the other repeats that its interval covers."""
    rows = [measure_repeat(first_seed + index, lead) for index in range(REPEAT_COUNT)]
    windows = np.array([row["recommended_t_l"] for row in rows])
    for index, row in enumerate(rows):
        others = np.delete(windows, index)
        row["coverage"] = np.mean((row["recommended_t_l_low"] <= others) & (others <= row["recommended_t_l_high"]))
    print_table(rows)


if __name__ == "__main__":
    print_repeats(0, LEAD_COUNT)
    print_repeats(REPEAT_COUNT, None)
