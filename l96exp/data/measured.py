"""Building a `Dataset` from measured series.

Everything that is estimated for the evaluated model uses the training rows only, and no test value affects an earlier
row. The number of rows and the positions of the gaps, in all splits, bound the window and the leads.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from l96exp.arrays import Array
from l96exp.data.dataset import Dataset, Refit
from l96exp.data.imputation import Imputer
from l96exp.data.outliers import detect_outliers, fit_outlier_thresholds
from l96exp.data.patterns import select_observed_sites
from l96exp.data.preprocessing import Preprocessor, describe_imputation, describe_outliers, mask_values
from l96exp.data.splits import MIN_FORECAST_COUNT, MIN_ROW_COUNT, REFIT_FRACTIONS, Split, SplitSeries
from l96exp.data.timescale import (
    MIN_REPETITIONS,
    detect_seasonal_periods,
    detect_variation,
    estimate_decorrelation_time,
    get_candidate_periods,
    remove_level_shifts,
)
from l96exp.data.windows import Segment, concatenate_segments
from l96exp.errors import UserError
from l96exp.io import parse_column_names
from l96exp.parameters.groups import MAX_WINDOW, Observation

_MIN_IMPUTED_RUN_LENGTH = 8  # rows; runs of up to a decorrelation time are imputed if that is longer
_MIN_DECORRELATION_TIMES = 60  # that the data must span; bounds the estimated decorrelation time

type RowRanges = list[tuple[int, int]]  # (start, end) for each series


def build_measured_dataset(
    name: str,
    data: SplitSeries,
    observation: Observation,
    ring: int | None,
    seed: int,
    target: str | None,
    exogenous: str | None = None,
) -> Dataset:
    """Select, preprocess and split the observed channels.

    Args:
        name: The name of the dataset, for messages.
        data: The measurements.
        observation: Which sites are observed.
        ring: The number of sites, if the channels lie on a periodic lattice.
        seed: Seeds a random observation pattern.
        target: The comma-separated target channels, or None for all.
        exogenous: The comma-separated channels whose future values are known.

    Raises:
        UserError: The data are too short, have too many gaps, or have no varying target.
    """
    sites = select_observed_sites(ring or len(data.channels), observation.s, observation.pattern, seed)
    columns = _find_observed_columns(sites, len(data.channels), observation, ring)
    channels = tuple(data.channels[index] for index in columns)
    data = replace(data, channels=channels, series=tuple(values.take(columns, axis=1) for values in data.series))
    (target_names, exogenous_names), split = parse_channel_roles(target, exogenous, channels, ring), data.split
    inputs = [channels.index(name) for name in exogenous_names]
    _validate_row_count(name, data)

    training_series = [values[:end] for values, (end, _) in zip(data.series, split.ends) if end]
    thresholds = fit_outlier_thresholds(_stack_series(training_series), inputs)
    masked = [mask_values(values, detect_outliers(values, thresholds)) for values in training_series]
    train = concatenate_segments([Segment.from_values(values) for values in masked]).values
    _validate_training_rows(train, channels, target_names)
    max_decorrelation = sum(map(len, data.series)) // _MIN_DECORRELATION_TIMES
    decorrelation = min(estimate_decorrelation_time(remove_level_shifts(train), max_decorrelation), split.max_lead)
    max_window = _get_max_window(data)
    periods = detect_seasonal_periods(train, max_window, data.sampling_interval)
    preprocessor = Preprocessor(thresholds, Imputer.fit(train, periods, max(_MIN_IMPUTED_RUN_LENGTH, decorrelation)))
    final_thresholds = fit_outlier_thresholds(_stack_series(data.series), inputs)
    final_preprocessor = replace(preprocessor, outlier_thresholds=final_thresholds)
    segments, all_rows, notes = _preprocess_series(data, preprocessor, final_preprocessor)

    # A buffer of one decorrelation time makes the splits nearly independent, if the series is long enough.
    has_buffer = not (split.is_rolling or split.is_by_trajectory) and decorrelation < split.max_lead
    buffer = decorrelation if has_buffer else 0
    validation_ranges = [(start + buffer, end) for start, end in split.ends]
    test_ranges = [(end + buffer, len(segment)) for (_, end), segment in zip(split.ends, segments)]
    context = _choose_context(segments, [validation_ranges, test_ranges], split, max_window, decorrelation)
    training = _extract_split(segments, [(0, end) for end, _ in split.ends], 0)
    return Dataset(
        name=name,
        channels=channels,
        training=training,
        validation=_extract_split(segments, validation_ranges, context),
        test=_extract_split(segments, test_ranges, context),
        reference=training,
        decorrelation_steps=decorrelation,
        sites=sites,
        dt=data.sampling_interval.value if data.sampling_interval else 1.0,
        ring=ring,
        sampling_interval=data.sampling_interval,
        series_column=data.series_column,
        cycles=tuple(period for period in periods if period <= context),
        target_names=target_names,
        exogenous_names=exogenous_names,
        preprocessor=preprocessor,
        all_rows=all_rows,
        all_rows_preprocessor=final_preprocessor,
        refits=_build_refits(segments[0], split.ends[0], context) if split.is_rolling else (),
        notes=(*data.notes, *notes, *describe_imputation(all_rows)),
    )


def parse_channel_roles(
    target: str | None, exogenous: str | None, channels: tuple[str, ...], ring: int | None = None
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return `Dataset.target_names` and `Dataset.exogenous_names` from the parameters `target` and `exogenous`.

    Raises:
        UserError: A name is unknown or has both roles, no target is left, or the channels lie on a ring.
    """
    targets = tuple(parse_column_names(target, channels)) if target else ()
    if not exogenous:
        return targets, ()
    if ring:
        raise UserError(f"The sites of a ring are interchangeable, so none can be an input; got {exogenous=}. Omit it.")
    inputs = tuple(parse_column_names(exogenous, channels))
    if shared := [name for name in inputs if name in targets]:
        raise UserError(
            f"A channel cannot be both target and exogenous; got {shared[0]!r} in both. Remove it from one."
        )
    if not (targets := targets or tuple(name for name in channels if name not in inputs)):
        raise UserError(f"At least one channel must be forecast; {exogenous=} names all of them. Remove one from it.")
    return targets, inputs


