"""The figures and tables of an evaluation. Matplotlib is slow to import, so that happens on first use."""

from typing import TYPE_CHECKING

from l96exp.evaluation.result import EvaluationResult

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


def build_figures(evaluation: EvaluationResult) -> dict[str, Figure]:
    """Return every figure of an evaluation, by name."""
    from l96exp.reporting.model_figures import plot_evaluation

    return dict(plot_evaluation(evaluation))


def build_importance_figure(importance: pd.DataFrame) -> Figure:
    """Return the figure of `Result.importance`."""
    from l96exp.reporting.model_structure_figures import plot_importance

    return plot_importance(importance)


def build_artifacts(evaluation: EvaluationResult) -> dict[str, bytes]:
    """Return the rendered figures and tables of an evaluation, by artifact path."""
    from l96exp.reporting.model_tables import build_evaluation_tables
    from l96exp.reporting.style import render_figure

    images = {f"figures/{name}.png": render_figure(figure) for name, figure in build_figures(evaluation).items()}
    return images | build_evaluation_tables(evaluation)
