"""The tests of whether history helps: their size and their power, on simulated series."""

from collections import Counter

import numpy as np
import pytest
from conftest import build_dataset, simulate_ar_process

import l96exp
from l96exp.studies.significance import (
    Verdict,
    combine_verdicts,
    compare_with_baseline,
    is_first_order,
    run_lag_one_test,
)
from l96exp.studies.sweep import FitRecord, Sweep, SweepSettings


def count_verdicts(coefficient, row_count, series_count=40):
    series = (simulate_ar_process({1: coefficient}, row_count, seed=seed) for seed in range(series_count))
    return Counter(run_lag_one_test(build_dataset(values)) for values in series)


def test_lag_one_test_detects_ar1_in_500_rows():
    assert count_verdicts(0.8, 500)[Verdict.HELPS] >= 39


@pytest.mark.parametrize("coefficient", [0.0, 1.0], ids=["white noise", "random walk"])
def test_lag_one_test_finds_negligible_gain_under_null_hypothesis(coefficient):
    counts = count_verdicts(coefficient, 500)
    assert counts[Verdict.HELPS] <= 1
    assert counts[Verdict.NEGLIGIBLE] >= 34


def test_lag_one_test_does_not_report_negligible_gain_in_60_rows():
    counts = count_verdicts(0.8, 60)
    assert counts[Verdict.NEGLIGIBLE] == 0
    assert counts[Verdict.INCONCLUSIVE] >= 20


def test_portmanteau_test_distinguishes_ar1_from_ar1_in_noise():
    signal, noise = (
        simulate_ar_process({1: coefficient}, 2000, seed=seed) for seed, coefficient in enumerate((0.9, 0))
    )
    assert is_first_order(build_dataset(signal))
    assert not is_first_order(build_dataset(signal + noise))


@pytest.mark.parametrize(("gain", "low", "high"), [(0, 0, 0.05), (0.15, 0.9, 1)])
def test_model_test_accounts_for_selection_among_ten_windows(gain, low, high):
    log_errors = np.random.default_rng(0).normal(0, 0.1, (400, 10, 12))
    log_errors[:, 3] -= gain
    rate = np.mean([compare_with_baseline(np.exp(log_error), np.ones(12)) == Verdict.HELPS for log_error in log_errors])
    assert low <= rate <= high


@pytest.mark.parametrize(
    ("errors", "lag_one_verdict", "expected"),
    [
        ([0.95] * 12, Verdict.NEGLIGIBLE, Verdict.HELPS),
        ([0.995] * 12, Verdict.NEGLIGIBLE, Verdict.NEGLIGIBLE),
        ([0.5, 1.4] * 6, Verdict.NEGLIGIBLE, Verdict.INCONCLUSIVE),
        ([0.5, 1.4] * 6, Verdict.HELPS, Verdict.HELPS),
        ([1.5] * 12, Verdict.HELPS, Verdict.NEGLIGIBLE),
    ],
)
def test_verdicts_combine(errors, lag_one_verdict, expected):
    assert combine_verdicts(compare_with_baseline(np.array([errors]), [1.0] * 12), lag_one_verdict) == expected


@pytest.mark.parametrize(("errors", "expected"), [([0.3, 0.6] * 6, 1), ([0.45] * 12, 8)], ids=["chance", "significant"])
def test_longer_window_must_be_significantly_better_than_shortest(errors, expected):
    def build_fit(window, block_errors):
        metrics = {"forecast_error": np.mean(block_errors), "climatology_forecast_error": 1.0, "diverged": 0.0}
        return FitRecord(window, 0, metrics, blocks={"model": block_errors, "without_history": [1.0] * 12})

    settings = SweepSettings(s=1, t_l_min=1, t_l_max=8, seeds=1, tolerance=0.05)
    sweep = Sweep(settings, 1, [build_fit(1, [0.5] * 12), build_fit(8, errors)], lag_one_test=Verdict.HELPS)
    assert sweep.recommend_window().recommended == expected


def test_search_reports_too_few_rows():
    result = l96exp.search(data=simulate_ar_process({1: 0.3}, 60), model="linear", workers=1, track=False)
    assert result.metrics == {"history_helps": 0}
    assert "too few rows to tell" in result.notes[0]


@pytest.mark.slow
def test_search_finds_window_1_for_ar1_in_500_rows():
    series = (simulate_ar_process({1: 0.8}, 500, seed=seed) for seed in range(20))
    results = (l96exp.search(data=values, model="linear", workers=1, track=False) for values in series)
    assert sum(result.metrics.get("recommended_t_l") == 1 for result in results) >= 18
