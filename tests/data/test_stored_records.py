"""Reading the in-memory measurements that a run stored."""

import io
from unittest import mock

import numpy as np
from conftest import build_dataset, simulate_ar_process

from l96exp.sampling_interval import SamplingInterval
from l96exp.tracking.datasets import load_record


def test_record_of_format_1_is_migrated():
    values = simulate_ar_process({1: 0.5}, 300)
    arrays = {"format": 1, "channels.0": "y", "series.0": values, "breaks.0": np.arange(0), "labels.0": ""}
    arrays |= {"split.ends.0.0": 210, "split.ends.0.1": 255, "split.longest_window": 75, "split.longest_lead": 15}
    arrays |= {"split.is_rolling": False, "split.is_by_trajectory": False, "time_step": "30 minutes"}
    np.savez(archive := io.BytesIO(), **arrays)
    dataset = build_dataset(load_record(mock.Mock(read_artifact=lambda *_: archive.getvalue()), "run"))
    assert dataset.sampling_interval == SamplingInterval(30, "minute")
    assert dataset.longest_window == 75
    assert np.array_equal(dataset.training.values, values[:210])
