"""`Forecaster`: a fitted model with its preprocessing, scaling and prediction intervals, in the data's units."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from l96exp.arrays import Array
from l96exp.data.outliers import detect_outliers
from l96exp.data.preprocessing import Preprocessor, mask_values
from l96exp.data.series_scaling import SeriesScaler
from l96exp.data.windows import count_trailing_valid_rows
from l96exp.errors import NoResultError, UserError
from l96exp.forecast_table import (
    ForecastRequest,
    build_forecast_request,
    build_forecast_table,
    build_sample_table,
    concatenate_series_tables,
    forecast_each_series,
    read_history,
    validate_count,
)
from l96exp.intervals.conformal import QUANTILES
from l96exp.intervals.prediction_intervals import PredictionIntervals
from l96exp.io import RawData
from l96exp.models.base import FittedModel, Model, roll_out_standardized
from l96exp.models.common.rollout import roll_out
from l96exp.models.dynamics import DataUnits, LearnedDynamics, build_equation_table, build_state_table, get_dynamics
from l96exp.packing import stored_as
from l96exp.parameters.groups import MAX_HORIZON
from l96exp.sampling_interval import SamplingInterval

_ENSEMBLE_SIZE = 16  # sampled rollouts; their standard deviation has a relative error of 18%
_MIN_RELATIVE_SPREAD = 1e-14  # keeps the spread of identical samples positive
_MAX_HISTORY_FACTOR = 4  # times the intervals' `history_length`; structural zeros are detected in this many rows
_MAX_LISTED_CHANNELS = 6
_PROBE_SIZE = 8  # a model counts as deterministic if this many samples of this length are all equal
_MAX_SAMPLING_ATTEMPTS = 5  # bounds the cost of redrawing diverged trajectories
_INTERVAL_WIDTH_IN_STDS = NormalDist().inv_cdf(QUANTILES[-1]) - NormalDist().inv_cdf(QUANTILES[0])


@dataclass(frozen=True, repr=False)
class Forecaster:
    """The type of `Result.model`, and the content of a logged model.

    Attributes:
        model: The model's parameters.
        fitted: The fitted model, which works on standardized values.
        window: The rows of history that the model reads (`t_l`).
        channels: The channel names.
        targets: The indices of the channels that are forecast; the others are only inputs.
        mean: The mean that standardizes the data, shape (n_channels,).
        scale: The standard deviation that standardizes the data, shape (n_channels,).
        decorrelation_steps: The decorrelation time in rows, which is the default horizon.
        sampling_interval: The time between the rows of the training data.
        series_column: The column that identified the series in the training data.
        preprocessor: The outlier masking and imputation that were fitted with the model.
        bands: The prediction intervals; None in a search's trial, or if the run stopped before their calibration.
        series_scaler: Per-series standardization, for a panel whose series differ greatly in size.
        reader_options: The name and value of each reader option that `train` was given.
        exogenous: The indices of the input channels whose future values are known.
    """

    model: Model
    fitted: FittedModel
    window: int
    channels: tuple[str, ...]
    targets: Array
    mean: Array
    scale: Array
    decorrelation_steps: int
    sampling_interval: SamplingInterval | None = None
    series_column: str | None = None
    preprocessor: Preprocessor | None = stored_as("cleaner", default=None)
    bands: PredictionIntervals | None = None
    series_scaler: SeriesScaler | None = None
    reader_options: tuple[tuple[str, str], ...] = ()
    exogenous: tuple[int, ...] = ()

    @property
    def time_step(self) -> str | None:
        """`sampling_interval` formatted for display, such as "30 minutes"."""
        return str(self.sampling_interval) if self.sampling_interval else None

    @property
    def is_shrunk(self) -> bool:
        """Whether forecasts are shrunk toward the naive forecast: not with baselines or known inputs of its own."""
        return not (getattr(self.fitted, "includes_baselines", False) or self.exogenous)

    @property
    def input_length(self) -> int:
        """The rows of history that `rollout` uses if it is given them; `window` rows suffice."""
        return max(self.window, self.series_scaler.history_length if self.series_scaler else 0)

    @property
    def units(self) -> DataUnits:
        """The units of value and time. Without a time axis, the time unit is one row."""
        time_step = self.sampling_interval.value if self.sampling_interval else 1.0
        return DataUnits(self.channels, self.mean, self.scale, time_step)

    def forecast(
        self,
        history: Any,
        horizon: int | None = None,
        bands: bool = True,
        seed: int = 0,
        future: Any = None,
        **reading: Any,
    ) -> pd.DataFrame:
        """Forecast the rows that follow a history.

        Args:
            history: An array, Series, DataFrame, DataArray or file, or a list of them; oldest row first.
            horizon: The number of steps. Default: `decorrelation_steps`, or all future rows of exogenous channels.
            bands: Whether to add each channel's quantiles, as `<name>_q05` to `<name>_q95`.
            seed: The seed of the sampled rollouts that scale the intervals of some models.
            future: The exogenous channels after `history`, in any form of `history`. Closing rows of `history` with
                empty targets mean the same.
            **reading: Reader options for `history`, such as `series_column`.

        Returns:
            One row per step, indexed by time, with each target channel's point forecast.

        Raises:
            UserError: `history` cannot be read or is too short, `horizon` is invalid, or a future value is missing.
            NoResultError: The model has no finite forecast for `history`.
        """
        request = self._build_request(history, horizon, future, reading)
        return build_forecast_table(forecast_each_series(self, request, bands, seed), request.series_column)

    def simulate(
        self, history: Any, steps: int, sample_count: int = 1, seed: int = 0, future: Any = None, **reading: Any
    ) -> pd.DataFrame:
        """Sample trajectories that continue a history. Unlike a point forecast, they keep the variability of the data.

        A model that draws no random numbers is run step by step, with Gaussian noise of the size of its one-step error
        added to each step.

        Args:
            history: As for `forecast`.
            steps: The length of each trajectory.
            sample_count: The number of trajectories.
            seed: The seed of the random draws.
            future: As for `forecast`.
            **reading: As for `forecast`.

        Returns:
            A column for each channel, indexed by `sample` and `time`, after the label of each of several series.

        Raises:
            UserError: As for `forecast`, or a count is out of range.
            NoResultError: The model's trajectories from `history` diverge.
        """
        validate_count("steps", steps, MAX_HORIZON)
        return build_sample_table(self, self._build_request(history, steps, future, reading), sample_count, seed)

    def estimate_state(self, history: Any, **reading: Any) -> pd.DataFrame:
        """Estimate every observed and hidden state variable at each row of a history, by Kalman smoothing.

        Hidden variables of `state_space` are defined only up to a change of coordinates.

        Args:
            history: As for `forecast`. It may have missing values.
            **reading: As for `forecast`.

        Returns:
            A row for each time of `history`, with a column for each variable and `<name>_std` for its uncertainty.

        Raises:
            UserError: `history` cannot be read, or the model has not learned dynamics.
        """
        self.require_dynamics("estimate_state")
        return self.smooth_series(read_history(history, self, reading))

    def get_equations(self) -> pd.DataFrame:
        """Return the learned equations, in the data's units of value and time.

        Hidden variables of `state_space` are defined only up to a change of coordinates, and so are their terms.

        Returns:
            The columns `variable`, `term`, `coefficient` and `standard_error`. The constant term is `1`.

        Raises:
            UserError: The model has not learned dynamics.
        """
        return build_equation_table(self.require_dynamics("get_equations"), self.units)

    def require_dynamics(self, purpose: str) -> LearnedDynamics:
        """Return the learned dynamics, or raise a `UserError` that names `purpose`, a method or a parameter."""
        if (dynamics := get_dynamics(self.fitted)) is None:
            raise UserError(
                f"{purpose} needs a model that has learned the dynamics; this {self.model.label} model has not. "
                "Train with model=state_space, or on a ring with model=hidden_state."
            )
        return dynamics

    def smooth_series(self, data: RawData) -> pd.DataFrame:
        """Return the table of `estimate_state` for a history that has been read."""
        tables = []
        for series in data.series:
            values, offsets = series.values, np.arange(1 - len(series.values), 1)
            if self.preprocessor:
                values = mask_values(values, detect_outliers(values, self.preprocessor.outlier_thresholds))
            table = pd.concat(map(self.smooth_rows, np.split(values, series.breaks)), ignore_index=True)
            tables.append(table.set_axis(series.time_axis.get_timestamps(offsets)) if series.time_axis else table)
        return concatenate_series_tables(tables, data.series, data.series_column)

    def smooth_rows(self, values: Array) -> pd.DataFrame:
        """Return the state table of evenly spaced `values`, (rows, channels), in which NaN marks a missing value."""
        units = self.units
        if self.series_scaler and len(complete := values[~np.isnan(values).any(axis=1)]):
            mean, scale = self.series_scaler.estimate(complete[None], self.mean, self.scale)
            units = units._replace(mean=mean[0, 0], scale=scale[0, 0])
        return build_state_table(self.require_dynamics("estimate_state"), values, units)

    def sample_trajectories(
        self, history: Array, steps: int, sample_count: int, seed: int = 0, future: Array | None = None
    ) -> Array:
        """Return the trajectories of `simulate`, (sample_count, steps, channels), for a history as in `predict`."""
        history, rng = self._select_valid_rows(history), np.random.default_rng(seed)
        histories = history[None, -self.input_length :].repeat(max(_PROBE_SIZE, sample_count), axis=0)
        futures = None if future is None else future[None].repeat(len(histories), axis=0)
        inputs = None if futures is None else futures[:_PROBE_SIZE]
        probe = self.rollout(histories[:_PROBE_SIZE], min(steps, _PROBE_SIZE), rng, inputs)
        is_deterministic = np.allclose(probe, probe[0], rtol=0, atol=_MIN_RELATIVE_SPREAD * self.scale)
        noise_stds = self._estimate_step_error(history, future) if is_deterministic else None
        samples = np.full((sample_count, steps, history.shape[1]), np.nan)
        for _ in range(_MAX_SAMPLING_ATTEMPTS):
            if not (count := (is_failed := ~np.isfinite(samples).all(axis=(1, 2))).sum()):
                break
            inputs = None if futures is None else futures[:count]
            samples[is_failed] = self._draw_samples(histories[:count], steps, rng, inputs, noise_stds)
        if not np.isfinite(samples).all():
            raise NoResultError(f"The model's trajectories from this history diverge within {steps} steps.")
        if self.bands:
            samples = self.bands.value_range.clip(histories[:sample_count], np.arange(1, steps + 1), samples)
        if future is not None:
            samples[..., self.exogenous] = future
        return samples

    def predict(
        self, history: Array, horizon: int, bands: bool, seed: int = 0, future: Array | None = None
    ) -> tuple[Array, Array | None]:
        """Forecast one preprocessed history.

        Args:
            history: Shape (n_rows, n_channels). The rows before its last NaN are ignored.
            horizon: The number of steps.
            bands: Whether to compute the quantiles.
            seed: As for `forecast`.
            future: The exogenous channels, shape (horizon, n_inputs), if the model has any.

        Returns:
            The point forecast, shape (horizon, n_channels), and the quantiles, shape (n_quantiles, horizon,
            n_channels), or None without intervals.

        Raises:
            UserError: `history` is too short, or `horizon` is out of range.
            NoResultError: The model has no finite forecast for `history`.
        """
        validate_count("horizon", horizon, MAX_HORIZON)
        history, futures = self._select_valid_rows(history), None if future is None else future[None]
        noise = self.bands.estimate_noise(history, self.scale) if self.bands else 0.0
        row_count = max(self.input_length, _MAX_HISTORY_FACTOR * self.bands.history_length if self.bands else 0)
        point, quantiles = self.predict_batch(history[None, -row_count:], horizon, bands, seed, noise, futures)
        if not np.isfinite(point).all():
            cause = "has not converged on" if np.isnan(point[0, 0]).any() else "diverges from"
            raise NoResultError(f"The model {cause} this history, so there is no forecast.")
        return point[0], None if quantiles is None else quantiles[:, 0]

    def predict_batch(
        self,
        histories: Array,
        horizon: int,
        bands: bool,
        seed: int = 0,
        noise: float = 0.0,
        future: Array | None = None,
    ) -> tuple[Array, Array | None]:
        """Forecast histories of equal length, without validating them.

        Args:
            histories: Shape (n_histories, n_rows, n_channels).
            horizon: The number of steps.
            bands: Whether to compute the quantiles.
            seed: As for `forecast`.
            noise: The histories' noise level in standard deviations; 0 for that of the training data.
            future: The exogenous channels, shape (n_histories, horizon, n_inputs), if the model has any.

        Returns:
            As `predict`, with an axis of histories before that of the steps.
        """
        if (intervals := self.bands) is None:
            return self.rollout(histories, horizon, future=future), None
        step_count = intervals.count_model_steps(horizon, noise) if self.is_shrunk else horizon
        output = self.rollout(histories, step_count, future=future)
        point = center = intervals.compute_center(histories, output, horizon, noise)
        if not self.is_shrunk:
            output = np.where(np.isfinite(output), output, center)
            point = intervals.value_range.clip(histories, np.arange(1, horizon + 1), output)
        if not bands:
            return point, None
        spread = self.compute_spread(histories, min(horizon, len(intervals.mean_spread)), seed, future)
        quantiles = intervals.compute_quantiles(histories, center, spread, noise)
        if not self.is_shrunk:
            quantiles[0], quantiles[-1] = np.minimum(quantiles[0], point), np.maximum(quantiles[-1], point)
        return point, quantiles

    def rollout(
        self, history: Array, steps: int, rng: np.random.Generator | None = None, future: Array | None = None
    ) -> Array:
        """Return the model's raw output, as `FittedModel.rollout` does, but in the data's units."""
        mean, scale = self.mean, self.scale
        if self.series_scaler:
            mean, scale = self.series_scaler.estimate(history[:, -self.series_scaler.history_length :], mean, scale)
        history = history[:, -self.window :]
        return roll_out_standardized(self.fitted, history, steps, rng, future, self.exogenous, mean, scale)

    def compute_spread(
        self, histories: Array, step_count: int, seed: int = 0, future: Array | None = None
    ) -> Array | None:
        """Return the standard deviation of sampled rollouts, or None unless the model sets `spread_tracks_error`."""
        if not (step_count and getattr(self.fitted, "spread_tracks_error", False)):
            return None
        members = histories[:, -self.input_length :].repeat(_ENSEMBLE_SIZE, axis=0)
        entropy = [seed]
        if self.bands and self.bands.seeds_by_history:
            # Calibration assumes independent sampling errors, and equal draws would repeat one error in every forecast.
            # Coarse rounding keeps the draws equal across interfaces that transmit the history with less precision.
            entropy += np.abs(np.rint(100 * (histories[0, -1] - self.mean) / self.scale)).astype(np.uint32).tolist()
        future = None if future is None else future[:, :step_count].repeat(_ENSEMBLE_SIZE, axis=0)
        samples = self.rollout(members, step_count, np.random.default_rng(entropy), future)
        spread = samples.reshape(len(histories), _ENSEMBLE_SIZE, step_count, -1).std(axis=1)
        return spread + _MIN_RELATIVE_SPREAD * self.scale

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the selected hyperparameters and diagnostics of the fit, and the model's assumption."""
        fit_info: dict[str, float | str] = getattr(self.fitted, "get_fit_info", dict)()
        return fit_info | {"assumption": self.model.assumption} if self.model.assumption else fit_info

    def _build_request(
        self, history: Any, horizon: int | None, future: Any, options: Mapping[str, Any]
    ) -> ForecastRequest:
        """Read and preprocess a history. The notes on it become warnings."""
        request = build_forecast_request(self, read_history(history, self, options), horizon, future, options)
        for note in (note for prepared in request.histories for note in prepared.notes):
            warnings.warn(note, stacklevel=3)
        return request

    def _select_valid_rows(self, history: Array) -> Array:
        if (valid_row_count := count_trailing_valid_rows(history)) < self.window:
            raise UserError(
                f"The model needs the last {self.window} rows without a gap; got {valid_row_count}. "
                "Give a longer history, or end it before the gap."
            )
        return history[-valid_row_count:]

    def _estimate_step_error(self, history: Array, future: Array | None) -> Array | None:
        """Return the standard deviation (channels,) that the interval at lead 1 implies, or None without intervals."""
        _, quantiles = self.predict(history, 1, True, future=future)
        return None if quantiles is None else (quantiles[-1, 0] - quantiles[0, 0]) / _INTERVAL_WIDTH_IN_STDS

    def _draw_samples(
        self, histories: Array, steps: int, rng: np.random.Generator, future: Array | None, noise_stds: Array | None
    ) -> Array:
        """Use the model's own sampling or, given `noise_stds`, feed noisy one-step forecasts back."""
        if noise_stds is None:
            return self.rollout(histories, steps, rng, future)
        noise_stds = np.where(np.isin(np.arange(len(noise_stds)), self.exogenous), 0, noise_stds)

        def sample_row(window: Array, step: int) -> Array:
            row = self.rollout(window, 1, future=None if future is None else future[:, step:])
            return row + noise_stds * rng.normal(size=row.shape)

        return roll_out(sample_row, histories, steps)

    def __repr__(self) -> str:
        names = [self.channels[index] for index in self.targets]
        listed = ", ".join(names if len(names) <= _MAX_LISTED_CHANNELS else [*names[:3], "…", names[-1]])
        step = f" of {self.time_step}" if self.time_step else ""
        fit_info = "".join(f"\n  {name}: {value}" for name, value in self.get_fit_info().items())
        return f"{self.model.label} forecaster of {listed}, from the last {self.window} rows{step}{fit_info}"
