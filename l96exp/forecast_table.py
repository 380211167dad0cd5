"""The one path from a history to the tables of a forecast, for Python, the `forecast` command and served models."""

import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pandas as pd

from l96exp.arrays import Array, require_memory
from l96exp.data.preprocessing import Preprocessor
from l96exp.data.windows import count_trailing_valid_rows
from l96exp.errors import UserError
from l96exp.intervals.conformal import QUANTILES
from l96exp.io import OptionMismatchError, RawData, RawSeries, expand_paths, read_data
from l96exp.io.future import FutureInputs
from l96exp.parameters.groups import MAX_HORIZON, MAX_SAMPLES
from l96exp.parameters.reader_options import ReaderOptions
from l96exp.sampling_interval import SamplingInterval

TABLE_BYTES_PER_VALUE = 32  # four float64 copies: the forecast, its target channels, its table, and the concatenation
_ROW_NUMBERS = SamplingInterval(1)  # a counter, which says nothing about the sampling interval


class InputSpec(Protocol):
    """What a model remembers of its training data, in order to read a history in the same way."""

    @property
    def channels(self) -> tuple[str, ...]: ...
    @property
    def sampling_interval(self) -> SamplingInterval | None: ...
    @property
    def series_column(self) -> str | None: ...
    @property
    def reader_options(self) -> tuple[tuple[str, str], ...]: ...


class Predictor(InputSpec, Protocol):
    """The part of `Forecaster` that this module uses."""

    @property
    def window(self) -> int: ...
    @property
    def targets(self) -> Array: ...
    @property
    def exogenous(self) -> tuple[int, ...]: ...
    @property
    def decorrelation_steps(self) -> int: ...
    @property
    def preprocessor(self) -> Preprocessor | None: ...
    def predict(
        self, history: Array, horizon: int, bands: bool, seed: int, future: Array | None
    ) -> tuple[Array, Array | None]: ...
    def sample_trajectories(
        self, history: Array, steps: int, sample_count: int, seed: int, future: Array | None
    ) -> Array: ...


@dataclass(frozen=True)
class History:
    """One series, prepared for a forecast.

    Attributes:
        series: The series as it was read, without the closing rows that hold future inputs.
        values: Its last evenly spaced rows after preprocessing, (rows, channels).
        future: The exogenous channels over the horizon, (horizon, inputs), or None if the model has none.
        notes: Messages about the preprocessing.
    """

    series: RawSeries
    values: Array
    future: Array | None
    notes: list[str]


@dataclass(frozen=True)
class ForecastRequest:
    """The validated histories of a forecast, with the names of their channels and of their series column."""

    histories: list[History]
    horizon: int
    channels: tuple[str, ...]
    series_column: str | None


@dataclass(frozen=True)
class SeriesForecast:
    """The forecast of the target channels of one series.

    Attributes:
        series: The series as it was read.
        names: The names of the target channels.
        history: The preprocessed history, (rows, targets).
        point_forecast: The point forecast, (steps, targets).
        quantiles: The quantiles, (quantiles, steps, targets), if they were computed.
        notes: Messages about the preprocessing.
    """

    series: RawSeries
    names: list[str]
    history: Array
    point_forecast: Array
    quantiles: Array | None
    notes: list[str]

    def get_time_index(self, first: int = 1) -> pd.Index:
        """Return the times from step `first` to the horizon. Step 0 is the last row of the history."""
        return _get_time_index(self.series, np.arange(first, len(self.point_forecast) + 1))


def read_history(history: Any, model: InputSpec, options: Mapping[str, Any]) -> RawData:
    """Read `history` for a trained model. `options` override the reader options of its training data.

    Raises:
        UserError: The history is unreadable, or differs from the model in its channels or its sampling interval.
    """
    data = read_with_stored_options(
        lambda merged: read_data(_expand_path(history), merged, model.channels, model.sampling_interval), model, options
    )
    validate_channels(model, data.channels)
    for series in data.series:
        validate_sampling_interval(model, series.sampling_interval)
    return data


def read_with_stored_options[T](read: Callable[[ReaderOptions], T], model: InputSpec, options: Mapping[str, Any]) -> T:
    """Call `read` with the model's reader options, overridden by `options`.

    A stored option that does not apply to the new data, such as a column that they lack, is dropped. `columns` is
    never reused, since the model's channels are matched by name.
    """
    stored = {"series_column": model.series_column} | dict(model.reader_options) | {"columns": None}
    while True:
        try:
            return read(ReaderOptions.validate_parameters(stored | dict(options)))
        except OptionMismatchError as error:
            if error.option in options or stored.pop(error.option, None) is None:
                raise


