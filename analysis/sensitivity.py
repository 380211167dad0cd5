"""The curve under other objectives and tolerances. Usage: python analysis/sensitivity.py [STUDY]"""

import sys

import l96exp
from l96exp.reporting.interval_tables import pivot_intervals, print_and_save_table
from l96exp.reporting.study_figures import sensitivity_figure
from l96exp.reporting.study_tables import sensitivity_table
from l96exp.reporting.style import save

table = sensitivity_table(l96exp.load_studies(*sys.argv[1:2])[0])
print_and_save_table(pivot_intervals(table, "ranked by"), "sensitivity")
save(sensitivity_figure(table), "sensitivity")
