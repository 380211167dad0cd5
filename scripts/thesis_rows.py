"""Prints, as CSV, the latest finished run of the thesis's preset at each sparsity. The argument is their dt."""

import sys

import pandas as pd

from l96exp.tracking.store import Store

LONG_RUN = ("kl_divergence", "hist_diff_mean", "hist_diff_min", "hist_diff_max", "approx_entropy_error", "acf_error")
KEPT = ("epochs_run", "kept_epoch", "valid_time", "collapsed", "diverged", "pointwise_error", *LONG_RUN)

rows = [
    {name: int(run.data.params[name]) for name in ("s", "t_l")}
    | {"stopped_by": run.data.tags["stopped_by"]}
    | {name: run.data.metrics[name] for name in KEPT}
    for run in Store().search_runs({"kind": "train"})
    if run.data.params.get("preset") == "thesis" and run.data.params["dt"] == sys.argv[1]
]
print(pd.DataFrame(rows).drop_duplicates("s").sort_values("s").to_csv(index=False, float_format="%.6g"), end="")