def build_forecast_request(
    model: Predictor, data: RawData, horizon: int | None, future: Any = None, options: Mapping[str, Any] | None = None
) -> ForecastRequest:
    """Preprocess every series. Among several, one with too short a history is skipped with a note.

    Args:
        model: The trained model.
        data: The result of `read_history`.
        horizon: The number of steps. Default: all future rows of exogenous channels, or else a decorrelation time.
        future: A table or file of the exogenous channels, if the closing rows of `data` do not hold them.
        options: The reader options that were given for `data`.

    Raises:
        UserError: `horizon` is invalid, or a future value is missing or has no use.
    """
    all_inputs = _read_future_inputs(model, data, future, options or {})
    if horizon is None:
        horizon = max([1, *(len(inputs.values) for inputs in all_inputs)]) if all_inputs else model.decorrelation_steps
    validate_count("horizon", horizon, MAX_HORIZON)
    histories, skipped_labels = [], list[str]()
    for inputs, series in itertools.zip_longest(all_inputs, data.series):
        series = inputs.history if inputs else series
        values, notes = series.values[max(series.breaks, default=0) :], list[str]()
        if model.preprocessor:
            values, notes = model.preprocessor.transform_history(values, data.channels)
        if count_trailing_valid_rows(values) < model.window and len(skipped_labels) + 1 < len(data.series):
            skipped_labels.append(str(series.label))
        else:
            histories.append(History(series, values, inputs.get_values(horizon) if inputs else None, notes))
    if skipped_labels:
        histories[0].notes.append(
            f"No forecast for series {', '.join(skipped_labels[:20])}: the model needs the last {model.window} "
            "rows without a gap."
        )
    return ForecastRequest(histories, int(horizon), data.channels, data.series_column)


def forecast_each_series(
    model: Predictor, request: ForecastRequest, bands: bool, seed: int, bytes_per_value: int = TABLE_BYTES_PER_VALUE
) -> list[SeriesForecast]:
    """Forecast every history of `request`.

    Args:
        model: The trained model.
        request: The histories and the horizon.
        bands: Whether to compute quantiles.
        seed: Seeds the sampling of a stochastic model.
        bytes_per_value: The memory that the caller needs for each cell of the output table.

    Raises:
        UserError: No history is long enough, or the output would not fit in memory.
    """
    targets, horizon, series_count = model.targets, request.horizon, len(request.histories)
    column_count = len(targets) * (1 + bands * len(QUANTILES)) + 2  # with the time and the series label
    require_memory(
        bytes_per_value * series_count * column_count * horizon,
        f"Forecasting {series_count:,} series of {len(targets):,} channels to horizon={horizon}",
        "Lower horizon, or forecast fewer series at a time.",
    )
    names, forecasts = [request.channels[index] for index in targets], []
    for history in request.histories:
        point_forecast, quantiles = model.predict(history.values, horizon, bands, seed, history.future)
        quantiles = None if quantiles is None else quantiles[..., targets]
        values = history.values[:, targets]
        forecasts.append(
            SeriesForecast(history.series, names, values, point_forecast[:, targets], quantiles, history.notes)
        )
    return forecasts


def build_forecast_table(forecasts: Sequence[SeriesForecast], series_column: str | None) -> pd.DataFrame:
    """Return one row for each step, indexed by time, or by series and time.

    A channel always keeps its name. A quantile or index name that would duplicate another gets `_` appended.
    """
    names = forecasts[0].names
    if forecasts[0].quantiles is not None:
        names = _make_unique([*names, *(f"{name}_q{100 * level:02.0f}" for name in names for level in QUANTILES)])
    tables = []
    for forecast in forecasts:
        values = forecast.point_forecast
        if forecast.quantiles is not None:
            values = np.hstack([values, forecast.quantiles.transpose(1, 2, 0).reshape(len(values), -1)])
        tables.append(pd.DataFrame(values, forecast.get_time_index(), names))
    return concatenate_series_tables(tables, [forecast.series for forecast in forecasts], series_column)