def _stack_series(all_series: Sequence[Array]) -> Array:
    return all_series[0] if len(all_series) == 1 else np.vstack(all_series)


def _find_observed_columns(sites: Array, column_count: int, observation: Observation, ring: int | None) -> Array:
    """Return the columns at `sites`. The data hold either all sites of the ring or only the observed ones."""
    if ring in (None, column_count):
        return sites
    if len(sites) != column_count:
        raise UserError(
            f"The data have {column_count} channels, but ring={ring} with s={observation.s} and "
            f"pattern={observation.pattern} observes {len(sites)} sites. Set s or pattern to match the channels."
        )
    return np.arange(column_count)


def _validate_row_count(name: str, data: SplitSeries) -> None:
    counts = np.sum([(~np.isnan(values)).sum(axis=0) for values in data.series], axis=0)
    if counts.min() < MIN_ROW_COUNT:
        raise UserError(
            f"Training needs at least {MIN_ROW_COUNT} values in each channel; {data.channels[counts.argmin()]} in "
            f"{name} has {counts.min()}. Give a longer series, or exclude the channel with columns."
        )


def _validate_training_rows(train: Array, channels: tuple[str, ...], target_names: tuple[str, ...]) -> None:
    if (is_empty := np.isnan(train).all(axis=0)).any():
        raise UserError(
            f"Channel {channels[is_empty.argmax()]} has no value in the {len(train):,} training rows. "
            "Exclude it with columns, or remove the rows before its first value."
        )
    targets = target_names or channels
    if not {name for name, varies in zip(channels, detect_variation(train)) if varies}.intersection(targets):
        raise UserError(
            f"At least one target must vary in the {len(train):,} training rows; constant: {', '.join(targets[:10])}. "
            "Set another target, or remove the leading constant rows."
        )


