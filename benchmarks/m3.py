"""Usage: python -m benchmarks.m3 DATA_DIRECTORY [--count N] [--development]

The default model's MASE on the monthly series of the M3 competition (Makridakis and Hibon 2000), beside statsmodels'
Theta and seasonal naive. Those two are told the period of 12; the default model gets an array without dates.
"""

import argparse
import contextlib
import io
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
from statsmodels.tsa.forecasting.theta import ThetaModel

from benchmarks.harness import print_table
from benchmarks.series import forecast_series
from l96exp.arrays import Array

PERIOD, HORIZON = 12, 18
MIN_HISTORY_ROWS = 48  # the shortest history of the competition


def compute_scores(history: Array, future: Array) -> dict[str, float]:
    """Return each method's MASE on one series, and the default model's processor seconds."""
    start_time = time.process_time()
    with contextlib.redirect_stdout(io.StringIO()):
        forecasts = {"auto": forecast_series(history, HORIZON)}
    seconds = time.process_time() - start_time
    forecasts["theta"] = ThetaModel(history, period=PERIOD).fit().forecast(HORIZON).to_numpy()
    forecasts["seasonal naive"] = np.resize(history[-PERIOD:], HORIZON)
    scale = np.abs(history[PERIOD:] - history[:-PERIOD]).mean()
    return {name: np.abs(forecast - future).mean() / scale for name, forecast in forecasts.items()} | {
        "seconds": seconds
    }


def main() -> None:
    """Print the mean scores and their standard errors."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--count", type=int, help="use the first N series of a fixed random order")
    parser.add_argument("--development", action="store_true", help="forecast the end of each history, not its future")
    arguments = parser.parse_args()
    rows, all_series = [], json.loads((arguments.directory / "m3_monthly.json").read_text())
    for series in (
        all_series[index] for index in np.random.default_rng(0).permutation(len(all_series))[: arguments.count]
    ):
        values = np.array(series["history"] + ([] if arguments.development else series["future"]), float)
        if len(values) >= MIN_HISTORY_ROWS + HORIZON:
            rows.append(compute_scores(values[:-HORIZON], values[-HORIZON:]))
    scores = pd.DataFrame(rows).eval("difference = auto - theta")
    print_table(scores.agg(["count", "mean", "sem"]).reset_index(names="statistic"))


if __name__ == "__main__":
    main()
