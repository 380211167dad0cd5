"""The keys of stored models and data sets. `python tests/test_stored_keys.py` rewrites the snapshot.

A missing optional key loads as None, so renaming its field without `stored_as` would silently drop stored data.
"""

import dataclasses
import json
import typing
from pathlib import Path

from l96exp.data.splits import SplitSeries
from l96exp.forecaster import Forecaster
from l96exp.models.auto.ensemble import BASELINE_TYPES, CandidateWeights
from l96exp.models.auto.level_shifts import LevelShiftFilter
from l96exp.models.delay_net.fitted import DelayNetFit
from l96exp.models.hidden_state.fitted import HiddenStateFit
from l96exp.models.kernel.ensemble import KernelEnsemble
from l96exp.models.linear.ensemble import LinearEnsemble
from l96exp.models.lstm.fitted import LstmFit
from l96exp.models.lstm.thesis_network import ThesisFit
from l96exp.models.lstm.version3 import Version3Fit
from l96exp.models.polynomial.regression import PolynomialFit
from l96exp.models.state_space.fitted import StateSpaceFit
from l96exp.packing import get_stored_keys, pack, stored_as, unpack

SNAPSHOT = Path(__file__).parent / "stored" / "keys.json"
STORED_TYPES = {
    "forecaster": Forecaster,
    "measurements": SplitSeries,
    "auto.combination": CandidateWeights,
    "auto.shift_filter": LevelShiftFilter,
    **{f"auto.{name}": baseline_type for name, baseline_type in BASELINE_TYPES.items()},
    "delay_net": DelayNetFit,
    "hidden_state": HiddenStateFit,
    "kernel": KernelEnsemble,
    "linear": LinearEnsemble,
    "lstm": LstmFit,
    "lstm.thesis": ThesisFit,
    "lstm.version_3": Version3Fit,
    "polynomial": PolynomialFit,
    "state_space": StateSpaceFit,
}


def list_keys(value_type, prefix=""):
    """List the dotted keys of every field that `value_type` can hold, through tuples and optional values."""
    if not dataclasses.is_dataclass(value_type):
        return [key for argument in typing.get_args(value_type) for key in list_keys(argument, prefix)]
    hints = typing.get_type_hints(value_type)
    return [
        full_key
        for name, key in get_stored_keys(value_type).items()
        for full_key in list_keys(hints[name], f"{prefix}{key}.") or [prefix + key]
    ]


def build_snapshot():
    return {name: sorted(set(list_keys(stored_type))) for name, stored_type in STORED_TYPES.items()}


def test_stored_keys_match_the_snapshot():
    assert build_snapshot() == json.loads(SNAPSHOT.read_text())


def test_renamed_field_keeps_its_declared_key():
    @dataclasses.dataclass
    class Renamed:
        intervals: float | None = stored_as("bands")

    assert pack(Renamed(1.5)) == {"bands": 1.5}
    assert unpack(Renamed, {"bands": 1.5}) == Renamed(1.5)


if __name__ == "__main__":
    SNAPSHOT.write_text(json.dumps(build_snapshot(), indent=1) + "\n")
