"""The model-independent part of an evaluation: forecast origins, targets, baselines and noise floors."""

import functools
from collections.abc import MutableMapping, Sequence

import numpy as np

from l96exp.arrays import Array, require_memory, subsample_evenly
from l96exp.data.dataset import Dataset, SplitName, compute_mean_and_scale
from l96exp.data.precision import round_to_float32
from l96exp.data.windows import Segment
from l96exp.errors import UserError
from l96exp.evaluation.baselines import Baselines
from l96exp.evaluation.long_run import LongRunTruth, get_long_run_skip_reason
from l96exp.evaluation.metrics import get_built_in_metrics
from l96exp.evaluation.metrics.base import ForecastMetric, LongRunMetric, Metric, MetricContext
from l96exp.models.base import Task, compute_forecast_errors
from l96exp.models.task import build_task
from l96exp.parameters.groups import ScoringParams

# Default numbers of origins. Those in measured data overlap, so more are needed for the same precision.
SIMULATED_ORIGIN_COUNT, MEASURED_ORIGIN_COUNT = 200, 1000
_MAX_FULL_DIMENSION, _MIN_STARTS = 42, 16  # errors average over the channels, so wider data need fewer origins
_MEASURED_VALUES = 2_000_000  # bounds their cost; long forecasts overlap so much that more origins add little
INITIAL_DECORRELATION_TIMES = 4  # decorrelation times; the first horizon at which the valid time is measured
_MAX_DECORRELATION_TIMES = 64  # bounds the horizon, and so the cost of measuring the valid time
_MIN_DECORRELATION_STEPS = 8  # the smallest that `estimate_decorrelation_time` returns
_MAX_LYAPUNOV_TIMES = 40  # float32 rounding errors saturate after log(1e7) = 16 Lyapunov times on average
_MAX_FORECAST_VALUES = 20_000_000  # bounds origins * horizon * channels; the default ring needs 200 * 2,400 * 40
_BYTES_PER_FORECAST_VALUE = 100  # a dozen float64 arrays: the model, the baselines, the targets and temporaries
# The horizon is at most the longest gap-free run divided by this, so that most rows remain valid origins.
_SIMULATED_HORIZON_DIVISOR, _MEASURED_HORIZON_DIVISOR = 8, 3


