"""The tracking store with long text, copies, moves, other programs, other versions and failing servers."""

import contextlib
import getpass
import http.server
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import threading
import tomllib
import urllib.request
from pathlib import Path

import mlflow
import optuna
import psutil
import pytest
from alembic.script import ScriptDirectory

import l96exp
from benchmarks.processes import find_free_port, start_process, wait_until
from l96exp.errors import UserError
from l96exp.tracking import plugin
from l96exp.tracking.runs import SETTINGS_TAG, open_run
from l96exp.tracking.store import Store
from l96exp.tracking.tags import PARENT_TAG

PROJECT = Path(__file__).parents[2]
LAUNCHER = [sys.executable, "-c", "from l96exp.tracking.launcher import main; main()"]
PLAIN_MLFLOW = [sys.executable, "-m", "mlflow"]
SMALL = {"preset": "smoke", "model": "polynomial", "n": 8}


def execute_sql(database, statement, *values):
    with contextlib.closing(sqlite3.connect(database)) as connection, connection:
        return connection.execute(statement, values).fetchall()


@pytest.fixture
def installed_plugin(tmp_path, monkeypatch):
    """The entry points that pyproject.toml declares now, for new processes, whenever the package was installed."""
    groups = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := tmp_path / "site" / "plugin-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("".join(f"[{g}]\nsqlite = {e['sqlite']}\n" for g, e in groups.items()))
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(info.parent), str(PROJECT)]))


@pytest.fixture(scope="module")
def template_store(tmp_path_factory):
    """Creating one takes seconds, so the tests copy this."""
    with contextlib.chdir(tmp_path_factory.mktemp("store")), pytest.MonkeyPatch.context() as patch:
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        return Store().directory


@pytest.fixture
def store(template_store, working_directory):
    shutil.copytree(template_store, working_directory, dirs_exist_ok=True)
    return Store()


def test_json_of_any_size_round_trips(store):
    short, long = {"columns": "a,b"}, {"columns": ",".join(f"温度{k}" for k in range(2000))}
    with open_run(store, "train", "name") as run:
        run.log_json("short", short)
        run.log_settings(long)
        run.set_tags({"cut": json.dumps(long)[:8000]})
    record = store.get_run(run.id)
    assert json.loads(record.data.tags["short"]) == short
    assert store.read_json(record, "short") == short
    assert store.read_json(record, SETTINGS_TAG) == long
    with pytest.raises(UserError, match="truncated"):
        store.read_json(record, "cut")


