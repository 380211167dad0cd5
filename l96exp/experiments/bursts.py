"""Kosheleva and Kreinovich's law: estimation error grows as window^(degree / 2) and falls as samples^(-1/2).

Estimation error is a fit's distance from the best model of its class. Two fits to independent data have independent
estimation errors, so the root mean square difference of their predictions, divided by √2, estimates it.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy import signal, stats

from l96exp.arrays import Array
from l96exp.data.dataset import compute_mean_and_scale
from l96exp.data.simulated import simulate_dataset
from l96exp.data.windows import Segment
from l96exp.models.base import Task
from l96exp.models.common.channel_grouping import ChannelGrouping
from l96exp.models.common.monomials import build_monomial_index, count_monomials, evaluate_monomials
from l96exp.models.common.ridge import solve_ridge
from l96exp.models.delay_net.fitting import fit_one_step_network
from l96exp.parameters.groups import Simulation

_AR_SYSTEM = "AR(2)"
SYSTEMS = (_AR_SYSTEM, "Lorenz 96, s=1", "Lorenz 96, s=4")
_NETWORK_NAME = "delay_net"
_NOISE = 0.05  # the law is about noisy data
_SAMPLE_COUNTS = (2000, 4000, 8000, 16_000)
RELATIVE_TOLERANCE = 0.15  # a prediction holds if the confidence interval comes within this fraction of it
_WINDOWS = (2, 3, 4, 6, 8, 12, 16)
_MAX_FEATURES = 800  # far fewer than the samples, as the law assumes
_RING_INPUTS = 3  # a site and one neighbor on each side
_COMPARED_EXAMPLES = 4000  # examples on which two fits are compared
_NETWORK_CONFIG = {"width": 80, "depth": 3, "steps": 400}  # small, since every point needs two fits
_NETWORK_JITTER = 1e-14  # negligible, so that the fit is not regularized
_AR_DENOMINATOR, _AR_STD = (1, -0.5, 0.3), 0.66  # the standard deviation is that for uniform shocks on [-1, 1]


@dataclass(frozen=True)
class DesignPoint:
    """One pair of fits.

    Attributes:
        system: One of `SYSTEMS`.
        degree: The polynomial's degree; None for the network.
        varied: The axis that the point belongs to: "window" or "samples".
        window: The number of lagged samples that are inputs.
        samples: The number of training examples.
        pair: The index of the replicate.
    """

    system: str
    degree: int | None
    varied: str
    window: int
    samples: int
    pair: int


def build_design(degrees: Sequence[int], pair_count: int, reduction: int = 1) -> Iterator[DesignPoint]:
    """Yield each window at the largest sample count, and each sample count at the shortest window.

    Args:
        degrees: The polynomial degrees.
        pair_count: The number of replicates.
        reduction: Divides the sample and feature counts. Above 1, the network is omitted.
    """
    for system, pair, degree in itertools.product(SYSTEMS, range(pair_count), [*degrees, None]):
        if degree is None and (system == _AR_SYSTEM or reduction > 1):
            continue
        inputs = 1 if system == _AR_SYSTEM else _RING_INPUTS
        windows = [w for w in _WINDOWS if count_monomials(inputs * w, degree or 1) <= _MAX_FEATURES // reduction]
        windows = windows if len(windows) >= 3 else [1, 2, 3]
        yield from (DesignPoint(system, degree, "window", w, _SAMPLE_COUNTS[-1] // reduction, pair) for w in windows)
        yield from (DesignPoint(system, degree, "samples", windows[0], n // reduction, pair) for n in _SAMPLE_COUNTS)


def measure_estimation_error(point: DesignPoint) -> dict[str, object]:
    """Return the point's fields with its estimation error, in standard deviations, and its parameter count."""
    task, grouping = _build_task(point.system, 0)
    origins = task.validation_segment.sample_origins(
        point.window, 0, grouping.count_origins(_COMPARED_EXAMPLES), np.random.default_rng(0)
    )
    history = task.validation_segment.get_inputs(origins, point.window)
    predict: Callable[..., Array] = _predict_with_polynomial if point.degree else _predict_with_network
    first, second = (predict(point, 2 * point.pair + half, history) for half in (0, 1))
    count = count_monomials(grouping.count_inputs(point.window), point.degree) if point.degree else np.nan
    model = f"degree {point.degree}" if point.degree else _NETWORK_NAME
    return vars(point) | {"model": model, "parameters": count, "error": np.sqrt(np.square(first - second).mean() / 2)}


