"""Studies side by side; by default all. Usage: python analysis/compare.py [START_OF_NAME ...]"""

import sys
from pathlib import Path

import l96exp
from l96exp.reporting.interval_tables import pivot_intervals, print_and_save_table
from l96exp.reporting.side_by_side import side_by_side_figure, side_by_side_table
from l96exp.reporting.style import save
from l96exp.reporting.tables import csv_bytes

answered = [study for study in l96exp.load_studies() if not study.curve().empty]
chosen = []
for start in sys.argv[1:] or [""]:
    matching = sorted((study for study in answered if study.name.startswith(start)), key=lambda study: study.name)
    if not matching:
        print(f"No study whose name starts with {start!r} recommends a window.", file=sys.stderr)
    chosen += matching
if not (studies := list({study.name: study for study in chosen}.values())):
    sys.exit(2)

table = side_by_side_table(studies)
print_and_save_table(pivot_intervals(table, "study"), "compare")
print(table[["study", "law_in_s", "law_in_dimension"]].drop_duplicates().to_string(index=False))
Path("compare.csv").write_bytes(csv_bytes(table, 6))
save(side_by_side_figure(studies, table), "compare")
