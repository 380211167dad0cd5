"""The geometric grid of leads on which intervals are calibrated, and interpolation between its points."""

import numpy as np

from l96exp.arrays import Array
from l96exp.parameters.groups import MAX_HORIZON

LEAD_GRID = np.unique(np.geomspace(1, MAX_HORIZON, 64).round().astype(int))  # consecutive leads differ by 20%


def get_covering_leads(max_lead: int) -> Array:
    """Return the grid leads up to the first that is at least `max_lead`."""
    return LEAD_GRID[: np.searchsorted(LEAD_GRID, max_lead) + 1]


def interpolate_leads(values: Array, known_leads: Array, leads: Array) -> Array:
    """Interpolate `values`, shape (..., n_known_leads, n_channels), linearly at `leads`; the ends are held constant."""
    position = np.interp(leads, known_leads, np.arange(len(known_leads)))
    before, after = values[..., np.floor(position).astype(int), :], values[..., np.ceil(position).astype(int), :]
    return before + (position % 1)[:, None] * (after - before)


def group_by_phase(histories: Array, period: int) -> Array:
    """Return the last whole cycles, shape (n_histories, n_cycles, period, n_channels); phase 0 is that of lead 1."""
    history_count, row_count, channel_count = histories.shape
    return histories[:, row_count % period :].reshape(history_count, -1, period, channel_count)
