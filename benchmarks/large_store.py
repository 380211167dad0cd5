"""A store with many runs, created by duplicating a real search's trials with new seeds."""

import contextlib
import sqlite3

_TABLES = ("runs", "params", "tags", "latest_metrics", "metrics")


def grow_to(count: int) -> None:
    """Add copies of the trials in the current directory's store until it holds `count` runs."""
    with contextlib.closing(sqlite3.connect("mlflow.db")) as store, store:
        trials = [run for (run,) in store.execute("SELECT run_uuid FROM tags WHERE key = 'kind' AND value = 'trial'")]
        columns = {table: [row[1] for row in store.execute(f"PRAGMA table_info({table})")] for table in _TABLES}
        for index in range(store.execute("SELECT count(*) FROM runs").fetchone()[0], count):
            ids = {"old": trials[index % len(trials)], "new": f"{index:032x}", "shift": 1000 * (index // len(trials))}
            for table, names in columns.items():
                values = ", ".join(":new" if name == "run_uuid" else f'"{name}"' for name in names)
                store.execute(f"INSERT INTO {table} SELECT {values} FROM {table} WHERE run_uuid = :old", ids)
            store.execute("UPDATE params SET value = value + :shift WHERE run_uuid = :new AND key = 'seed'", ids)