def test_invalid_names_and_long_values_are_stored(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRUNCATE_LONG_VALUES", "false")  # MLflow then raises where it would cut
    long, names = "温" * 9000, ["a@b", "a=b", "", "../up", "n" * 300, "温度 [K]"]
    values = {f"p{k}": k for k in range(150)} | dict.fromkeys(names, "x\0\udcff") | {"long": long}
    with open_run(store, "train", long, {"first": long + "!"}) as run:
        for _ in range(2):
            run.log_params(values)
        run.set_tags(values)
        run.log_metrics(dict.fromkeys(names, 1.0))
        run.set_description(long)
    record = store.get_run(run.id)
    assert record.info.status == "FINISHED"
    assert len(record.info.run_name) == 250
    assert len(record.data.params) == len(values)
    assert len(record.data.metrics) == len(names)
    tags = record.data.tags
    assert tags.keys() >= record.data.params.keys()
    for stored in (record.data.params["long"], tags["long"], tags["mlflow.note.content"], tags["first"]):
        assert store.read_artifact(run.id, stored.split()[-1]).decode().removesuffix("!") == long


@pytest.mark.parametrize(("custom_name", "expected"), [("my best try", "my best try"), (None, "ours")])
def test_custom_run_name_is_kept(store, monkeypatch, custom_name, expected):
    run_id = store.client.create_run("0", run_name=custom_name).info.run_id
    monkeypatch.setenv("MLFLOW_RUN_ID", run_id)
    with open_run(store, "train", "ours"):
        pass
    assert store.get_run(run_id).info.run_name == expected


def test_failed_run_describes_cause_unless_description_is_final(store):
    for is_final, expected in ((False, "This run failed. &#60;b&#62; at x&#58;//me&#58;&#42;"), (True, "so far")):
        with pytest.raises(ValueError), open_run(store, "search", "ours") as run:
            run.set_description("so far", is_final)
            raise ValueError("<b> at x://me:secret@host")
        page = store.get_run(run.id).data.tags["mlflow.note.content"]
        assert page.startswith(expected)
        assert "secret" not in page


def test_resume_keeps_name_and_description_edited_in_ui(store):
    with open_run(store, "search", "ours") as run:
        run.set_description("first")
        run.set_description("second")
    assert store.get_run(run.id).data.tags["mlflow.note.content"] == "second"
    store.client.update_run(run.id, name="mine")
    store.client.set_tag(run.id, "mlflow.note.content", "my notes")
    with open_run(store, "search", "ours", resume=run.id) as run:
        run.set_description("third")
    record = store.get_run(run.id)
    assert (record.info.run_name, record.data.tags["mlflow.note.content"]) == ("mine", "my notes")


def test_search_runs_matches_tags_with_quotes(store):
    for value in ("it's", 'a "b" \\', "plain"):
        with open_run(store, "train", "name", {"study": value}) as run:
            pass
        assert [found.info.run_id for found in store.search_runs({"study": value})] == [run.id]


def test_run_of_later_format_is_rejected_and_unchanged(store):
    tags = {"kind": "train", "l96exp.format": "99", "l96exp.owner": "another form"}
    run_id = store.client.create_run("0", tags=tags).info.run_id
    for read in (lambda: l96exp.evaluate(run_id=run_id), lambda: list(Store().search_runs({"kind": "train"}, None))):
        with pytest.raises(UserError, match="later l96exp"):
            read()
    assert store.client.get_run(run_id).info.status == "RUNNING"


def create_proxied_run(store):
    execute_sql("mlflow.db", "UPDATE experiments SET artifact_location = 'mlflow-artifacts:/0'")
    return store.client.create_run("0").info.run_id


def test_experiment_created_by_ui_gets_local_artifact_directory(store, working_directory, monkeypatch):
    monkeypatch.setenv("MLFLOW_RUN_ID", create_proxied_run(store))
    for _ in ("taken over from mlflow run", "new"):
        with open_run(store, "train", "name") as run:
            run.log_files({"file": b"kept"})
        assert (working_directory / "mlruns/0" / run.id / "artifacts/file").read_bytes() == b"kept"


def test_experiment_with_proxied_runs_of_others_is_unchanged(store):
    store.client.set_terminated(create_proxied_run(store))
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI to that server"), open_run(store, "train", "name"):
        pass
    assert store.client.get_experiment("0").artifact_location == "mlflow-artifacts:/0"


@pytest.mark.slow
@pytest.mark.parametrize("script", [LAUNCHER, PLAIN_MLFLOW], ids=["launcher", "own"])
def test_ui_may_start_before_first_run(installed_plugin, script):
    port = find_free_port()
    with start_process(*script, "ui", "--workers", 1, "--port", port, port=port):
        options = [f"-P{name}={value}" for name, value in SMALL.items()]
        options += ["--env-manager", "local", "--run-name", "my try"]
        subprocess.run([*script, "run", PROJECT, "-e", "train", *options], check=True)
        [(run_id, run_name)] = execute_sql("mlflow.db", "SELECT run_uuid, name FROM runs")
        assert run_name == "my try"
        files = mlflow.MlflowClient("sqlite:///" + str(Path("mlflow.db").resolve())).list_artifacts(run_id)
        name = next(file.path for file in files if not file.is_dir)
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/get-artifact?run_id={run_id}&path={name}") as stored:
            assert stored.read() == Path("mlruns/0", run_id, "artifacts", name).read_bytes()


def copy_store_with_deleted_run(store, working_directory, hidden_files):
    with open_run(store, "train", "name") as run:
        run.log_files({"file": b"kept"})
    store.client.delete_run(run.id)
    ignore = None if hidden_files else shutil.ignore_patterns(".*")
    return shutil.copytree(working_directory, working_directory.parent / "copy", ignore=ignore), Path(
        "mlruns/0", run.id, "artifacts/file"
    )


@pytest.mark.parametrize(("script", "hidden_files"), [(LAUNCHER, True), (PLAIN_MLFLOW, False)], ids=["launcher", "own"])
def test_gc_in_copy_keeps_files_of_original(store, working_directory, installed_plugin, script, hidden_files):
    copy, file = copy_store_with_deleted_run(store, working_directory, hidden_files)
    subprocess.run([*script, "gc", "--tracking-uri", "sqlite:///mlflow.db"], cwd=copy, check=True)
    assert (working_directory / file).exists()
    assert not (copy / file).exists()


@pytest.mark.slow
def test_registered_model_loads_after_move(store, working_directory, installed_plugin):
    run_id = l96exp.train(**SMALL).run_id
    client = mlflow.MlflowClient(uri := f"sqlite:///{working_directory}/mlflow.db", uri)
    client.create_registered_model("mine")
    model = client.search_logged_models(["0"])[0]
    for source in (model.model_uri, model.artifact_location):
        client.create_model_version("mine", source, run_id)
    moved = working_directory.rename(working_directory.parent / "moved")
    code = "import mlflow; [print(mlflow.pyfunc.load_model(f'models:/mine/{k}').metadata.run_id) for k in (1, 2)]"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=moved, text=True).split() == [run_id] * 2


