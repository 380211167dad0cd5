"""Every window tried, at every sparsity. Usage: python analysis/windows.py [STUDY]"""

import sys

import l96exp
from l96exp.reporting.interval_tables import format_intervals, print_and_save_table
from l96exp.reporting.study_figures import heat_map
from l96exp.reporting.study_tables import answers_table, windows_table
from l96exp.reporting.style import save
from l96exp.reporting.sweep_figures import marked_table

study = l96exp.load_studies(*sys.argv[1:2])[0]
for sweep in study.sweeps:
    if sweep.in_range():
        print(f"\ns = {sweep.settings.s}\n{marked_table(sweep).to_string(index=False)}")
curve = answers_table(study)
print_and_save_table(curve[["s", "best_t_l"]].assign(recommended_t_l=format_intervals(curve)), "windows")
save(heat_map(windows_table(study), curve), "windows")
