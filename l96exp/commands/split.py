"""The `split` function."""

import numpy as np

from l96exp.arrays import Array
from l96exp.config.builders import build_source, open_store
from l96exp.config.command_parameters import Split
from l96exp.evaluation.evaluator import Evaluator
from l96exp.parameters.groups import ScoringParams, Tracking


def run(request: Split) -> dict[str, Array]:
    """Return the data splits as arrays, for a model that is trained externally. Only `data_run` opens a store."""
    dataset = build_source(request, open_store(Tracking(track=request.data_run is not None))).load_dataset()
    evaluator, validation = Evaluator(dataset, "test", request.extract_group(ScoringParams)), dataset.validation
    return {
        "channels": np.array(dataset.channels),
        "train": dataset.training.values.copy(),
        "validation": validation.values[validation.find_scored_rows()],
        "truth": dataset.test.values.copy(),
        "forecast_starts": evaluator.origins,
        "leads": np.array(evaluator.leads),
        "rollout_start": np.array(dataset.test.context),
    }