def get_previous_revision(library, scripts):
    return ScriptDirectory(Path(library.__file__).parent / scripts).get_revision("head").down_revision


def write_unusable_database(defect):
    """Make `mlflow.db` in the working directory unusable, as of an hour ago."""
    if defect in ("older", "newer"):
        revision = get_previous_revision(mlflow, "store/db_migrations") if defect == "older" else "later"
        execute_sql("mlflow.db", "CREATE TABLE experiments (experiment_id INTEGER)")
        execute_sql("mlflow.db", "CREATE TABLE alembic_version AS SELECT ? AS version_num", revision)
    elif defect == "foreign":
        execute_sql("mlflow.db", "CREATE TABLE addresses (name TEXT)")
    else:
        Path("mlflow.db").write_text("" if defect == "empty" else "my notes " * 100)
    os.utime("mlflow.db", (earlier := Path("mlflow.db").stat().st_mtime - 3600, earlier))
    return Path("mlflow.db").read_bytes()


@pytest.mark.parametrize(
    ("defect", "message"),
    [
        ("older", "older MLflow.*python.* -m mlflow db upgrade 'sqlite:///.*my work/mlflow.db'"),
        ("newer", "newer MLflow"),
        ("empty", "empty file"),
        ("foreign", "not an MLflow database"),
        ("text", "not a database"),
    ],
)
def test_unusable_database_is_rejected_and_unchanged(defect, message):
    before = write_unusable_database(defect)
    with pytest.raises(UserError, match=message):
        l96exp.train(**SMALL)
    assert Path("mlflow.db").read_bytes() == before


@pytest.mark.parametrize(
    "arguments",
    [["experiments", "search"], *(pytest.param(item, marks=pytest.mark.slow) for item in (["ui"], ["run", PROJECT]))],
)
def test_launcher_does_not_migrate_database(arguments):
    before = write_unusable_database("older")
    process = subprocess.run([*LAUNCHER, *arguments], capture_output=True, text=True, timeout=120)
    assert process.returncode == 2
    assert "mlflow db upgrade" in process.stderr
    assert "Traceback" not in process.stderr
    assert Path("mlflow.db").read_bytes() == before


