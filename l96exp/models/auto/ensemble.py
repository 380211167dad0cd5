"""The fitted `auto` model: its candidates, and their weights by lead and channel."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from l96exp.arrays import Array
from l96exp.models import get_model_class
from l96exp.models.auto.level_shifts import LevelShiftFilter
from l96exp.models.auto.smoothing import ExponentialSmoothing
from l96exp.models.base import Model
from l96exp.models.common.analogue import NearestAnalogue
from l96exp.models.common.arx import ExogenousAutoregression
from l96exp.models.common.autoregression import Autoregression
from l96exp.models.common.naive import Climatology, SeasonalNaive
from l96exp.models.dynamics import LearnedDynamics, get_dynamics
from l96exp.packing import add_prefix, pack, select_prefix, unpack

_REVERSION_SPREADS = (
    0.25,
    0.4,
)  # standard deviations at which reversion starts and ends; from the laser's validation rows
BASELINE_TYPES = {
    "autoregression": Autoregression,
    "arx": ExogenousAutoregression,
    "analogue": NearestAnalogue,
    "climatology": Climatology,
    "persistence": SeasonalNaive,
    "seasonal_naive": SeasonalNaive,
    "smoothing": ExponentialSmoothing,
    "drift": ExponentialSmoothing,
}


@dataclass(frozen=True)
class Candidate:
    """One fitted model of the ensemble.

    Attributes:
        name: A built-in model's name, or a key of `BASELINE_TYPES`.
        fitted: A `FittedModel`.
        max_window: The window that it was allowed to choose from.
        spread_steps: For `kernel`, the leads over which `revert_uncertain_forecasts` averages; 0 for no reversion.
    """

    name: str
    fitted: Any
    max_window: int
    spread_steps: int = 0

    @property
    def model(self) -> Model | None:
        """The built-in model that stores this fit, or None for a baseline."""
        return None if self.name in BASELINE_TYPES else get_model_class(self.name)()

    @property
    def window(self) -> int:
        """The number of history rows that it reads."""
        return getattr(self.fitted, "window", self.max_window)

    def rollout(
        self, history: Array, steps: int, rng: np.random.Generator | None = None, future: Array | None = None
    ) -> Array:
        """Forecast as `FittedModel.rollout` specifies, from at least `window` rows. A naive one ignores `future`."""
        if future is not None and (self.model or isinstance(self.fitted, ExogenousAutoregression)):
            return self.fitted.rollout(history[:, -self.window :], steps, rng, future=future[:, :steps])
        if rng is None and self.spread_steps and len(regressors := self.fitted.regressors) > 1:
            members = [
                regressor.rollout(history[:, -self.window :], steps, self.fitted.bounds) for regressor in regressors
            ]
            return revert_uncertain_forecasts(np.array(members), self.spread_steps)
        return self.fitted.rollout(history[:, -self.window :], steps, rng)

    def to_state(self) -> dict[str, Array]:
        """Return the fit as named arrays. A built-in model stores its own, with its version."""
        model = self.model
        state = pack(self.fitted) if model is None else model.save(self.fitted)
        version = 1 if model is None else model.version
        attributes = {"version": version, "allowed": self.max_window, "spread_steps": self.spread_steps}
        return add_prefix("fitted.", state) | {key: np.array(value) for key, value in attributes.items()}

    @classmethod
    def from_state(cls, name: str, state: Mapping[str, Array]) -> Candidate:
        """Rebuild the candidate that `to_state` stored."""
        arrays = select_prefix("fitted.", state)
        if name in BASELINE_TYPES:
            return cls(name, unpack(BASELINE_TYPES[name], arrays), int(state["allowed"]))
        fitted = get_model_class(name)().load(arrays, int(state["version"]))
        return cls(name, fitted, int(state["allowed"]), int(state.get("spread_steps", 0)))  # absent before version 3


@dataclass(frozen=True)
class CandidateWeights:
    """The weights of the candidates. They are linear between `leads`, and constant outside them.

    Attributes:
        leads: (knots,) ascending.
        weights: (candidates, knots, channels or 1), which sum to 1 over the candidates.
        summary_weights: (candidates,) the mean over the scored leads and the target channels.
        runner_up: The candidate with the lowest backtest error after the one with the most weight, or "none".
        runner_up_ratio: The ratio of their errors.
    """

    leads: Array
    weights: Array
    summary_weights: Array
    runner_up: str
    runner_up_ratio: float

    def interpolate_weights(self, index: int, steps: int) -> Array:
        """Return one candidate's weights (leads, channels or 1), up to its last lead with weight or to `steps`."""
        weights = self.weights[index]
        positions = np.interp(np.arange(1, steps + 1), self.leads, np.arange(len(self.leads)))
        has_weight = np.interp(positions, np.arange(len(self.leads)), weights.any(axis=1)) > 0
        positions = positions[: np.flatnonzero(has_weight).max(initial=-1) + 1]
        before, after = weights[np.floor(positions).astype(int)], weights[np.ceil(positions).astype(int)]
        return before + (positions % 1)[:, None] * (after - before)


