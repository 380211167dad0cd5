"""The style of all figures: the colorblind-safe palette of Okabe and Ito, and no math parsing of users' text."""

import contextlib
import contextvars
import functools
import io
import math
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from cycler import cycler
from matplotlib.container import ErrorbarContainer
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from l96exp.outputs import write_file

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
MARKERS = "osD^vPX"
MODEL_COLOR, ACCENT_COLOR, LINEAR_COLOR = COLORS[:3]
TRUTH_COLOR, MUTED_COLOR = "#000000", "#8C8C8C"
WINDOW_LABEL = "window t_l (samples)"
SPARSITY_LABEL = "sparsity s (one variable in s is observed)"
PANEL_SIZE = (5.2, 3.5)  # inches; at this size the text is legible on a phone too
_MIN_FIGURE_WIDTH = 4.4  # inches; narrower figures clip their legends

_STYLE: Any = {
    "axes.prop_cycle": cycler(color=COLORS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 10.5,
    "figure.titlesize": 11,
    "figure.labelsize": 10,
    "font.size": 10,
    "legend.fontsize": 9.5,
    "legend.columnspacing": 1.2,
    "legend.frameon": False,
    "lines.linewidth": 1.3,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,
    "text.parse_math": False,
}
_lock = threading.RLock()  # Matplotlib's rcParams are global
_is_narrow = contextvars.ContextVar("is_narrow", default=False)


def apply_style[**Arguments, Returned](draw: Callable[Arguments, Returned]) -> Callable[Arguments, Returned]:
    """Decorate a plotting function to run under the project's rcParams, leaving the caller's unchanged."""

    @functools.wraps(draw)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Returned:
        with _lock, matplotlib.rc_context(_STYLE):
            return draw(*args, **kwargs)

    return wrapper


@contextlib.contextmanager
def use_narrow_layout() -> Iterator[None]:
    """Stack the panels of figures created inside the block, for narrow screens."""
    token = _is_narrow.set(True)
    try:
        yield
    finally:
        _is_narrow.reset(token)


def create_panels(
    count: int = 1, columns: int = 1, size: tuple[float, float] = PANEL_SIZE, **subplot_options: Any
) -> tuple[Figure, Any]:
    """Create a figure and a list of `count` axes, each of `size` inches."""
    columns = min(columns, count)
    if _is_narrow.get():
        columns = min(columns, 1 if count <= 4 else 2)
        size = (0, min(size[1], 3) if columns == 1 else 1.8)
    rows = math.ceil(count / columns)
    figure = Figure((max(_MIN_FIGURE_WIDTH, size[0] * columns), size[1] * rows + 0.4), layout="constrained")
    axes = figure.subplots(rows, columns, squeeze=False, **subplot_options).ravel()
    for unused in axes[count:]:
        unused.remove()
    return figure, list(axes[:count])


def set_log_scale(axes: Any, axis_names: str, sparse: bool = False) -> None:
    """Make the x or y axes logarithmic with decimal labels, after plotting. `sparse` uses fewer ticks."""
    for name in axis_names:
        getattr(axes, f"set_{name}scale")("log")
        axis = getattr(axes, f"{name}axis")
        low, high = sorted(axis.get_view_interval())
        ticks: tuple[float, ...]
        ticks = (1.0,) if high > 1000 * low else (1.0, 2.0, 5.0) if high > 6 * low else (1, 1.5, 2, 3, 4, 5, 7)
        ticks = ((1.0, 3.0) if high < 300 * low else (1.0,)) if sparse and high > 6 * low else ticks
        axis.set_major_locator(LogLocator(subs=ticks))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axis.set_minor_formatter(NullFormatter())


def add_legend(figure: Figure, columns: int = 4) -> None:
    """Add one legend for all panels below them, with up to `columns` columns."""
    entries = [entry for axes in figure.axes for entry in zip(*axes.get_legend_handles_labels())]
    entries.sort(key=lambda entry: not isinstance(entry[0], ErrorbarContainer))  # series with error bars come first
    handles = {label: handle for handle, label in entries}
    widths = [0.55 + 0.068 * len(label) for label in handles]  # estimated, in inches

    def fits_figure(count: int) -> bool:
        return sum(max(column, default=0) for column in np.array_split(widths, count)) <= figure.get_figwidth()

    columns = next(filter(fits_figure, range(columns, 1, -1)), 1)
    figure.legend(list(handles.values()), list(handles), loc="outside lower center", ncols=columns)
    figure.set_figheight(figure.get_figheight() + 0.2 * (math.ceil(len(handles) / columns) - 1))


@apply_style
def render_figure(figure: Figure, file_format: str = "png") -> bytes:
    """Return the figure as the content of a PNG or PDF file."""
    buffer, dpi = io.BytesIO(), 120 if figure.get_figwidth() > 1.1 * PANEL_SIZE[0] else 150
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # a column's name may be in any script
        # With a layout engine, `savefig` draws the figure twice. The next format reuses this layout.
        if engine := figure.get_layout_engine():
            figure.set_dpi(dpi)
            engine.execute(figure)
            figure.set_layout_engine(None)
        figure.savefig(buffer, format=file_format, dpi=dpi)
    return buffer.getvalue()


def save(figure: Figure, stem: str) -> None:
    """Write `<stem>.png` and `<stem>.pdf`."""
    for file_format in ("png", "pdf"):
        write_file(Path(f"{stem}.{file_format}"), render_figure(figure, file_format))
