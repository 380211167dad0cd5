"""Synthetic studies with prescribed errors, for testing summaries and figures without fitting a model."""

import math

from l96exp.studies.sweep import FitRecord, StudyResult, Sweep, SweepSettings

LORENZ = {"system": "lorenz96", "n": 40, "forcing": 8, "dt": 0.01, "noise": 0, "pattern": "strided"}
BASELINES = {"persistence_forecast_error": 1.2, "climatology_forecast_error": 1.0, "ar_forecast_error": 0.9}
TEST = BASELINES | {"forecast_error": 0.45, "valid_steps": 96.0, "coverage_90": 0.9, "diverged": 0.0}


def build_sweep(errors, s=1, test=TEST, **metrics):
    """Return a sweep with the forecast errors `errors`, by window and seed. None is a diverged fit."""
    fits = [
        FitRecord(
            window, seed, BASELINES | {"forecast_error": error or 2.0, "diverged": float(error is None)} | metrics
        )
        for window, by_seed in errors.items()
        for seed, error in enumerate(by_seed)
    ]
    settings = SweepSettings(s=s, t_l_min=min(errors), t_l_max=max(errors), seeds=2, tolerance=0.05)
    return Sweep(settings, math.ceil(40 / s), fits, test=dict(test))


def build_sweep_recommending(window, s=1, seeds=2, **metrics):
    """Return a sweep that recommends `window`, which must be at least 2."""
    errors = {1: 0.9, window - 1: 0.8, window: 0.5, 3 * window: 0.49}
    return build_sweep({item: [error] * seeds for item, error in errors.items()}, s, **metrics)


def build_study(windows, model="delay_net", noise=0, **metrics):
    """Return a study of Lorenz 96 that recommends `windows` at s = 1, 2, ..., with the limit 7 * s."""
    sweeps = [build_sweep_recommending(window, s, **metrics) for s, window in enumerate(windows, 1)]
    for sweep in sweeps:
        sweep.limit = {noise or 0.001: (7.0 * sweep.settings.s,) * 3}
    return StudyResult(f"{model}-{noise}", LORENZ | {"model": model, "noise": noise}, sweeps, True)
