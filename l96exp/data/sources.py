"""Data sources: one interface over simulations and measured data."""

import contextlib
import functools
import hashlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

from l96exp import user_code
from l96exp.data.dataset import Dataset
from l96exp.data.measured import build_measured_dataset, parse_channel_roles
from l96exp.data.patterns import select_observed_sites
from l96exp.data.splits import SplitSeries
from l96exp.io import RawData, read_data
from l96exp.parameters.dynamics import CUSTOM_SYSTEM_PARAMETERS
from l96exp.parameters.groups import Observation, Simulation
from l96exp.parameters.reader_options import ReaderOptions
from l96exp.sampling_interval import SamplingInterval

IN_MEMORY = "in_memory"  # the logged value of `data` for an object that came from no file
# Omitted from a study's identity while unset, which keeps the names of stored studies stable.
_OPTIONAL_PARAMETERS = (*CUSTOM_SYSTEM_PARAMETERS, "series_column", "target", "exogenous")


class Source(Protocol):
    """The origin of a dataset. A *draw* is one of the training sets that share its validation and test splits."""

    @property
    def name(self) -> str:
        """A short name for runs and studies."""

    @property
    def parameters(self) -> dict[str, Any]:
        """The resolved data parameters, as they are logged."""

    @property
    def identity(self) -> dict[str, Any]:
        """`parameters` with each file path replaced by a hash of the content."""

    @property
    def simulation(self) -> Simulation | None:
        """The parameters of the system that generated the data, if known."""

    @property
    def record(self) -> SplitSeries | None:
        """The measurements, if they came from memory and a run must therefore store them."""

    def load_evaluation_splits(self) -> Dataset:
        """Return the splits that all draws share. The training split may be empty."""

    def load_dataset(self, draw: int = 0) -> Dataset:
        """Return the complete dataset. `draw` is added to the source's `draw` parameter."""

    def to_portable(self) -> Source:
        """Return a source of the same data that a remote worker can use."""


@dataclass(frozen=True)
class SimulationSource:
    """A system that is simulated on demand. `simulation` must have passed through `apply_system_defaults`."""

    simulation: Simulation
    target: str | None = None
    exogenous: str | None = None
    record: None = None

    @property
    def name(self) -> str:
        system = self.simulation.system
        return Path(user_code.split_import_path(system)[0] or system).stem.partition("@")[0]

    @property
    def parameters(self) -> dict[str, Any]:
        roles = {"target": self.target, "exogenous": self.exogenous}
        return _drop_unset(self.simulation.model_dump() | {"data_run": None} | roles)

    @property
    def identity(self) -> dict[str, Any]:
        if not user_code.is_import_path(system := self.simulation.system):
            return self.parameters
        digest = user_code.compute_code_digest(user_code.read_source(system))
        return self.parameters | {"system": f"{user_code.split_import_path(system)[1]} in content {digest}"}

    def load_evaluation_splits(self) -> Dataset:
        dataset = _simulate_cached(self.simulation.model_copy(update={"draw": 0}), self.identity["system"])
        return self.assign_channel_roles(dataset)

    def assign_channel_roles(self, dataset: Dataset) -> Dataset:
        """Return `dataset` with this source's target and exogenous channels."""
        targets, inputs = parse_channel_roles(self.target, self.exogenous, dataset.channels, dataset.ring)
        return replace(dataset, target_names=targets, exogenous_names=inputs)

    def load_dataset(self, draw: int = 0) -> Dataset:
        from l96exp.data.simulated import simulate_training_split  # imports numba

        simulation = self.simulation.model_copy(update={"draw": self.simulation.draw + draw})
        return simulate_training_split(self.load_evaluation_splits(), simulation)

    def to_portable(self) -> Source:
        """Replace a user-defined system by its data, since a worker may lack the user's code."""
        if not user_code.is_import_path(self.simulation.system):
            return self
        return InMemorySource(self.name, self.parameters, self.identity, self.load_dataset(), self.simulation)


@dataclass(frozen=True)
class InMemorySource:
    """A loaded dataset: from a file, a Python object or a `generate_data` run."""

    name: str
    parameters: dict[str, Any]
    identity: dict[str, Any]
    dataset: Dataset
    simulation: Simulation | None = None
    record: SplitSeries | None = None
    draw: int = 0

    def load_evaluation_splits(self) -> Dataset:
        return self.dataset

    def load_dataset(self, draw: int = 0) -> Dataset:
        return self.dataset.resample_training_rows(self.draw + draw)

    def to_portable(self) -> Source:
        return replace(self, record=None)


