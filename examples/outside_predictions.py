"""Scoring external forecasts against the same noise floors and baselines as the built-in models."""

from typing import Any

import numpy as np

import l96exp

data: dict[str, Any] = {"system": "lorenz63", "steps": 20_000, "test_steps": 3000}
splits = l96exp.split(**data)  # `np.savez` can export these arrays for Julia or PyTorch

# The external model trains on splits["train"], and continues the rows of "truth" before each start.
starts, leads = splits["forecast_starts"], np.arange(1, int(splits["leads"]) + 1)[:, None]
last, previous = splits["truth"][starts - 1, None], splits["truth"][starts - 2, None]
forecasts = last + (last - previous) * (1 - 0.8**leads) * 4  # a damped trend

print(l96exp.evaluate(**data, predictions={"forecasts": forecasts}, track=False))
