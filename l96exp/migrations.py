"""Migrations of model archives to the current format. A migrated model forecasts as before, intervals included."""

from collections.abc import Mapping

import numpy as np

from l96exp.arrays import Array
from l96exp.intervals.leads import interpolate_leads
from l96exp.packing import add_prefix, pack, select_prefix
from l96exp.sampling_interval import SamplingInterval

_INTERVALS = "bands."
_FORMAT_1_SPREAD_WEIGHT = 0.7  # a constant of the code that wrote format 1


def migrate_archive(arrays: Mapping[str, Array]) -> Mapping[str, Array]:
    """Return the entries of an archive of any earlier or the current format, as the current format has them."""
    for migrate in (_migrate_format_1, _migrate_format_2)[int(arrays["format"]) - 1 :]:
        arrays = migrate(arrays)
    return arrays


def _migrate_format_1(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Convert format 1 to 2. Format 1 has no shrinkage, no bounds and one noise level."""
    channel_count, spread = len(arrays["channels"]), arrays["usual_spread"]
    migrated = {key: value for key, value in arrays.items() if key != "channels"}
    migrated |= pack(tuple(arrays["channels"].tolist()), "channels")
    migrated |= {"targets": np.arange(channel_count), "decorrelation_steps": arrays["memory"]}
    migrated |= {"version": np.array(1), "settings": np.array("{}")}
    if not len(spread):
        return migrated
    intervals = {
        "leads": np.arange(1, len(spread) + 1),
        "noise_levels": np.ones(1),
        "trust": np.ones((1, *spread.shape)),
        "offsets": (arrays["error_quantiles"] * spread)[None],
        "anchor.mean": arrays["mean"],
        "anchor.is_drifting": np.zeros(channel_count, bool),
        "anchor.slope": np.zeros(channel_count),
        "anchor.level_rows": np.array(1),
        "bounds": _build_infinite_bounds(channel_count),
        "usual_noise": np.array(np.inf),
        "usual_spread": spread,
        "spread_share": np.full(len(spread), _FORMAT_1_SPREAD_WEIGHT),
    }
    return migrated | add_prefix(_INTERVALS, intervals)


def _migrate_format_2(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Convert format 2 to 3. Format 2 has no local scale, no envelope and no detection of level shifts."""
    migrated = dict(arrays) | pack(SamplingInterval.parse(str(arrays.get("time_step", ""))), "sampling_interval")
    if not (intervals := select_prefix(_INTERVALS, arrays)):
        return migrated
    channel_count = len(arrays["mean"])
    intervals |= {
        "history_length": arrays["window"],
        "anchor.shift_threshold": np.full(channel_count, np.inf),
        "value_range.bounds": intervals["bounds"],
        "value_range.is_barrier": np.ones((2, channel_count), bool),
        "value_range.extremes": _build_infinite_bounds(channel_count),
        "value_range.is_integer": np.zeros(channel_count, bool),
        "value_range.envelope_growth": np.zeros(channel_count),
    }
    if "posterior_offsets" in intervals:
        intervals |= _merge_posterior_offsets(intervals, channel_count)
    return migrated | add_prefix(_INTERVALS, intervals)


def _merge_posterior_offsets(intervals: Mapping[str, Array], channel_count: int) -> dict[str, Array]:
    """Express offsets in units of the ensemble spread, shape (n_quantiles, n_steps), as a spread of weight 1."""
    posterior, grid = intervals["posterior_offsets"], intervals["leads"]
    step_count = posterior.shape[1]
    leads = np.union1d(grid, np.arange(1, step_count + 2))
    offsets = interpolate_leads(intervals["offsets"], grid, leads)
    offsets[:, :, :step_count] = posterior[..., None]
    return {
        "leads": leads,
        "offsets": offsets,
        "trust": interpolate_leads(intervals["trust"], grid, leads),
        "usual_spread": np.ones((step_count + 1, channel_count)),
        "spread_share": np.append(np.ones(step_count), 0),
    }


def _build_infinite_bounds(channel_count: int) -> Array:
    return np.repeat([[-np.inf], [np.inf]], channel_count, axis=1)
