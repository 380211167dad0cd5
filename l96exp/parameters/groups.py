"""The parameters, grouped by the stage that reads them. `None` means a default that depends on the data."""

from typing import Any, Literal

from pydantic import Field, field_validator

from l96exp.parameters.base import MAX_SEED, ParameterGroup
from l96exp.parameters.dynamics import Dynamics

# Input limits, in samples. They bound the memory of one batch of windows and of one forecast.
MAX_WINDOW = 4000
MIN_LIMIT_NOISE = 0.001  # replaces a noise of zero, for which the optimal filter is not defined
MAX_HORIZON = 100_000
MAX_LEADS = 2000
MAX_SAMPLES = 10_000  # sampled trajectories of one history


class Preset(ParameterGroup):
    """Preset"""

    preset: Literal["default", "thesis", "smoke"] = Field(
        "default", description="Named defaults: `thesis` is the published protocol, `smoke` takes seconds"
    )


class Trajectories(ParameterGroup):
    """Simulation"""

    steps: int | None = Field(
        None, ge=200, description="Training samples (default: 1,000,000, fewer for costlier systems)"
    )
    test_steps: int | None = Field(
        None, ge=200, description="Samples in the test and the validation trajectory (default: 50,000, fewer if n > 50)"
    )
    draw: int = Field(0, ge=0, description="Picks other training data and leaves validation and test data as they are")
    protocol: Literal["independent", "thesis"] = Field(
        "independent",
        description="`independent`: RK4 from random starts after a spin-up. `thesis`: RK45 from its starts",
    )


class DataSourceParams(ParameterGroup):
    """Your own data"""

    data: Any = Field(
        None,
        description="A file, or several as `a.csv,b.csv` or `runs/*.csv`. From Python, also an array, Series, "
        "DataFrame or DataArray, or a list of them",
    )


class RingParams(ParameterGroup):
    """Data from a ring"""

    ring: int | None = Field(
        None, ge=3, le=100_000, description="Declares that your channels are sites on a ring of this size"
    )


class DataRunParams(ParameterGroup):
    """Stored data"""

    data_run: str | None = Field(None, description="The id of a `generate_data` run to take the data from")


class Observation(ParameterGroup):
    """Observation"""

    s: int = Field(1, ge=1, description="Sparsity: one variable in `s` is observed")
    pattern: str = Field(
        "strided",
        description="Which ones: `strided`, `block`, `random`, `optimal` (the best for the optimal filter), or indices "
        "such as `0,3,7`",
    )


class Simulation(Observation, Trajectories, Dynamics):
    """The parameters that determine a simulated data set."""


class Target(ParameterGroup):
    """Target"""

    target: str | None = Field(
        None, description="The channels to score and forecast, as `a,b`; the others are only inputs (default: all)"
    )
    exogenous: str | None = Field(
        None,
        description="Input channels whose future values are known, as `a,b`. For `auto`, `linear`, `kernel` and "
        "`state_space`",
    )


class ModelParams(ParameterGroup):
    """Model"""

    model: Any = Field(
        None,
        description="A built-in model, or your own as `file.py:Name` or `module:Name`. From Python, also a model "
        "object, a scikit-learn regressor or a Keras builder (default: `lstm` on Lorenz 96, else `auto`)",
    )
    seed: int = Field(0, ge=0, le=MAX_SEED, description="Seed of the weights, the batches and the sampling")


class Window(ParameterGroup):
    """Window"""

    t_l: int | Literal["best"] | None = Field(
        None,
        description=f"Past samples that the model sees, from 1 to {MAX_WINDOW:,}, or `best` for a search's "
        "recommendation (default: chosen by the model)",
    )

    @field_validator("t_l", mode="wrap")
    @classmethod
    def _validate_window(cls, value: object, _: object) -> object:
        if value is None or value == "best":
            return value
        if not str(value).strip().isdecimal() or not 1 <= int(str(value)) <= MAX_WINDOW:
            raise ValueError(f"Input should be a whole number from 1 to {MAX_WINDOW}, or 'best'")
        return int(str(value))


class ValidTimeTarget(ParameterGroup):
    """Required valid time"""

    min_valid_steps: int | None = Field(
        None,
        ge=1,
        le=MAX_HORIZON,
        description="Also report `required_t_l`, the shortest window whose forecasts stay valid for this many samples",
    )


class SearchLead(ParameterGroup):
    """Single lead"""

    lead: int | None = Field(
        None, ge=1, le=MAX_LEADS, description="Select the window by the forecast error at this lead alone"
    )


class ScoringParams(ParameterGroup):
    """Scoring"""

    leads: int | None = Field(
        None, ge=1, le=MAX_LEADS, description="Leads that `forecast_error` covers (default: a decorrelation time)"
    )
    starts: int | None = Field(
        None,
        ge=1,
        le=100_000,
        description="Forecasts to average (default: 200; for a file or a search, up to 1,000; fewer for wide data)",
    )
    entropy_variables: int = Field(50, ge=1, description="Series whose approximate entropy is scored")