@dataclass(frozen=True)
class WeightedEnsemble:
    """A weighted mean of the candidates' forecasts.

    Attributes:
        candidates: The first one draws the sampled rollouts, since a mean of trajectories is not a trajectory.
            Any other without weight is kept for its dynamics, or to be weighted again in a refit.
        combination: Their weights.
        shift_filter: None in a model of version 1, which has neither baselines nor level-shift removal.
    """

    candidates: tuple[Candidate, ...]
    combination: CandidateWeights
    shift_filter: LevelShiftFilter | None

    @property
    def window(self) -> int:
        """The number of history rows that `rollout` reads."""
        if self.shift_filter:
            return self.shift_filter.window
        return max(candidate.window for candidate in self.active_candidates)

    @property
    def active_candidates(self) -> list[Candidate]:
        """The candidates that `rollout` calls."""
        has_weight = self.combination.weights.any(axis=(1, 2))
        return [candidate for index, candidate in enumerate(self.candidates) if index == 0 or has_weight[index]]

    @property
    def includes_baselines(self) -> bool:
        """Whether `rollout` is the final point forecast at every lead, and needs no shrinkage."""
        return self.shift_filter is not None

    @property
    def spread_tracks_error(self) -> bool:
        """Whether the spread of the sampled rollouts predicts the error."""
        return getattr(self.candidates[0].fitted, "spread_tracks_error", False)

    @property
    def dynamics(self) -> LearnedDynamics | None:
        """The equations and the state estimator of the first candidate that has them."""
        return next(filter(None, (get_dynamics(candidate.fitted) for candidate in self.candidates)), None)

    def rollout(
        self, history: Array, steps: int, rng: np.random.Generator | None = None, future: Array | None = None
    ) -> Array:
        """Forecast as `FittedModel.rollout` specifies. A candidate is run only as far as it has weight."""
        history, offset = self.shift_filter.adjust_history(history) if self.shift_filter else (history, 0)
        if rng is not None:
            return self.candidates[0].rollout(history, steps, rng, future) + offset
        forecast = np.zeros((len(history), steps, history.shape[2])) + offset
        for index, candidate in enumerate(self.candidates):
            if len(weights := self.combination.interpolate_weights(index, steps)):
                output = candidate.rollout(history, len(weights), future=future)
                forecast[:, : len(weights)] += weights * np.where(weights, output, 0)
        return forecast

    def get_fit_info(self) -> dict[str, float | str]:
        """Return the weights at the scored leads and the runner-up, with the chosen models' own information."""
        weights = self.combination.summary_weights
        chosen = [(self.candidates[index], weights[index]) for index in np.argsort(-weights) if weights[index].round(2)]
        infos = [candidate.fitted.get_fit_info() for candidate, _ in chosen if candidate.model is not None]
        return {name: value for info in infos for name, value in info.items()} | {
            "parameters": sum(info.get("parameters", 0) for info in infos),
            "chosen": " + ".join(f"{weight:.0%} {item.name}".removeprefix("100% ") for item, weight in chosen),
            "runner_up": self.combination.runner_up,
            "runner_up_error_ratio": self.combination.runner_up_ratio,
        }

    def to_state(self) -> dict[str, Array]:
        """Return the ensemble as named arrays."""
        state = pack(self.combination, "combination") | pack(self.shift_filter, "shift_filter")
        for candidate in self.candidates:
            state |= add_prefix(f"{candidate.name}.", candidate.to_state())
        return state | {"members": np.array([candidate.name for candidate in self.candidates])}

    @classmethod
    def from_state(cls, state: Mapping[str, Array]) -> WeightedEnsemble:
        """Rebuild the ensemble that `to_state` stored, or one of version 1."""
        names = state["members"].tolist()
        candidates = tuple(Candidate.from_state(name, select_prefix(f"{name}.", state)) for name in names)
        if "verdict.shares" in state:  # version 1
            return cls(candidates, _migrate_combination(select_prefix("verdict.", state)), None)
        shift_filter = unpack(LevelShiftFilter | None, state, "shift_filter")
        return cls(candidates, unpack(CandidateWeights, state, "combination"), shift_filter)


def revert_uncertain_forecasts(members: Array, spread_steps: int) -> Array:
    """Return the members' median, which reverts to the training mean for good once their spread is large.

    Under chaos the valid time varies between origins. Weights by lead alone either end valid forecasts early, or keep
    invalid ones, whose error is √2 times that of the mean.

    Args:
        members: Standardized forecasts, (members, origins, steps, channels).
        spread_steps: The length of the moving average of the members' standard deviation.
    """
    totals = members.std(axis=0, ddof=1).cumsum(axis=1)
    totals[:, spread_steps:] -= totals[:, :-spread_steps].copy()
    max_spread = np.maximum.accumulate(totals, axis=1) / spread_steps
    return np.median(members, axis=0) * np.interp(max_spread, _REVERSION_SPREADS, (1, 0))


def _migrate_combination(state: Mapping[str, Array]) -> CandidateWeights:
    """Convert version 1's weights, which are constant over one horizon and change to the first member over the next."""
    shares, horizon = state["shares"], int(state["horizon"])
    weights = np.column_stack([shares, np.arange(len(shares)) == 0])[..., None]
    leads = np.array([horizon + 1, 2 * horizon + 1])
    return CandidateWeights(leads, weights, shares, str(state["runner_up"]), float(state["runner_up_ratio"]))
