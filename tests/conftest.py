import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_SERVER_ENABLE_JOB_EXECUTION"] = "false"
for name in ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS"):
    os.environ[name] = "1"
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings
from scipy.signal import lfilter

from benchmarks.processes import find_free_port, start_process, wait_until

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

PROJECT = Path(__file__).parents[1]
PASSWORD = "correct-horse"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Give each test its own working directory, and therefore its own store."""
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_RUN_ID", "MLFLOW_EXPERIMENT_ID", "MLFLOW_EXPERIMENT_NAME"):
        monkeypatch.delenv(name, raising=False)
    (directory := tmp_path / "my work").mkdir()
    monkeypatch.chdir(directory)
    return directory


@pytest.fixture(scope="session")
def reference_data():
    if not (directory := os.environ.get("L96EXP_REFERENCE_DATA")):
        pytest.skip("L96EXP_REFERENCE_DATA does not name the directory of published data files")
    return Path(directory)


def require_executable(program, name):
    """Return the path of a program. If it is missing, skip the test, or fail it in CI."""
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return str(program)


class Server(contextlib.ExitStack):
    """A real server on loopback. `close` kills it, and `start` restarts it."""

    def __init__(self, url, directory, *command, **process_options):
        super().__init__()
        self.port, self.directory, self.command, self.process_options = (
            find_free_port(),
            directory,
            command,
            process_options,
        )
        self.url = url.format(self.port)
        self.start()

    def start(self):
        self.enter_context(
            start_process(*self.command, "-p", self.port, port=self.port, cwd=self.directory, **self.process_options)
        )


@pytest.fixture
def postgresql(monkeypatch):
    installed_initdb = max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    initdb = Path(require_executable(shutil.which("initdb") or installed_initdb, "PostgreSQL")).resolve()
    user_options = {"user": "nobody"} if os.geteuid() == 0 else {}  # PostgreSQL refuses to run as root
    monkeypatch.setenv("PGPASSWORD", PASSWORD)
    with tempfile.TemporaryDirectory() as directory:
        (Path(directory) / "password").write_text(PASSWORD)
        Path(directory).chmod(0o777)
        arguments = ["-D", "data", "-U", "me", "-A", "scram-sha-256", "--pwfile", "password", "-N"]
        subprocess.run([initdb, *arguments], check=True, capture_output=True, cwd=directory, **user_options)
        command = [initdb.with_name("postgres"), "-D", "data", "-h", "127.0.0.1", "-k", "", "-F"]
        with Server("postgresql://me@127.0.0.1:{}/postgres", directory, *command, **user_options) as server:
            probe = [initdb.with_name("pg_isready"), "-q", "-h", "127.0.0.1", "-p", str(server.port)]
            server.is_ready = lambda: subprocess.run(probe).returncode == 0
            wait_until(server.is_ready)
            yield server


@pytest.fixture
def tracking_server(tmp_path, monkeypatch):
    (directory := tmp_path / "server").mkdir()
    with Server("http://127.0.0.1:{}", directory, "mlflow", "server", "--workers", 1) as server:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", server.url)
        yield server


def build_command_line(name, **parameters):
    return ["l96exp", name, *(word for key, value in parameters.items() for word in (f"--{key}", str(value)))]


def list_runs(kind=None, status=None):
    from l96exp.tracking.store import Store

    return list(Store().search_runs({"kind": kind} if kind else {}, status))


def load_logged_model(run_id):
    """Load a run's pyfunc from the working directory's store. The URI is absolute, since MLflow caches stores by it."""
    import mlflow

    from l96exp.tracking.store import Store

    with mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=Store().uri), mock.patch.object(sys, "path", [*sys.path]):
        return mlflow.pyfunc.load_model(f"runs:/{run_id}/model")


def build_dataset(data, **parameters):
    """Build the data set that `train` would use."""
    from l96exp.config.builders import build_source
    from l96exp.config.command_parameters import DataParams

    return build_source(DataParams(data=data, **parameters), None).load_dataset()


def simulate_ar_process(lags, rows, channels=1, seed=0):
    """Simulate x_t = sum over k of lags[k] * x_{t-k}, plus unit Gaussian noise."""
    denominator = np.zeros(max(lags) + 1)
    denominator[[0, *lags]] = [1, *(-weight for weight in lags.values())]
    return lfilter([1], denominator, np.random.default_rng(seed).normal(size=(rows, channels)), axis=0)


def write_daily(path, rows=900):
    """Write a dated CSV of two correlated channels whose scales differ by a factor of 1,000."""
    values = simulate_ar_process({1: 0.9, 2: -0.3}, rows, 2)
    table = pd.DataFrame({"date": pd.date_range("2001-01-01", periods=rows), "flow": 5000 + 1000 * values[:, 0]})
    table["level"] = values[:, 1] + 0.5 * values[:, 0]
    table.to_csv(path, index=False)
    return table