def _get_max_window(data: SplitSeries) -> int:
    """Return the split's window limit, raised for a short series to cover a conventional seasonal period."""
    candidates = get_candidate_periods(data.sampling_interval) if data.split.is_rolling else ()
    periods = (period for period in candidates if MIN_REPETITIONS * period <= len(data.series[0]))
    return min(MAX_WINDOW, max(1, data.split.max_window, *periods))


def _preprocess_series(
    data: SplitSeries, preprocessor: Preprocessor, final_preprocessor: Preprocessor
) -> tuple[list[Segment], Segment, list[str]]:
    """Return each series as it is evaluated, all rows for the final refit, and notes on the outliers."""
    segments, final_segments, notes = [], [], []
    for values, breaks, label, (_, test_start) in zip(data.series, data.breaks, data.labels, data.split.ends):
        is_outlier = detect_outliers(values, preprocessor.outlier_thresholds)
        is_outlier[:test_start] = detect_outliers(values[:test_start], preprocessor.outlier_thresholds)
        is_final_outlier = detect_outliers(values, final_preprocessor.outlier_thresholds)
        segment = final = preprocessor.build_segment(values, is_outlier, breaks)
        if not np.array_equal(is_outlier, is_final_outlier):
            final = final_preprocessor.build_segment(values, is_final_outlier, breaks)
        is_test_outlier = is_outlier & (np.arange(len(values)) >= test_start)[:, None]
        if is_test_outlier.any():  # they are masked in the inputs, and stay in the targets
            segment = Segment(np.where(is_test_outlier, values, segment.values), segment.inputs)
        segments.append(segment)
        final_segments.append(final)
        outlier_notes = describe_outliers(values, is_outlier | is_final_outlier, data.channels)
        notes += [f"Series {label}: {note}" if label else note for note in outlier_notes]
    return segments, concatenate_segments(final_segments), notes


def _extract_split(segments: Sequence[Segment], ranges: RowRanges, context: int) -> Segment:
    """Concatenate the ranges, each preceded by `context` rows. A range too near the start supplies them itself."""
    pieces = [
        segment.slice_rows(max(start, context), end, context)
        for segment, (start, end) in zip(segments, ranges)
        if end > start
    ]
    return concatenate_segments(pieces or [segments[0].slice_rows(0, 0)])


def _choose_context(
    segments: Sequence[Segment], scored_ranges: list[RowRanges], split: Split, max_window: int, leads: int
) -> int:
    """Return a window of at most `max_window` rows that keeps half the origins (a quarter, if split by trajectory)."""

    def count_origins(window: int) -> Array:
        splits = (_extract_split(segments, ranges, window) for ranges in scored_ranges)
        return np.array([len(segment.find_origins(window, leads)) for segment in splits])

    max_counts = count_origins(1)
    if max_counts.min() < MIN_FORECAST_COUNT:
        raise UserError(
            f"The validation and the test split each need {MIN_FORECAST_COUNT} forecasts of {leads} rows without a "
            f"gap; they allow {max_counts.min()}. Give more rows, resample the series to a regular interval, or "
            "exclude channels with many missing values with columns."
        )
    min_counts = np.maximum(max_counts / (4 if split.is_by_trajectory else 2), MIN_FORECAST_COUNT)
    window = max_window
    while window > 1 and (count_origins(window) < min_counts).any():
        window = window * 3 // 4
    return window


def _build_refits(segment: Segment, ends: tuple[int, int], context: int) -> tuple[Refit, ...]:
    """Return the folds of rolling-origin validation, each trained on all earlier rows."""
    training_end, validation_end = ends
    fold_starts = (int(fraction * len(segment)) for fraction in REFIT_FRACTIONS)
    folds = (Refit("validation", context + start - training_end, segment.slice_rows(0, start)) for start in fold_starts)
    return (*folds, Refit("test", 0, segment.slice_rows(0, validation_end)))
