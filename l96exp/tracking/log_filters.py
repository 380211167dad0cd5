"""Suppression of MLflow's log messages about our calls, even if the user's program has configured its logging."""

import contextlib
import logging
from collections.abc import Iterator


@contextlib.contextmanager
def suppress_below_error(logger_name: str) -> Iterator[None]:
    """Drop that logger's messages below the level ERROR within the context."""

    def is_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    (logger := logging.getLogger(logger_name)).addFilter(is_error)
    try:
        yield
    finally:
        logger.removeFilter(is_error)
