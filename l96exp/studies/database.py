"""Optuna studies in SQLite or PostgreSQL."""

import contextlib
import hashlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import optuna
import sqlalchemy
from filelock import FileLock

from l96exp.errors import UserError
from l96exp.paths import PRIVATE_DIRECTORY, format_sqlite_url, get_sqlite_path
from l96exp.schemas import create_unpooled_engine, get_connect_arguments, read_schema_state, reject_schema
from l96exp.studies.storage import StudyStorage

_MIGRATIONS_DIRECTORY = Path(optuna.__file__).parent / "storages" / "_rdb" / "alembic"
_LOCK_POLL_SECONDS = 0.2
_POLLS_BEFORE_NOTICE = 10  # shorter waits are not reported


class DatabaseStorage(StudyStorage):
    """Studies in SQLite with file locks, or in PostgreSQL with advisory locks. Both are released if the holder dies.

    Args:
        url: The parameter `storage`: a `sqlite:///` or `postgresql://` URL, or None for `optuna.db`.
        default_directory: The directory of that file.

    Raises:
        UserError: If the database cannot be opened, or has the schema of another Optuna version.
    """

    def __init__(self, url: str | None, default_directory: Path) -> None:
        self._file = get_sqlite_path(url) if url else default_directory / "optuna.db"
        if self._file and not self._file.parent.is_dir():
            raise UserError(f"storage must be in an existing directory; got {self._file}. Create the directory.")
        url = format_sqlite_url(self._file) if self._file else str(url)
        if not url.startswith(("sqlite:///", "postgresql://", "postgresql+psycopg://")):
            raise UserError(f"storage must be a sqlite:/// or a postgresql:// URL; got {url!r}.")
        self._url = url.replace("postgresql://", "postgresql+psycopg://", 1)
        options = {} if self._file else {"pool_pre_ping": True, "connect_args": get_connect_arguments(self._url)}
        try:
            with self.acquire_locks(["tables"]):  # concurrent creation of the tables crashes
                if (state := read_schema_state(self._url, _MIGRATIONS_DIRECTORY)) in ("older", "unknown"):
                    reject_schema(self._url, state, "Optuna", "optuna storage upgrade --storage")
                self._database = optuna.storages.RDBStorage(self._url, engine_kwargs=options)
        except UserError:
            raise
        except ImportError:
            raise UserError('PostgreSQL needs an extra. In the project directory: pip install ".[cluster]".') from None
        except (sqlalchemy.exc.DBAPIError, ValueError) as error:
            cause = str(error).partition("\n")[0]
            raise UserError(f"Cannot open storage={url}: {cause}. Check the URL, the server and PGPASSWORD.") from None
        super().__init__(self._database)

    def close(self) -> None:
        """Close the pooled connections."""
        self._database.engine.dispose()

    @contextlib.contextmanager
    def acquire_locks(self, names: Iterable[str], on_wait: Callable[[str], None] | None = None) -> Iterator[None]:
        """Hold the named locks. They are acquired in sorted order, which prevents deadlock."""
        with contextlib.ExitStack() as stack:
            if self._file is None:
                connection = stack.enter_context(create_unpooled_engine(self._url).connect())
                connection.execution_options(isolation_level="AUTOCOMMIT")

            def try_acquire(key: int) -> bool:
                if self._file is None:
                    return bool(connection.scalar(sqlalchemy.select(sqlalchemy.func.pg_try_advisory_lock(key))))
                with contextlib.suppress(TimeoutError):
                    stack.enter_context(FileLock(self._file.parent / PRIVATE_DIRECTORY / f"{key:x}.lock", timeout=0))
                    return True
                return False

            for name in sorted(names):
                key = int(hashlib.sha256(name.encode()).hexdigest()[:15], 16)  # 60 bits fit PostgreSQL's bigint
                for poll_count in itertools.count(1):
                    if try_acquire(key):
                        break
                    if on_wait and poll_count == _POLLS_BEFORE_NOTICE:
                        on_wait(name)
                    time.sleep(_LOCK_POLL_SECONDS)
            yield
