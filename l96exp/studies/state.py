"""The state and the result of a search at one sparsity."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from l96exp.evaluation.result import EvaluationResult
from l96exp.forecaster import Forecaster
from l96exp.models.base import Curves
from l96exp.studies.config import SearchConfig
from l96exp.studies.plateau import WINDOW_PARAMETER
from l96exp.studies.significance import Verdict
from l96exp.studies.sweep import FitRecord, Sweep, SweepSettings

if TYPE_CHECKING:
    import optuna  # slow, and `train` imports this module through `MlflowCallback`


@dataclass(frozen=True)
class CompletedFit:
    """A fit's scores, and loaders of its serialized model (None if it has none) and its loss curves."""

    record: FitRecord
    load_archive: Callable[[], bytes | None]
    load_curves: Callable[[], Curves]


@dataclass(frozen=True)
class FinalModel:
    """The recommended fit after its evaluation on test data.

    Attributes:
        metrics: Its test scores.
        validation: Its validation scores.
        load_model: Returns the forecaster that was refitted on all rows.
        evaluation: The arrays behind the scores. None if an earlier command computed them.
        run_id: The MLflow run with its scores, if the search is tracked.
        is_serializable: Whether that run holds the model too.
    """

    metrics: dict[str, float]
    validation: dict[str, float]
    load_model: Callable[[], Forecaster]
    evaluation: EvaluationResult | None = None
    run_id: str | None = None
    is_serializable: bool = True


@dataclass(frozen=True)
class SearchResult:
    """The outcome of a search at one sparsity. `final_model` is None if every fit diverged."""

    config: SearchConfig
    sweep: Sweep
    study: optuna.Study
    final_model: FinalModel | None


@dataclass
class SearchState:
    """The progress of a search. `fits` is authoritative: the Optuna trials and the `Sweep` are derived from it.

    Attributes:
        config: The inputs.
        study: The Optuna study.
        token: The identifier that links stored fits to that study.
        lag_one_test: The result of `run_lag_one_test` on the data.
        is_first_order: The result of `is_first_order` on the data.
        fits: The finished fits, in order of completion.
        tuned: The selected values of the parameters that `tune` names.
        final_model: The recommended fit, once it is tested.
        limit_metrics: The output of `build_limit_metrics`, once it is computed for a simulation.
    """

    config: SearchConfig
    study: optuna.Study
    token: str
    lag_one_test: Verdict
    is_first_order: bool
    fits: list[CompletedFit] = field(default_factory=list)
    tuned: dict[str, Any] = field(default_factory=dict)
    final_model: FinalModel | None = None
    limit_metrics: dict[str, float] = field(default_factory=dict)

    def build_sweep(self) -> Sweep:
        """Return the fits so far, with the settings that rank them."""
        config, evaluation = self.config, self.config.experiment.evaluation
        records = [fit.record for fit in self.fits]
        windows = [item.params[WINDOW_PARAMETER] for item in self.study.get_trials(False) if item.intermediate_values]
        settings = SweepSettings(
            **evaluation.weights.model_dump(),
            s=config.s,
            t_l_min=min([config.search_range.low, *windows]),
            t_l_max=max([config.search_range.high, *windows]),
            seeds=config.seed_count,
            tolerance=config.options.tolerance,
            own_weights=evaluation.custom_weights,
            has_ranking_errors=all("ranking_error" in record.metrics for record in records),
            has_gains=all("gain" in record.metrics for record in records),
            lead=config.lead,
            min_valid_steps=config.min_valid_steps,
            is_first_order=self.is_first_order,
            preset=config.preset,
            tuned=self.tuned,
        )
        test = self.final_model.metrics if self.final_model else {}
        sweep = Sweep(settings, config.dimension, records, test=test, lag_one_test=self.lag_one_test)
        sweep.set_limits(self.limit_metrics)
        return sweep

    def build_result(self) -> SearchResult:
        """Return a snapshot of the search."""
        return SearchResult(self.config, self.build_sweep(), self.study, self.final_model)
