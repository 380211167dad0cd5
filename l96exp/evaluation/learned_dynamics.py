"""What an evaluation reports of a model's learned dynamics: invariants, equations and a state estimate."""

from typing import NamedTuple

import pandas as pd

from l96exp.data.dataset import Dataset
from l96exp.data.series_scaling import find_series
from l96exp.forecaster import Forecaster
from l96exp.models.dynamics import compute_invariants, get_dynamics

_MAX_STATE_VALUES, _MAX_RING_VALUES = 200_000, 5000  # rows * channels; they bound the cost of the smoother


class DynamicsResult(NamedTuple):
    """The learned dynamics in the data's units.

    Attributes:
        metrics: The leading Lyapunov exponent and the Kaplan–Yorke dimension, each with the `_low` and `_high` end of
            its 95% interval. Empty if the dynamics do not fit the data.
        equations: As `Forecaster.get_equations`.
        states: As `Forecaster.estimate_state`, indexed by row number, at the start of the measured rows or of a
            simulation's test split.
        observations: The same rows of the data.
        latent_names: The variables that are defined only up to a change of coordinates.
    """

    metrics: dict[str, float]
    equations: pd.DataFrame
    states: pd.DataFrame
    observations: pd.DataFrame
    latent_names: list[str]


def evaluate_dynamics(forecaster: Forecaster, dataset: Dataset) -> DynamicsResult | None:
    """Return the results on `dataset`, or None if the model has not learned dynamics."""
    if (dynamics := get_dynamics(forecaster.fitted)) is None:
        return None
    invariants = compute_invariants(dynamics, forecaster.units.time_step)
    metrics = {
        name + suffix: value
        for name, estimate in (invariants._asdict() if invariants else {}).items()
        for suffix, value in zip(("", "_low", "_high"), estimate)
    }
    row_count = max(forecaster.window, (_MAX_RING_VALUES if dataset.ring else _MAX_STATE_VALUES) // dataset.dimension)
    segment = (dataset.all_rows or dataset.test).slice_rows(0, row_count)
    rows = pd.DataFrame(segment.values, columns=list(forecaster.channels)).rename_axis("row")
    pieces = [rows.iloc[series] for series in find_series(segment)] or [rows]
    states = pd.concat(forecaster.smooth_rows(piece.to_numpy()).set_axis(piece.index) for piece in pieces)
    latent_names = [
        name for name, variable in zip(states.columns, dynamics.get_variables()) if variable.channel is None
    ]
    return DynamicsResult(metrics, forecaster.get_equations(), states, pd.concat(pieces), latent_names)
