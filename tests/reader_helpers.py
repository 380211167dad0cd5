"""Helpers shared by the tests of l96exp.io."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from l96exp.errors import UserError
from l96exp.io import read_data
from l96exp.parameters.reader_options import ReaderOptions
from l96exp.sampling_interval import SamplingInterval


def read_source(data, channels=(), interval=None, **options):
    source = Path(data).absolute() if isinstance(data, str) else data
    return read_data(source, ReaderOptions(**options), channels, SamplingInterval.parse(interval))


def read_text(text, channels=(), interval=None, **options):
    Path("saved.csv").write_text(text, "utf-8", newline="")
    return read_source("saved.csv", channels, interval, **options)


def get_advised_options(text, **options):
    """Return each `parameter=value` in the error for this text as a dictionary, unquoted as a shell would."""
    with pytest.raises(UserError) as error:
        read_text(text, **options)
    advice = re.findall(r"\b(\w+)=('[^']*'|\S+?)(?=[.,;]?(?: |$))", str(error.value))
    return [{name: shlex.split(value)[0]} for name, value in advice]


def get_values(data):
    (series,) = data.series
    return series.values


def get_time_axis(data):
    return data.series[0].time_axis


def format_interval(data):
    interval = data.series[0].sampling_interval
    return interval and str(interval)


def get_next_times(data, count=1):
    return get_time_axis(data).get_timestamps(np.arange(1, count + 1))


def are_equal(actual, expected):
    return np.array_equal(actual, np.asarray(expected, dtype=float), equal_nan=True)


def generate_noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def build_daily_table(row_count=60):
    """Return dates and two channels whose scales differ by a factor of 1,000."""
    flow, level = generate_noise(2, row_count)
    dates = pd.date_range("2001-01-01", periods=row_count)
    return pd.DataFrame({"date": dates, "flow": 5000 + 1000 * flow, "level": level})
