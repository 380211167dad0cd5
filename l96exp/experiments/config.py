"""The configuration of an experiment: everything that determines a fit and its scores, except the window."""

import hashlib
import json
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from l96exp.data.dataset import Dataset, SplitName
from l96exp.data.sources import Source
from l96exp.evaluation import objective
from l96exp.evaluation.evaluator import Evaluator
from l96exp.evaluation.metrics import get_built_in_metrics
from l96exp.evaluation.metrics.base import Metric
from l96exp.models.base import Model
from l96exp.parameters.groups import ScoringParams, Weights


@dataclass(frozen=True)
class EvaluationConfig:
    """How forecasts are scored and ranked.

    Attributes:
        scoring: The leads and the number of forecast origins.
        weights: The weights of the built-in terms of the objective.
        custom_metrics: User-defined metrics, each with its weight.
    """

    scoring: ScoringParams
    weights: Weights
    custom_metrics: tuple[Metric, ...] = ()

    @property
    def custom_weights(self) -> dict[str, float]:
        """The weight of each user-defined metric, by name."""
        return {metric.name: metric.weight for metric in self.custom_metrics}

    @property
    def objective(self) -> objective.Objective:
        """The objective that ranks fits."""
        return objective.Objective.from_weights(self.weights, self.custom_weights)

    def build_evaluator(
        self, dataset: Dataset, split_name: SplitName, cache: MutableMapping[str, float] | None = None
    ) -> Evaluator:
        """Build the evaluator of one split. `cache` stores expensive statistics of the truth."""
        return Evaluator(dataset, split_name, self.scoring, self.custom_metrics, cache)


@dataclass(frozen=True)
class ExperimentConfig:
    """A data source, a model, a seed and an evaluation configuration."""

    source: Source
    model: Model
    seed: int
    evaluation: EvaluationConfig

    def get_identity(self) -> dict[str, Any]:
        """Return the parameters that two fits must share to be comparable. Objective weights are excluded."""
        custom = {"metric": ",".join(self.evaluation.custom_weights)} if self.evaluation.custom_metrics else {}
        return (
            self.source.identity
            | self.model.get_identity()
            | {"seed": self.seed}
            | self.evaluation.scoring.model_dump()
            | custom
        )

    def compute_code_version(self) -> str:
        """Return a digest of the versions that the model and the metrics declare."""
        metrics = {metric.name: metric.version for metric in (*get_built_in_metrics(), *self.evaluation.custom_metrics)}
        return compute_json_digest(
            {"model": self.model.get_results_version(), "scores": objective.VERSION, "metrics": metrics}
        )


def compute_json_digest(values: Mapping[str, Any]) -> str:
    """Return an 8-character digest of JSON-serializable values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:8]