class Evaluator:
    """The origins, targets, baselines and noise floors of one split. The costly ones are computed on first use.

    Args:
        dataset: The data.
        split_name: The split to evaluate on.
        settings: The numbers of leads and origins.
        custom_metrics: Metrics to compute in addition to the built-in ones.
        cache: Stores entropies of the reference trajectory between runs.

    Attributes:
        origins: The forecast origins, as rows of `segment`.
        leads: The number of leads that `forecast_error` covers.
        horizon: The largest lead up to which the valid time is measured.
        long_run: The reference for the long-run metrics, or None for the reason in `long_run_skip_reason`.

    Raises:
        UserError: The split is too short for `leads`, or the forecasts would not fit in memory.
    """

    def __init__(
        self,
        dataset: Dataset,
        split_name: SplitName,
        settings: ScoringParams,
        custom_metrics: Sequence[Metric] = (),
        cache: MutableMapping[str, float] | None = None,
    ) -> None:
        self.dataset, self.split_name, self.targets = dataset, split_name, dataset.targets
        self.segment: Segment = getattr(dataset, split_name)
        self.leads = resolve_leads(dataset, settings)
        # The baselines are fitted to the same rows as the model, which rolling validation refits before the test.
        refit_segments = (refit.training for refit in dataset.refits if refit.part == split_name == "test")
        self._training_segment = next(refit_segments, dataset.reference)
        self.mean, self.scale = compute_mean_and_scale(self._training_segment.values, shared=dataset.ring is not None)

        values_per_origin = (
            max(self.leads, INITIAL_DECORRELATION_TIMES * dataset.decorrelation_steps) * dataset.dimension
        )
        measured_count = int(
            np.clip(_MEASURED_VALUES // values_per_origin, SIMULATED_ORIGIN_COUNT, MEASURED_ORIGIN_COUNT)
        )
        full_count = SIMULATED_ORIGIN_COUNT if dataset.is_simulated else measured_count
        wide_count = max(
            full_count * _MAX_FULL_DIMENSION // dataset.dimension, SIMULATED_ORIGIN_COUNT // len(self.targets)
        )
        origin_count = settings.starts or min(full_count, max(_MIN_STARTS, wide_count))
        self.horizon = max(self.leads, self._compute_horizon_limit(origin_count))
        origins = self.segment.find_origins(0, self.horizon if dataset.is_simulated else self.leads)
        self.origins = subsample_evenly(origins, origin_count)
        if not len(self.origins):
            raise UserError(f"The {split_name} split has no {self.leads} consecutive rows without a gap. Lower leads.")
        value_count = len(self.origins) * values_per_origin
        require_memory(
            _BYTES_PER_FORECAST_VALUE * value_count,
            f"Scoring {len(self.origins):,} forecasts",
            "Lower starts or leads.",
        )

        metrics = (*get_built_in_metrics(), *custom_metrics)
        self.forecast_metrics = [metric for metric in metrics if isinstance(metric, ForecastMetric)]
        self.long_run_skip_reason = get_long_run_skip_reason(dataset, split_name, self.mean, self.scale)
        context = MetricContext(dataset.lags, settings.entropy_variables, cache)
        long_run_metrics = [metric for metric in metrics if isinstance(metric, LongRunMetric)]
        self.long_run = (
            None if self.long_run_skip_reason else LongRunTruth(dataset, split_name, long_run_metrics, context)
        )

    @functools.cached_property
    def baselines(self) -> Baselines:
        """The fitted baselines."""
        is_refitted = self._training_segment is not self.dataset.reference
        refit_task = self._build_task(self._training_segment) if is_refitted else None
        return Baselines(self._build_task(self.dataset.reference), self.mean, self.scale, refit_task)

    @functools.cached_property
    def baseline_long_run(self) -> dict[str, float]:
        """The long-run metrics of a sampled linear autoregression, as `ar_<name>`."""
        truth = self.long_run
        assert truth
        origins, rng = self.snap_to_valid_origins(truth.origins[: len(truth.values)]), np.random.default_rng([0, 1])
        history, future = self._get_baseline_inputs(origins), self._get_future(origins, truth.steps)
        trajectories = self.baselines.sample_trajectories(history, truth.steps, rng, future)[..., self.targets]
        summaries = [] if truth.has_diverged(trajectories) else [truth.summarize(trajectories, cached=True)]
        metrics = truth.aggregate_metrics(map(truth.compute_distances, summaries))
        return {f"ar_{name}": value for name, value in metrics.items()}

    def forecast_baselines(self, origins: Array, steps: int) -> dict[str, Array]:
        """Return each baseline's forecast (origins, steps, targets), by name."""
        forecasts = self.baselines.forecast(self._get_baseline_inputs(origins), steps, self._get_future(origins, steps))
        return {name: forecast[..., self.targets] for name, forecast in forecasts.items()}

    def get_targets(self, origins: Array, steps: int) -> Array:
        """Return the true values (origins, steps, targets), with NaN where they are unobserved."""
        return self.segment.get_padded_targets(origins, steps)[..., self.targets]

    def compute_errors(self, forecast: Array, origins: Array) -> Array:
        """Return the errors (origins, steps) of `forecast` (origins, steps, targets), in standard deviations."""
        return compute_forecast_errors(forecast, self.get_targets(origins, forecast.shape[1]), self.scale[self.targets])

    def snap_to_valid_origins(self, origins: Array, among: Array | None = None) -> Array:
        """Move each of `origins` forward to the nearest of `among` (default: all rows with a complete history)."""
        valid_origins = self.segment.find_origins(0, 0) if among is None else among
        return valid_origins[np.minimum(np.searchsorted(valid_origins, origins), len(valid_origins) - 1)]

    def prepare(self) -> None:
        """Compute the cached baselines and noise floors now, for example in a thread while the model trains."""
        if self.long_run:
            _ = self.long_run.floor_distances
        if self.long_run and self.split_name == "test":
            _ = self.baseline_long_run
        _ = self.baselines.autoregression

    def _build_task(self, segment: Segment) -> Task:
        return build_task(self.dataset, segment, self.dataset.longest_window, self.leads, self.mean, self.scale)

    def _get_baseline_inputs(self, origins: Array) -> Array:
        return round_to_float32(self.segment.get_inputs(origins, self.baselines.window), self.mean, self.scale)

    def _get_future(self, origins: Array, steps: int) -> Array | None:
        return self.segment.get_future_inputs(origins, steps, self.dataset.exogenous)

    def _compute_horizon_limit(self, origin_count: int) -> int:
        """Return the longest horizon that the time scales, the memory and the length of the split allow."""
        memory_limit = _MAX_FORECAST_VALUES // (min(origin_count, SIMULATED_ORIGIN_COUNT) * self.dataset.dimension)
        longest_run = int(self.segment.count_remaining_rows(self.segment.find_origins(0, 0)).max(initial=0))
        divisor = _SIMULATED_HORIZON_DIVISOR if self.dataset.is_simulated else _MEASURED_HORIZON_DIVISOR
        return min(get_max_horizon(self.dataset), memory_limit, longest_run // divisor)


def get_max_horizon(dataset: Dataset) -> int:
    """Return the largest lead, in rows, at which forecast skill is measured on `dataset`."""
    lyapunov_horizon = round(_MAX_LYAPUNOV_TIMES / (dataset.lyapunov * dataset.dt)) if dataset.lyapunov else 0
    decorrelation_horizon = _MAX_DECORRELATION_TIMES * max(_MIN_DECORRELATION_STEPS, dataset.decorrelation_steps)
    return max(decorrelation_horizon, lyapunov_horizon, 2 * max(dataset.cycles, default=0))


def resolve_leads(dataset: Dataset, settings: ScoringParams) -> int:
    """Return the number of leads that `forecast_error` covers: `settings.leads`, or one decorrelation time.

    Raises:
        UserError: That is more than half of the test rows.
    """
    leads, max_leads = settings.leads or dataset.decorrelation_steps, (len(dataset.test) - dataset.test.context) // 2
    if leads > max_leads:
        raise UserError(f"leads may cover half of the test split, {max_leads} samples; got {leads}. Lower it.")
    return leads
