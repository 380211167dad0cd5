"""The return type of every command. pandas is slow to import, so only the methods that need it do."""

from __future__ import annotations  # `inspect.signature` would otherwise evaluate names that are imported lazily

import functools
import html
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from l96exp.arrays import Array

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure

    from l96exp.forecaster import Forecaster


class Figures(Mapping[str, "Figure"]):
    """Matplotlib figures by name. They are plotted on first access.

    Args:
        plot: Plots all figures but those of `costly`.
        costly: A function for each figure that is plotted only when it is itself accessed.
    """

    def __init__(
        self, plot: Callable[[], Mapping[str, Figure]] = dict, costly: Mapping[str, Callable[[], Figure]] | None = None
    ) -> None:
        self._plot = functools.cache(plot)
        self._costly = {name: functools.cache(function) for name, function in (costly or {}).items()}

    def __getitem__(self, name: str) -> Figure:
        return self._costly[name]() if name in self._costly else self._plot()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._plot(), *self._costly]))

    def __len__(self) -> int:
        return len(self._plot().keys() | self._costly.keys())

    def __repr__(self) -> str:
        return f"Figures({', '.join(self)})"


@dataclass(frozen=True, repr=False)
class Result:
    """The result of a command. Fields that do not apply to the command are empty or None.

    Attributes:
        run_id: The MLflow run, or None with `track=False`.
        metrics: The scores on test data, or the recommendation of a search.
        table: The command's main table.
        tables: Further tables by name. A search has `window_by_lead`.
        validation: The scores on validation data, for model selection.
        arrays: `truth`, `forecasts`, `forecast_starts`, `rollout` and `rollout_start`.
        figures: Matplotlib figures by name.
        notes: The summary sentence, then the warnings and the notes on the data.
        shown: The rows of the summary table.
        study: The Optuna study of a search at one sparsity.
        load_model: The loader behind `model`.
        load_importance: The function behind `importance`.
    """

    run_id: str | None
    metrics: dict[str, float] = field(default_factory=dict)
    table: pd.DataFrame | None = None
    validation: dict[str, float] = field(default_factory=dict)
    arrays: dict[str, Array] = field(default_factory=dict)
    figures: Figures = field(default_factory=Figures)
    notes: Sequence[str] = ()
    shown: Sequence[Mapping[str, object]] = ()
    study: Any = None
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    load_model: Callable[[], Forecaster | None] = lambda: None
    load_importance: Callable[[], pd.DataFrame | None] = lambda: None

    @functools.cached_property
    def model(self) -> Forecaster | None:
        """The fitted model, from `train`, `evaluate` and a one-sparsity `search`."""
        return self.load_model()

    @functools.cached_property
    def importance(self) -> pd.DataFrame | None:
        """From `train`: `channel`, `importance` and `longest_lag`, by permutation on validation data.

        `importance` is the rise of the error without the channel, in standard deviations, and `longest_lag` the oldest
        row that matters. Both are 0 for a channel without a significant effect. It may be measured on first access.
        """
        return self.load_importance()

    def __repr__(self) -> str:
        from l96exp.reporting.tables import format_text_table

        run_line = [f"Run {self.run_id}"] if self.run_id else []
        return "\n".join([*self.notes, *([format_text_table(self.shown)] if self.shown else []), *run_line]) or "Result"

    def _repr_html_(self) -> str:
        import pandas as pd

        from l96exp.reporting.tables import find_nonempty_columns, format_cell

        cells = pd.DataFrame(self.shown, dtype=object).map(format_cell)
        table = cells[find_nonempty_columns(self.shown)].to_html(index=False) if self.shown else ""
        return "".join(f"<p>{html.escape(note)}</p>" for note in self.notes) + table
