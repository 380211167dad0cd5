"""The data structures of a report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd
from matplotlib.figure import Figure

from l96exp.reporting.labels import ReportLabels
from l96exp.studies.sweep import StudyResult


@dataclass(frozen=True)
class Section:
    """One section. `data` is written to `<name>.csv`, and the figure to `<name>.png` and `<name>.pdf`."""

    name: str
    title: str
    caption: str
    draw: Callable[[], Figure] | None = None
    data: pd.DataFrame | None = None
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # by heading
    collapsed_tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # by heading; hidden until opened
    finding: str = ""  # a sentence for the top of the page


@dataclass(frozen=True)
class ReportData:
    """The inputs of a report."""

    study: StudyResult
    labels: ReportLabels
    others: Sequence[StudyResult] = ()  # the store's other studies
    model_run: str | None = None  # the run of the tested model at the first sparsity
    model_tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)  # the tables of that run, by artifact path
