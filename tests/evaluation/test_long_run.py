"""The noise floors of long-run metrics on measured data with missing values."""

import numpy as np
from scipy.signal import lfilter

import l96exp


def test_noise_floors_skip_reference_segments_that_lack_a_channel():
    values = lfilter([1], [1, -0.5], np.random.default_rng(0).normal(size=(6000, 3)), axis=0)
    values[:1500, 0] = np.nan  # longer than the test split, and so than the first reference segment
    metrics = l96exp.train(data=values, model="linear", t_l=2, track=False).metrics
    for name in ("kl_divergence", "hist_diff_mean", "approx_entropy_error", "acf_error"):
        assert np.isfinite(metrics[f"floor_{name}"])