@pytest.mark.parametrize(("older", "message"), [(True, "optuna storage upgrade --storage"), (False, "newer Optuna")])
def test_optuna_database_of_other_version_is_rejected_and_unchanged(store, older, message):
    revision = get_previous_revision(optuna, "storages/_rdb/alembic") if older else "later"
    execute_sql("optuna.db", "CREATE TABLE alembic_version AS SELECT ? AS version_num", revision)
    before = Path("optuna.db").read_bytes()
    with pytest.raises(UserError, match=message):
        l96exp.search(**SMALL)
    assert Path("optuna.db").read_bytes() == before


def log_file_run(store):
    with open_run(store, "train", "name") as run:
        run.log_files({"file": b"kept"})
    return run.id


def test_reading_moved_store_does_not_modify_it(store, working_directory, monkeypatch):
    run_id = log_file_run(store)
    stale_tags = {"l96exp.format": "2", "l96exp.owner": f"{socket.gethostname()} {os.getpid()} -9"}
    stale_id = store.client.create_run("0", tags=stale_tags).info.run_id
    monkeypatch.chdir(moved := working_directory.rename(working_directory.parent / "moved"))
    shutil.rmtree(".l96exp")
    before = (Path("mlflow.db").read_bytes(), sorted(moved.rglob("*")))
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "not created by reading")
    assert Store().read_artifact(run_id, "file") == b"kept"
    assert Store().get_run(stale_id).info.status == "KILLED"
    assert (Path("mlflow.db").read_bytes(), sorted(moved.rglob("*"))) == before

    log_file_run(Store())
    assert all(Path(uri).is_relative_to(moved) for (uri,) in execute_sql("mlflow.db", "SELECT artifact_uri FROM runs"))


def test_second_path_to_same_artifacts_is_not_a_move(store, working_directory, monkeypatch):
    log_file_run(store)
    (alias := working_directory.parent / "alias").mkdir()  # as a bind mount shows it
    (alias / "mlflow.db").hardlink_to(working_directory / "mlflow.db")
    (alias / "mlruns").symlink_to(working_directory / "mlruns")
    monkeypatch.chdir(alias)
    log_file_run(Store())
    assert all(
        Path(uri).is_relative_to(working_directory)
        for (uri,) in execute_sql("mlflow.db", "SELECT artifact_uri FROM runs")
    )


@pytest.mark.parametrize("is_foreign", [True, False])
def test_plugin_translates_paths_only_in_our_stores(store, working_directory, is_foreign):
    execute_sql("mlflow.db", "DELETE FROM experiment_tags")  # as if MLflow had created the database
    execute_sql("mlflow.db", "UPDATE experiments SET artifact_location = ?", str(working_directory / "mlruns/0"))
    if is_foreign:
        store.client.set_terminated(store.client.create_run("0").info.run_id)
    run_id = log_file_run(Store())
    copy = shutil.copytree(working_directory, working_directory.parent / "copy")
    before = (copy / "mlflow.db").read_bytes()
    location = plugin.tracking_store(f"sqlite:///{copy}/mlflow.db").get_run(run_id).info.artifact_uri
    assert Path(location).is_relative_to(working_directory if is_foreign else copy)
    assert (copy / "mlflow.db").read_bytes() == before


def test_runs_and_settings_of_other_programs_are_unchanged(store, working_directory):
    execute_sql("mlflow.db", "UPDATE experiments SET artifact_location = ?", str(working_directory / "mlruns/0"))
    execute_sql("mlflow.db", "DELETE FROM experiment_tags")
    store.client.set_terminated(store.client.create_run("0").info.run_id)
    launched = store.client.create_run("0", tags={"mlflow.project.entryPoint": "main"}).info.run_id
    log_file_run(Store())
    assert store.client.get_run(launched).info.status == "RUNNING"
    assert store.client.get_experiment("0").tags == {}


