"""reservoirpy's echo state network."""

import optuna
from reservoirpy.nodes import Reservoir

from benchmarks.peers.readout import build_readout_rollout
from benchmarks.peers.tuning import Rollout
from l96exp import Task

FIRST_TRIALS = [
    {"size": 0.4, "leak": 1.0, "radius": 0.5, "input_scaling": 0.1, "ridge": 1e-7, "noise": 1e-6},
    {"size": 0.4, "leak": 0.3, "radius": 0.9, "input_scaling": 0.3, "ridge": 1e-5, "noise": 1e-3},
]
_MAX_SAMPLES, _SAMPLES_A_SECOND, _MAX_WARM_UP = 40_000, 1200, 99


def fit(trial: optuna.Trial, task: Task, budget_seconds: float) -> Rollout:
    """Each unit has ten recurrent inputs. `size` is a fraction of the largest affordable reservoir."""
    train = task.training_segment.inputs[-min(_MAX_SAMPLES, round(_SAMPLES_A_SECOND * budget_seconds)) :]
    units = round(trial.suggest_float("size", 0.12, 1, log=True) * min(2500, max(250, len(train) // 8)))
    reservoir = Reservoir(
        units,
        lr=trial.suggest_float("leak", 0.05, 1, log=True),
        sr=trial.suggest_float("radius", 0.1, 1.3),
        input_scaling=trial.suggest_float("input_scaling", 0.01, 2, log=True),
        input_connectivity=max(0.1, 1 / task.train.shape[1]),
        rc_connectivity=10 / units,
        bias=lambda size, seed, **_: seed.uniform(-1, 1, size),
        seed=trial.number,
    )
    ridge, noise = trial.suggest_float("ridge", 1e-10, 1, log=True), trial.suggest_float("noise", 1e-7, 0.1, log=True)
    return build_readout_rollout(reservoir, train, min(_MAX_WARM_UP, task.window - 1, len(train) // 8), ridge, noise)
