"""A user-defined model: a class with `fit` and `rollout`. From a shell, name it as `model=own_model.py:Analogue`."""

import numpy as np
from numpy.typing import NDArray

import l96exp


class Analogue:
    """The method of analogues: averages the successors of the nearest training windows."""

    def __init__(self, neighbours: int = 2) -> None:
        self.neighbours = neighbours

    def fit(self, task: l96exp.Task) -> None:
        self.inputs, self.targets = task.examples(count=2000)

    def rollout(self, history: NDArray, steps: int) -> NDArray:
        rows = []
        for _ in range(steps):
            distances = np.square(history[:, None] - self.inputs).sum(axis=(2, 3))
            rows.append(self.targets[distances.argsort(axis=1)[:, : self.neighbours], 0].mean(axis=1))
            history = np.concatenate([history[:, 1:], rows[-1][:, None]], axis=1)
        return np.stack(rows, axis=1)


if __name__ == "__main__":
    l96exp.check_model(Analogue())
    series = np.sin(0.3 * np.arange(600)) ** 3 + np.random.default_rng(0).normal(0, 0.05, 600)
    print(l96exp.train(data=series, model=Analogue(neighbours=5), t_l=8, track=False))
