"""The `bursts` command: how estimation error scales with the window and with the number of examples."""

import pandas as pd

from l96exp.commands.result import Figures, Result
from l96exp.commands.result_logging import log_result
from l96exp.config.builders import open_store
from l96exp.config.command_parameters import Bursts
from l96exp.experiments.bursts import (
    RELATIVE_TOLERANCE,
    DesignPoint,
    build_design,
    fit_exponents,
    measure_estimation_error,
)
from l96exp.parallel import map_in_threads
from l96exp.reporting.experiment_figures import plot_burst_law
from l96exp.reporting.progress import show_progress
from l96exp.reporting.summary import Summary

_LAW_STATEMENT = (
    "The burst law says why short windows learn better: the estimation error of a polynomial of degree p grows as the "
    "window to the power p/2, and falls as the root of the number of examples."
)
_TABLE_LEGEND = (
    f"A prediction holds if the 95% interval of the measured exponent comes within {RELATIVE_TOLERANCE:.0%} of it. "
    'In the table, "law" is the exponent that the law predicts, and "count" that from the exact parameter count.'
)


def run(request: Bursts) -> Result:
    """Run the experiment and log it. The smoke preset uses a quarter of the examples and omits the network."""
    store, degrees = open_store(request), sorted(set(map(int, request.degree.split(","))))
    points = list(build_design(degrees, request.seeds, reduction=4 if request.preset == "smoke" else 1))
    with show_progress() as progress:
        task_id = progress.add_task("pairs of fits", total=len(points))

        def measure_point(point: DesignPoint) -> dict[str, object]:
            row = measure_estimation_error(point)
            progress.advance(task_id)
            return row

        errors = pd.DataFrame(map_in_threads(measure_point, points))
    table = fit_exponents(errors)
    names = table[["varied", "system", "model"]].agg("_".join, axis=1).str.replace(r"\W+", "_", regex=True)
    metrics = dict(zip("exponent_" + names.str.lower().str.replace("__", "_"), table["exponent"]))
    figures = Figures(lambda: {"bursts": plot_burst_law(errors, table)})
    result = Result(None, metrics, table, figures=figures)
    summary = Summary(
        " ".join([_LAW_STATEMENT, *_describe_agreement(table)]), [_TABLE_LEGEND], rows=_format_rows(table)
    )
    tables, parameters = {"exponents": table, "errors": errors}, request.model_dump(exclude={"track"})
    name = f"bursts degree={request.degree} seeds={request.seeds} preset={request.preset}"
    return log_result(result, lambda _: summary, store, "bursts", name, parameters, tables)


def _format_rows(table: pd.DataFrame) -> list[dict[str, object]]:
    return [
        {name: row[name] for name in ("system", "model", "varied")}
        | {
            "exponent": f"{row['exponent']:.2f} ± {row['high'] - row['exponent']:.2f}",
            "law": row["law"],
            "count": row["exact_count"],
        }
        for row in table.to_dict("records")
    ]


def _describe_agreement(table: pd.DataFrame) -> list[str]:
    claims = (
        ("window", "law_holds", "The exponent p/2 in the window"),
        ("window", "count_holds", "The root of the exact parameter count"),
        ("samples", "law_holds", "The exponent -1/2 in the samples"),
    )
    notes = []
    for varied, column, claim in claims:
        cases = table[(table["varied"] == varied) & (table[column] != "")]
        failed = "; ".join(f"{row.system}, {row.model}" for row in cases[cases[column] == "no"].itertuples())
        holding_count = int((cases[column] == "yes").sum())
        notes.append(
            f"{claim} holds in {holding_count} of {len(cases)} cases"
            + (f", and not in: {failed}." if failed and holding_count else ".")
        )
    return notes
