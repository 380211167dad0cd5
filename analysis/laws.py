"""Which law the curve follows. Usage: python analysis/laws.py [STUDY]"""

import sys

import l96exp
from l96exp.reporting.interval_tables import format_intervals, print_and_save_table
from l96exp.reporting.laws import laws_of, verdict
from l96exp.reporting.study_figures import laws_figure
from l96exp.reporting.study_tables import answers_table
from l96exp.reporting.style import save

curve = answers_table(l96exp.load_studies(*sys.argv[1:2])[0])
print_and_save_table(curve[["s", "dimension"]].assign(t_l=format_intervals(curve)), "laws_points")
print(verdict(laws := laws_of(curve, "s")))
if laws is not None:
    legend = "The columns low and high are 95% intervals." + " Some points are provisional." * any(curve["provisional"])
    print_and_save_table(laws, "laws", legend)
    save(laws_figure(curve, "s", laws), "laws")
