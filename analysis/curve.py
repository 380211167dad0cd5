"""The window against sparsity: searched models beside the optimal filter and the thesis.

Usage: python analysis/curve.py [START_OF_NAME ...]

Of the studies with such a name (by default, all), it draws those on the same data as the most recent one.
It writes curve.png, curve.pdf, curve.csv and curve.tex.
"""

import sys
from pathlib import Path

import l96exp
from l96exp.reporting.interval_tables import format_intervals, print_and_save_table
from l96exp.reporting.optimal_comparison import (
    build_optimal_comparison,
    plot_optimal_comparison,
    select_comparable_studies,
)
from l96exp.reporting.style import save
from l96exp.reporting.tables import CSV_DIGITS, csv_bytes

if not (studies := select_comparable_studies(l96exp.load_studies(), sys.argv[1:])):
    print(f"No study whose name starts with one of {sys.argv[1:] or ['']} recommends a window.", file=sys.stderr)
    sys.exit(2)

table = build_optimal_comparison(studies)
Path("curve.csv").write_bytes(csv_bytes(table, CSV_DIGITS))
windows = {name: format_intervals(table, name) for name in ("t_l_50", "t_l_80", "recommended_t_l")}
columns = ["series", "s", "dimension", *windows, "valid_time", "optimal_share"]
print_and_save_table(table.assign(**windows)[columns], "curve")
save(plot_optimal_comparison(table), "curve")
