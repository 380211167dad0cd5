"""Preprocessing of measured rows: outlier masking, then imputation."""

from dataclasses import dataclass, field

import numpy as np

from l96exp.arrays import Array
from l96exp.data.imputation import Imputer
from l96exp.data.outliers import detect_outliers
from l96exp.data.windows import Segment

_MAX_EXAMPLES = 3  # outliers listed in a note


@dataclass(frozen=True)
class Preprocessor:
    """The fitted preprocessing. A forecaster stores it and applies it to every history.

    Attributes:
        outlier_thresholds: The result of `fit_outlier_thresholds`, (channels,).
        imputer: Fills masked outliers and short runs of missing values.
    """

    outlier_thresholds: Array = field(metadata={"key": "wild_limits"})
    imputer: Imputer = field(metadata={"key": "filler"})

    def transform_history(self, values: Array, channels: tuple[str, ...]) -> tuple[Array, list[str]]:
        """Return the model inputs for one evenly spaced series (rows, channels), and notes on what was changed."""
        is_outlier = detect_outliers(values, self.outlier_thresholds)
        segment = self.build_segment(values, is_outlier, np.arange(0))
        return segment.inputs, describe_outliers(values, is_outlier, channels) + describe_imputation(segment)

    def build_segment(self, values: Array, is_outlier: Array, breaks: Array) -> Segment:
        """Mask the outliers of one series and impute its inputs.

        Args:
            values: (rows, channels).
            is_outlier: A boolean mask of the same shape.
            breaks: The rows that follow a discontinuity in time. The row before each becomes a gap.
        """
        values = mask_values(values, is_outlier)
        if not len(breaks):
            return Segment(values, self.imputer.impute_missing(values))
        inputs = np.vstack([self.imputer.impute_missing(piece) for piece in np.split(values, breaks)])
        is_gap = np.isin(np.arange(len(values)), breaks - 1)[:, None]
        return Segment(mask_values(values, is_gap), mask_values(inputs, is_gap))


def mask_values(values: Array, mask: Array) -> Array:
    """Return `values` with NaN where `mask` is true, without a copy if it is nowhere true."""
    return np.where(mask, np.nan, values) if mask.any() else values


def describe_outliers(values: Array, is_outlier: Array, channels: tuple[str, ...]) -> list[str]:
    """Return a note that lists the first outliers, or no note if there are none."""
    rows, columns = np.nonzero(is_outlier)
    if not len(rows):
        return []
    examples = ", ".join(
        f"{values[row, column]:,.10g} in row {row + 1:,} of {channels[column]}"
        for row, column in zip(rows[:_MAX_EXAMPLES], columns)
    )
    subject = "1 outlier is" if len(rows) == 1 else f"{len(rows):,} outliers are"
    return [f"{subject} treated as missing: {examples}{', …' * (len(rows) > _MAX_EXAMPLES)}."]


def describe_imputation(segment: Segment) -> list[str]:
    """Return a note with the number of imputed values, or no note if there are none."""
    if not (count := int((np.isnan(segment.values) & ~np.isnan(segment.inputs)).sum())):
        return []
    return [
        f"Imputed {count:,} missing value{'s' * (count > 1)} ({count / segment.values.size:.2%}) from earlier rows. "
        "Imputed values are inputs only, never targets."
    ]