@pytest.mark.parametrize("is_older", [True, False])
def test_compatible_schema_of_other_mlflow_is_used_without_migration(store, working_directory, monkeypatch, is_older):
    monkeypatch.chdir(shutil.copytree(working_directory, working_directory.parent / "other version"))
    revision = get_previous_revision(mlflow, "store/db_migrations") if is_older else "later"
    execute_sql("mlflow.db", "UPDATE alembic_version SET version_num = ?", revision)
    execute_sql("mlflow.db", "DROP TABLE scorer_tags" if is_older else "ALTER TABLE runs ADD COLUMN added TEXT")
    schema = execute_sql("mlflow.db", "SELECT sql FROM sqlite_master")
    assert Store().read_artifact(log_file_run(Store()), "file") == b"kept"
    assert execute_sql("mlflow.db", "SELECT sql FROM sqlite_master") == schema
    assert execute_sql("mlflow.db", "SELECT version_num FROM alembic_version") == [(revision,)]


def test_runs_are_found_beyond_first_page_of_experiments(store):
    run_id = log_file_run(store)
    execute_sql(
        "mlflow.db",
        "WITH RECURSIVE ids(id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < 1100) "
        "INSERT INTO experiments (experiment_id, name, lifecycle_stage, creation_time, last_update_time) "
        "SELECT id, id, 'active', :time, :time FROM ids".replace(":time", str(2**50)),
    )
    assert [run.info.run_id for run in store.search_runs({"kind": "train"}, everywhere=True)] == [run_id]


def test_file_store_is_rejected_unless_database_exists(template_store, working_directory):
    Path("mlruns/0").mkdir(parents=True)
    Path("mlruns/0/meta.yaml").write_text("name: Default")
    with pytest.raises(UserError, match="file store of an older MLflow"):
        l96exp.train(**SMALL)
    assert not Path("mlflow.db").exists()
    shutil.copy(template_store / "mlflow.db", working_directory)
    assert l96exp.evaluate(run_id=l96exp.train(**SMALL, starts=5).run_id).metrics["forecast_error"] < 1


def test_database_is_closed_before_it_is_renamed(monkeypatch):
    open_files, replace = [], Path.replace

    def record_open_files(source, target):
        open_files.append([file.path for file in psutil.Process().open_files() if file.path == str(source)])
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", record_open_files)
    Store()
    assert open_files == [[]]


def test_run_from_python_has_context_tags_parent_and_system_metrics(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    with mlflow.start_run() as parent:
        monkeypatch.setenv("MLFLOW_ENABLE_SYSTEM_METRICS_LOGGING", "true")
        monkeypatch.setenv("MLFLOW_SYSTEM_METRICS_SAMPLING_INTERVAL", "0.05")
        with open_run(store, "train", "name") as run:
            wait_until(lambda: "system/cpu_utilization_percentage" in store.get_run(run.id).data.metrics, 60)
    record = store.get_run(run.id)
    assert record.info.user_id == getpass.getuser()
    assert record.data.tags[PARENT_TAG] == parent.info.run_id
    context_tags = {name: value for name, value in parent.data.tags.items() if name.startswith("mlflow.source.")}
    assert "mlflow.source.name" in context_tags
    assert record.data.tags.items() >= context_tags.items()


@contextlib.contextmanager
def serve_status(status):
    """Run an HTTP server on loopback that answers with `status`. Yield its URL and the list of requested paths."""
    paths = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            self.send_error(status)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()


@pytest.mark.parametrize("status", [403, 503])
def test_server_error_is_not_reported_as_lost_file(store, monkeypatch, status):
    run_id = log_file_run(store)
    with pytest.raises(UserError, match="has lost its file"):
        store.read_artifact(run_id, "absent")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with serve_status(status) as (url, _):
        execute_sql("mlflow.db", "UPDATE runs SET artifact_uri = ?", f"{url}/api/2.0/mlflow-artifacts/artifacts/0")
        with pytest.raises(OSError, match=f"download of file .* failed.*{status}"):
            Store().read_artifact(run_id, "file")


def test_unavailable_server_is_reported_after_one_retry(monkeypatch):
    with serve_status(503) as (url, paths):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        with pytest.raises(UserError, match=r"Cannot open the tracking store.*503"):
            Store()
    assert len([path for path in paths if "experiments/get" in path]) == 2
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in os.environ
