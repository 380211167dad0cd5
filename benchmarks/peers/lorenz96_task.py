"""Run one forecaster on one Lorenz 96 task, and print its result as JSON."""

import json
import os
import resource
import sys
import time
import warnings
from typing import Any

import l96exp
from benchmarks.harness import measure_warm_seconds
from benchmarks.peers.tuning import TunedPeer, compute_valid_time_loss

PEERS = ("thesis_keras", "echo_state", "nvar", "darts_network")
HISTORY = 100  # the samples that a peer is given before a forecast
_TIMED_STEPS = 2000


def run_task(name: str, parameters: dict[str, Any], budget_seconds: float) -> dict[str, Any]:
    """Return the cost and the test metrics. `seconds` covers all of `train`: simulation, fitting and scoring."""
    model_parameters = (
        {"model": TunedPeer(name, budget_seconds, compute_valid_time_loss), "t_l": HISTORY}
        if name in PEERS
        else {"model": name}
    )
    start_time, result = time.process_time(), l96exp.train(**parameters, **model_parameters, track=False)
    seconds, model = time.process_time() - start_time, result.model
    assert model
    history = l96exp.split(**{key: value for key, value in parameters.items() if key != "seed"})["truth"]
    cost = {
        "seconds": seconds,
        "rollout_ms_per_step": measure_warm_seconds(
            lambda: model.rollout(history[None, : model.window], _TIMED_STEPS), 1
        )
        * (1000 / _TIMED_STEPS),
        "GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }
    chosen = model.get_fit_info()["chosen"] if name in PEERS else json.dumps({"t_l": model.window})
    return {"trials": 1, "chosen": chosen} | result.metrics | cost


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(os.linesep + json.dumps(run_task(*json.loads(sys.argv[1]))))
