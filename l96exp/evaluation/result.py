"""The result of an evaluation: a model's scores and the arrays needed to report them."""

import io
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.evaluation.evaluator import Evaluator
from l96exp.evaluation.learned_dynamics import DynamicsResult
from l96exp.evaluation.scores import Scores
from l96exp.models.base import Curves, LossAxes, Traces

HISTOGRAM_FILE = "tables/histogram.csv"  # the artifact that reports read


@dataclass
class EvaluationResult:
    """Test scores with their context, small enough to return from a worker. Arrays hold only the target channels."""

    scores: Scores  # on test data
    channels: tuple[str, ...]
    truth: Array  # the test split, (rows, channels); the forecast origins index its rows
    mean: Array  # (channels,)
    scale: Array  # (channels,); the standard deviation that normalizes errors
    step_unit: str  # the unit of an axis that counts steps, such as "steps of 1 day"
    decorrelation_steps: int
    lags: int  # the maximum lag of the autocorrelation
    data_notes: tuple[str, ...] = ()  # from the reader and the preprocessor
    validation: dict[str, float] = field(default_factory=dict)
    fit_tags: dict[str, str] = field(default_factory=dict)  # the fit's string-valued info, logged as tags
    statements: list[str] = field(default_factory=list)  # displayed with the scores
    curves: Curves = field(default_factory=dict)
    loss_axes: Mapping[str, LossAxes] = field(default_factory=dict)
    traces: Mapping[str, Traces] = field(default_factory=dict)
    valid_steps_by_window: Mapping[int, float] = field(default_factory=dict)  # on validation data, from one fit
    dynamics: DynamicsResult | None = None
    importance: pd.DataFrame | None = None  # on validation data, if it is cheap; see `compute_importance`
    sample: Array | None = None  # the start of one sampled trajectory, (steps, channels)

    @classmethod
    def from_scores(cls, scores: Scores, evaluator: Evaluator) -> EvaluationResult:
        """Combine `scores` with the data and the units of `evaluator`."""
        dataset, targets = evaluator.dataset, evaluator.targets
        return cls(
            scores,
            tuple(dataset.channels[index] for index in targets),
            evaluator.segment.values[:, targets],
            evaluator.mean[targets],
            evaluator.scale[targets],
            f"steps of {dataset.time_step}" if dataset.time_step and not dataset.is_simulated else "samples",
            dataset.decorrelation_steps,
            dataset.lags,
            dataset.notes,
        )

    @property
    def metrics(self) -> dict[str, float]:
        """The test metrics."""
        return self.scores.metrics

    def get_arrays(self) -> dict[str, Any]:
        """Return the truth, the forecasts and the rollout, by their exported names."""
        scores = self.scores
        arrays: dict[str, Any] = {"channels": np.array(self.channels), "truth": self.truth}
        if scores.forecasts is not None:
            arrays |= {"forecast_starts": scores.origins, "forecasts": scores.forecasts}
        if scores.rollout is not None:
            arrays |= {"rollout": scores.rollout, "rollout_start": scores.rollout_origin}
        return arrays

    def to_npz(self) -> bytes:
        """Return `get_arrays` as the content of an NPZ file."""
        np.savez(buffer := io.BytesIO(), allow_pickle=False, **self.get_arrays())
        return buffer.getvalue()