@dataclass(frozen=True)
class ChannelSelection:
    """Which measured channels are observed and which are targets. The fields are the parameters of the same names."""

    observation: Observation
    ring: int | None = None
    data_seed: int = 0
    draw: int = 0
    target: str | None = None
    exogenous: str | None = None


def build_measured_source(
    data: Any,
    options: ReaderOptions,
    selection: ChannelSelection,
    channels: tuple[str, ...] = (),
    sampling_interval: SamplingInterval | None = None,
) -> InMemorySource:
    """Read, preprocess and split measured data.

    Args:
        data: A list of paths, an object that `read_data` accepts, or a stored `SplitSeries`.
        options: How to read `data`.
        selection: The observed and the target channels.
        channels: The channels of a trained model, if the data are read for one.
        sampling_interval: The sampling interval of that model.
    """
    series = data
    if not isinstance(data, SplitSeries):
        raw = read_data(data, options, channels, sampling_interval)
        series = SplitSeries.from_raw_data(_drop_future_rows(raw, selection) if selection.exogenous else raw)
    files = data if is_list_of_files(data) else []
    name = files[0].name if files else IN_MEMORY
    dataset = build_measured_dataset(
        name, series, selection.observation, selection.ring, selection.data_seed, selection.target, selection.exogenous
    )
    dataset = replace(dataset, reader_options=tuple(options.model_dump(exclude_none=True).items()))
    parameters = _drop_unset(
        {"data": ",".join(map(str, files)) or IN_MEMORY}
        | options.model_dump()
        | selection.observation.model_dump()
        | {name: value for name, value in vars(selection).items() if name != "observation"}
    )
    identity = parameters | {"data": compute_file_digest(files) if files else f"content {series.compute_digest()[:12]}"}
    with contextlib.suppress(TypeError, ValueError):  # "-999" and "-999.0" are the same marker
        identity["missing"] = float(identity["missing"])
    record = None if files else series
    return InMemorySource(Path(name).stem, parameters, identity, dataset, record=record, draw=selection.draw)


def build_stored_simulation_source(dataset: Dataset, source: SimulationSource, run_id: str) -> InMemorySource:
    """Return the fully observed `dataset` of a `generate_data` run under the observation pattern of `source`."""
    simulation, origin = source.simulation, {"data_run": run_id}
    if simulation.pattern == "optimal":
        from l96exp.data.simulated import resolve_observed_sites  # imports numba

        sites = resolve_observed_sites(simulation)
    else:
        sites = select_observed_sites(dataset.dimension, simulation.s, simulation.pattern, simulation.data_seed)
    dataset = source.assign_channel_roles(dataset.select_channels(sites))
    parameters, identity = source.parameters | origin, source.identity | origin
    return InMemorySource(source.name, parameters, identity, dataset, simulation, draw=simulation.draw)


def is_list_of_files(data: Any) -> bool:
    """Return whether `data` is a non-empty list of paths."""
    return isinstance(data, list) and bool(data) and all(isinstance(item, Path) for item in data)


def compute_file_digest(files: list[Path]) -> str:
    """Return a hash of the concatenated contents of `files`."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return f"content {digest.hexdigest()[:12]}"


@functools.lru_cache(maxsize=8)  # a search interleaves its sparsities, usually 1 to 8
def _simulate_cached(simulation: Simulation, _system_digest: str) -> Dataset:
    from l96exp.data.simulated import simulate_evaluation_splits  # imports numba

    return simulate_evaluation_splits(simulation)


def _drop_future_rows(data: RawData, selection: ChannelSelection) -> RawData:
    """Drop the closing rows without a target value, which hold the future inputs of a forecast."""
    targets, _ = parse_channel_roles(selection.target, selection.exogenous, data.channels, selection.ring)
    indices = [data.channels.index(name) for name in targets]
    return replace(data, series=tuple(series.split_closing_rows(indices)[0] for series in data.series))


def _drop_unset(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None or name not in _OPTIONAL_PARAMETERS}