def fit_exponents(points: pd.DataFrame) -> pd.DataFrame:
    """Return the mean log-log slope over replicates, with its 95% t interval, beside the predicted exponents."""
    rows = []
    for (system, model, varied), group in points.groupby(["system", "model", "varied"], sort=False):
        slopes = [_fit_log_slope(pair[varied], pair["error"]) for _, pair in group.groupby("pair")]
        low, high = stats.t.interval(0.95, len(slopes) - 1, np.mean(slopes), stats.sem(slopes))
        law = group["degree"].iloc[0] / 2 if varied == "window" else -0.5
        count_exponent = _fit_log_slope(group[varied], np.sqrt(group["parameters"] / group["samples"]))
        row = {
            "system": system,
            "model": model,
            "varied": varied,
            "exponent": np.mean(slopes),
            "low": low,
            "high": high,
        }
        holds = {
            "law_holds": _classify_agreement(law, low, high),
            "count_holds": _classify_agreement(count_exponent, low, high),
        }
        rows.append(row | {"law": law, "exact_count": count_exponent} | holds)
    return pd.DataFrame(rows)


def _fit_log_slope(x: pd.Series, y: pd.Series) -> float:
    return float(stats.linregress(np.log(x), np.log(y)).slope)


def _classify_agreement(predicted: float, low: float, high: float) -> str:
    tolerance = RELATIVE_TOLERANCE * abs(predicted)
    return "" if np.isnan(predicted) else "yes" if low - tolerance <= predicted <= high + tolerance else "no"


@functools.lru_cache(maxsize=4)
def _build_task(system: str, draw: int) -> tuple[Task, ChannelGrouping]:
    """The standardized series, of which `draw` selects the training split."""
    if system == _AR_SYSTEM:
        shocks = np.random.default_rng(draw).uniform(-1, 1, size=(2, 200_000, 1))
        train, validation = signal.lfilter([1], _AR_DENOMINATOR, shocks, axis=1) / _AR_STD
        task = Task.from_arrays(train, validation, window=0, leads=1)
    else:
        data = simulate_dataset(
            Simulation(s=int(system[-1]), noise=_NOISE, steps=100_000, test_steps=10_000, draw=draw)
        )
        mean, scale = compute_mean_and_scale(data.reference.values, shared=True)
        train, validation = (
            Segment.from_values((split.values - mean) / scale) for split in (data.training, data.validation)
        )
        task = Task(train, validation, 0, data.decorrelation_steps, 1, data.sites, data.ring, data.targets)
    return task, ChannelGrouping.from_task(task, reach=_RING_INPUTS // 2)


def _predict_with_polynomial(point: DesignPoint, draw: int, history: Array) -> Array:
    task, grouping = _build_task(point.system, draw)
    monomial_index = build_monomial_index(grouping.count_inputs(point.window), point.degree or 1)

    def compute_features(histories: Array) -> Array:
        inputs = grouping.embed_delays(histories)[grouping.index_neighbors(len(histories))].reshape(
            len(histories) * grouping.group_count, -1
        )
        return evaluate_monomials(np.ascontiguousarray(inputs.T), monomial_index)

    rng = np.random.default_rng([draw, point.window, point.samples])
    origins = task.training_segment.sample_origins(point.window, 1, grouping.count_origins(point.samples), rng)
    design, targets = (
        compute_features(task.training_segment.get_inputs(origins, point.window)),
        grouping.group_rows(task.training_segment.get_targets(origins, 1)),
    )
    return compute_features(history).T @ solve_ridge(np.hstack([design @ design.T, design @ targets]))


def _predict_with_network(point: DesignPoint, draw: int, history: Array) -> Array:
    task, grouping = _build_task(point.system, draw)
    task, rng = replace(task, window=point.window), np.random.default_rng([draw, point.window])
    forecast = fit_one_step_network(
        task, grouping, examples=point.samples, **_NETWORK_CONFIG, jitter=_NETWORK_JITTER, rng=rng
    )
    return forecast(history, 1)
