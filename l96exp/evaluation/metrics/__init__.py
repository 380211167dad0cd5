"""The metrics. To add one, write a module here that defines `METRIC`, and list it in `BUILT_IN`."""

import importlib

from l96exp.evaluation.metrics.base import Metric

BUILT_IN = ("pointwise", "kl_divergence", "histogram", "entropy", "autocorrelation")


def get_built_in_metrics() -> tuple[Metric, ...]:
    """Return the metrics computed for every model, in addition to forecast error and valid time."""
    return tuple(importlib.import_module(f"{__name__}.{name}").METRIC for name in BUILT_IN)