class CustomMetricParams(ParameterGroup):
    """Your own metrics"""

    metric: Any = Field(
        None,
        description="Functions `f(truth, forecast)` or `f(truth, rollout)`, as `file.py:f,file.py:g`. From Python, "
        "also a function or a list of them",
    )
    weight_metric: str | None = Field(
        None, description="Their weights in the objective: one, or one each (default: 0.25)"
    )


class Weights(ParameterGroup):
    """Objective"""

    weight_kl: float = Field(0.25, ge=0, le=1000, description="Weight of the KL term")
    weight_hist: float = Field(0.25, ge=0, le=1000, description="Weight of the histogram term")
    weight_entropy: float = Field(0.25, ge=0, le=1000, description="Weight of the approximate entropy term")
    weight_acf: float = Field(0.25, ge=0, le=1000, description="Weight of the autocorrelation term")
    weight_forecast: float = Field(1.0, ge=0, le=1000, description="Weight of the forecast term")
    allowance: float = Field(
        2.5, gt=0, le=1000, description="A long-run metric is not penalized up to this multiple of its noise floor"
    )


class StudyName(ParameterGroup):
    """Study"""

    study: str | None = Field(
        None, pattern=r"^\w[\w.=+-]{0,149}$", description="Name of the study (default: made from the settings)"
    )


class Storage(ParameterGroup):
    """Study storage"""

    storage: str | None = Field(
        None, description="Optuna's database URL, without a password (default: `optuna.db` beside the store)"
    )


class SearchParams(ParameterGroup):
    """Search"""

    t_l_min: int | None = Field(None, ge=1, le=MAX_WINDOW, description="Shortest window (default: the model's)")
    t_l_max: int | None = Field(
        None, ge=1, le=MAX_WINDOW, description="Longest window (default: from the data, widened as needed)"
    )
    trials: int | None = Field(
        None,
        ge=1,
        le=100_000,
        description="Total number of fits for each sparsity (default: until the answer is settled)",
    )
    seeds: int = Field(
        3,
        ge=1,
        le=1000,
        description="Seeds that a window needs before it is recommended (2 for `lstm` and `hidden_state`)",
    )
    tolerance: float = Field(0.05, ge=0, description="How much worse than the best a plateau window may be")
    tune: str | None = Field(
        None, description="Further parameters of the model to search, as `width:32..256,prior:none|energy`"
    )
    tune_trials: int | None = Field(
        None, ge=2, le=100_000, description="Fits for that (default: 4, and 8 for each parameter)"
    )
    workers: int | None = Field(None, ge=1, le=1024, description="Local processes (default: one for each core)")
    scheduler: str | None = Field(None, description="A Dask scheduler to fit on, such as `tcp://host:8786`")
    on_source_change: Literal["stop", "continue"] = Field(
        "stop", description="What to do when new fits would not be comparable with the stored ones"
    )


class RunParams(ParameterGroup):
    """Run"""

    run_id: str | None = Field(
        None, description="The run that holds the model (default: the latest that fits the data)"
    )


class Tracking(ParameterGroup):
    """Tracking"""

    track: bool = Field(True, description="Whether to log to MLflow and Optuna. If not, nothing is written")


class Predictions(ParameterGroup):
    """Forecasts made elsewhere"""

    predictions: Any = Field(
        None,
        description="An NPZ file (from Python, also a dict) with `forecasts`, a `rollout` or both, to score",
    )


class Export(ParameterGroup):
    """Export"""

    export: str | None = Field(None, description="Write the rollouts and forecasts to this NPZ file")


class ForecastParams(ParameterGroup):
    """Forecast"""

    horizon: int | None = Field(
        None,
        ge=1,
        le=MAX_HORIZON,
        description="Samples to forecast (default: a decorrelation time, or all future rows of `exogenous` channels)",
    )
    future: Any = Field(
        None,
        description="A file (from Python, also a table) with the future values of the `exogenous` channels "
        "(default: the closing rows of `data` whose targets are empty)",
    )
    out: str = Field("forecast.csv", description="The CSV to write; the fan chart goes beside it")
    samples: int | None = Field(
        None, ge=1, le=MAX_SAMPLES, description="Also write this many sampled trajectories, to `<out>_samples.csv`"
    )
    state_out: str | None = Field(
        None, description="Also write the estimated state at each row of the history to this CSV"
    )


class ReportParams(ParameterGroup):
    """Report"""

    out: str = Field("report", description="The output directory")


class BurstDesign(ParameterGroup):
    """Bursts"""

    degree: str = Field("1,2,3", pattern=r"^[1-4](,[1-4])*$", description="Polynomial degrees, from 1 to 4")
    seeds: int = Field(8, ge=2, le=1000, description="Independent pairs of fits at each point")
