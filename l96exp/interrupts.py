"""Deferring SIGINT and SIGTERM during a write to a store."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextlib.contextmanager
def defer_signals() -> Iterator[None]:
    """Deliver signals after the block: an interrupt inside a transaction leaves the database locked.

    A repeated signal is delivered immediately, in case a server hangs.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pending: list[int] = []

    def record_signal(signal_number: int, _frame: object) -> None:
        signal.signal(signal_number, handlers[signal_number])
        pending.append(signal_number)

    handlers: dict[int, Any] = {
        signal_number: signal.getsignal(signal_number) or signal.SIG_DFL for signal_number in _SIGNALS
    }
    try:
        for signal_number in handlers:
            signal.signal(signal_number, record_signal)
        yield
    finally:
        for signal_number in handlers.keys() - pending:
            signal.signal(signal_number, handlers[signal_number])
        for signal_number in pending:
            signal.raise_signal(signal_number)
