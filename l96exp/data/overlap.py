"""Detection of train-test overlap, as when one file is a copy, an excerpt or an extension of another."""

from dataclasses import replace

import numpy as np

from l96exp.arrays import Array
from l96exp.data.dataset import Dataset
from l96exp.data.splits import MIN_FORECAST_COUNT
from l96exp.data.timescale import compute_lagged_products
from l96exp.data.windows import concatenate_segments
from l96exp.errors import UserError

_COMPARED_CHANNEL_COUNT = 3  # more than one, since a periodic or constant channel cannot identify a copy
_MIN_OVERLAP_ROWS = 8  # heuristic: fewer equal rows may be a coincidence
# Tolerances for a rounded copy: the squared difference of the increments relative to their squares, and the median
# difference of the values in standard deviations of the increments.
_INCREMENT_TOLERANCE, _VALUE_TOLERANCE = 2e-3, 0.1
# A periodic series matches at many shifts, and a straight line at a large fraction of them. Neither indicates a copy.
_MAX_MATCH_COUNT, _MAX_MATCH_FRACTION = 3, 0.25
_MAX_CANDIDATE_SHIFTS = 50  # bounds the cost of comparing values


def extract_seen_values(dataset: Dataset) -> Array:
    """Return the training and validation rows of the first target channels, (rows, channels)."""
    channels = dataset.targets[:_COMPARED_CHANNEL_COUNT]
    if dataset.all_rows and not np.isnan(dataset.all_rows.inputs).all(axis=1).any():  # one series without gaps
        return dataset.all_rows.values[: len(dataset.all_rows) - len(dataset.test) + dataset.test.context, channels]
    return concatenate_segments([dataset.reference, dataset.validation]).values[:, channels]


def drop_seen_rows(dataset: Dataset, seen: Array) -> Dataset:
    """Return the dataset without the test rows that also occur in `seen`, a result of `extract_seen_values`.

    Raises:
        UserError: Too few test rows remain.
    """
    test = dataset.test
    is_seen, origins = np.zeros(len(test), bool), test.find_origins(0, 1)
    for rows in np.split(origins, np.flatnonzero(np.diff(origins) > 1) + 1):
        for channel, seen_values in zip(dataset.targets, seen.T):
            is_seen[rows] |= _detect_copied_rows(test.values[rows, channel], seen_values)
    if not is_seen.any():
        return dataset
    unseen = np.flatnonzero(~is_seen[test.context :]) + test.context
    if len(unseen) and not is_seen[unseen[0] : unseen[-1] + 1].any():
        remaining = test.slice_rows(int(unseen[0]), int(unseen[-1]) + 1, test.context)
    else:
        remaining = test.transform(lambda array: np.where(is_seen[:, None], np.nan, array))
    if len(remaining.find_origins(0, 2 * dataset.decorrelation_steps)) < MIN_FORECAST_COUNT:
        raise UserError(
            f"The test split of {dataset.name} consists of rows that the model was trained on. "
            "Give data that extend beyond them, or omit data to score the model on its own test split."
        )
    note = f"Excluded {is_seen.sum():,} test rows that the model was trained on."
    return replace(dataset, test=remaining, notes=(*dataset.notes, note))


def _detect_copied_rows(values: Array, seen: Array) -> Array:
    """Return a mask of the `values` that equal a run of `seen`, comparing the increments at all shifts by FFT."""
    length = len(values)
    is_copied = np.zeros(length, bool)
    if length <= _MIN_OVERLAP_ROWS:
        return is_copied
    scale = np.nanstd(np.diff(seen)) or 1.0
    seen_increments = np.pad(np.diff(seen) / scale, length, constant_values=np.nan)
    increments = np.pad(np.diff(values) / scale, (0, len(seen_increments) - length + 1), constant_values=np.nan)

    def correlate_arrays(first: Array, second: Array) -> Array:
        return compute_lagged_products(np.nan_to_num(first), np.nan_to_num(second), len(seen_increments) - length)

    # `0 * x + 1` is 1 where x is observed, and NaN elsewhere.
    power = correlate_arrays(seen_increments**2, 0 * increments + 1)
    power += correlate_arrays(0 * seen_increments + 1, increments**2)
    overlap = correlate_arrays(np.abs(np.sign(seen_increments)), np.abs(np.sign(increments)))
    mismatch = (power - 2 * correlate_arrays(seen_increments, increments)) / np.maximum(power, 1e-300)
    mismatch[overlap.round() < _MIN_OVERLAP_ROWS] = np.inf
    if (mismatch < _INCREMENT_TOLERANCE).mean() > _MAX_MATCH_FRACTION:
        return is_copied
    # A smooth series also matches near the true shift, so only local minima count.
    padded = np.pad(mismatch, 1, constant_values=np.inf)
    shifts = np.flatnonzero((mismatch < _INCREMENT_TOLERANCE) & (mismatch <= padded[:-2]) & (mismatch <= padded[2:]))
    matches = []
    for shift in shifts[np.argsort(-overlap[shifts])[:_MAX_CANDIDATE_SHIFTS]]:
        rows = np.flatnonzero(~np.isnan(seen_increments[shift : shift + length - 1] + increments[: length - 1]))
        if np.nanmedian(np.abs(values[rows] - seen[rows + shift - length])) < _VALUE_TOLERANCE * scale:
            matches.append(slice(rows[0], rows[-1] + 2))
    for match in matches if len(matches) <= _MAX_MATCH_COUNT else ():
        is_copied[match] = True
    return is_copied