def build_sample_table(
    model: Predictor,
    request: ForecastRequest,
    sample_count: int,
    seed: int,
    bytes_per_value: int = TABLE_BYTES_PER_VALUE,
) -> pd.DataFrame:
    """Return sampled trajectories of all channels, indexed by sample and time, after any series label."""
    validate_count("sample_count", sample_count, MAX_SAMPLES)
    row_count = len(request.histories) * sample_count * (request.horizon + model.window)
    require_memory(
        bytes_per_value * row_count * (len(request.channels) + 3),  # with the three index levels
        f"Sampling {sample_count:,} trajectories of {request.horizon:,} steps",
        "Lower either number.",
    )
    tables = []
    for offset, history in enumerate(request.histories):  # each series gets its own random numbers
        samples = model.sample_trajectories(
            history.values, request.horizon, sample_count, seed + offset, history.future
        )
        times = _get_time_index(history.series, np.arange(1, request.horizon + 1))
        index = pd.MultiIndex.from_product([pd.RangeIndex(sample_count), times], names=["sample", "time"])
        tables.append(pd.DataFrame(samples.reshape(len(index), -1), index, list(request.channels)))
    return concatenate_series_tables(tables, [history.series for history in request.histories], request.series_column)


def concatenate_series_tables(
    tables: Sequence[pd.DataFrame], all_series: Sequence[RawSeries], series_column: str | None
) -> pd.DataFrame:
    """Stack one table for each series under its label. An index name that duplicates a column gets `_` appended."""
    table = tables[0]
    if len(tables) > 1 or series_column:
        table = pd.concat(tables, keys=[series.label for series in all_series], names=[series_column or "series"])
    return table.rename_axis(_make_unique([*table.columns, *table.index.names])[table.shape[1] :])


def validate_count(name: str, value: object, maximum: int) -> None:
    """Raise `UserError` unless the parameter `name` is an integer from 1 to `maximum`."""
    if not isinstance(value, int | np.integer) or not 1 <= value <= maximum:
        raise UserError(f"{name} must be a whole number from 1 to {maximum:,}; got {value!r}.")


def move_index_to_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return a forecast table with its series labels and times as leading columns."""
    return table.rename_axis([name or "index" for name in table.index.names]).reset_index(allow_duplicates=True)


def validate_channels(model: InputSpec, channels: Sequence[str]) -> None:
    """Raise `UserError` if the number of `channels` differs from the model's."""
    if len(channels) != len(model.channels):
        raise UserError(
            f"The model takes {len(model.channels)} channels; the data have {len(channels)}. Train on these data, or "
            f"set columns to one column for each of {', '.join(model.channels[:50])}, in that order."
        )


def validate_sampling_interval(model: InputSpec, interval: SamplingInterval | None) -> None:
    """Raise `UserError` if `interval` differs from the model's. Dates are not compared with a unitless interval."""
    expected = model.sampling_interval
    if (
        expected
        and interval
        and expected != interval
        and _ROW_NUMBERS not in (expected, interval)
        and (expected.unit or not interval.unit)
    ):
        raise UserError(
            f"The model was trained with a time step of {expected}; the data have {interval}. "
            "Resample them, or train on them. If only the unit differs, set time_column=none."
        )


def _read_future_inputs(model: Predictor, data: RawData, future: Any, options: Mapping[str, Any]) -> list[FutureInputs]:
    """Return the exogenous channels after each series, or an empty list if the model has none."""
    if not model.exogenous:
        if future is not None:
            raise UserError("future has no effect on a model without exogenous channels. Omit it, or train with some.")
        return []
    names = tuple(data.channels[index] for index in model.exogenous)
    parts = [series.split_closing_rows(model.targets) for series in data.series]
    if future is None:
        return [
            FutureInputs(history, names, rows[:, model.exogenous], "the history", len(history.values) + 1)
            for history, rows in parts
        ]
    if count := max(len(rows) for _, rows in parts):
        raise UserError(
            f"Future values come either from future or from closing rows with empty targets; got both, with {count} "
            "such rows. Remove those rows, or omit future."
        )
    source = pd.DataFrame(future) if isinstance(future, dict) else _expand_path(future)
    shared = {name: value for name, value in options.items() if name in ("date_format", "decimal", "missing")}
    try:
        table = read_with_stored_options(
            lambda merged: read_data(source, merged, names, model.sampling_interval), model, shared
        )
    except UserError as error:
        raise UserError(f"future: {error}") from None
    return [FutureInputs.from_table(series, table) for series in data.series]


def _expand_path(data: Any) -> Any:
    return expand_paths(os.fspath(data), Path.cwd()) if isinstance(data, str | os.PathLike) else data


def _get_time_index(series: RawSeries, offsets: Array) -> pd.Index:
    return series.time_axis.get_timestamps(offsets) if series.time_axis else pd.Index(offsets, name="lead")


def _make_unique(names: Sequence[Any]) -> list[Any]:
    """Append `_` to each name that repeats an earlier one, other than None."""
    unique_names: list[Any] = []
    used_names: set[str] = set()
    for name in names:
        while name is not None and name in used_names:
            name += "_"
        used_names.add(name)
        unique_names.append(name)
    return unique_names
