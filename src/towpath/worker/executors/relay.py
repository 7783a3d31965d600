"""Carries a child process's log records to its worker, whose logging set-up it does not inherit.

Only records that find no handler in the child go, so one that sets up its own logs nothing twice.
"""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass

from towpath.worker import log_tail

_PLAIN = (str, int, float, bool, type(None))


def levels() -> dict[str, int]:
    """In the worker. The root logger's name is empty."""
    named = logging.root.manager.loggerDict.copy()
    return {"": logging.root.level} | {
        name: logger.level
        for name, logger in named.items()
        if isinstance(logger, logging.Logger) and logger.level
    }


@dataclass(frozen=True)
class Relayed:
    record: logging.LogRecord
    tracked: bool  # Sentry has seen it in the child


def deliver(relayed: Relayed) -> None:
    """In the worker."""
    record = relayed.record
    logger: logging.Logger | None = logging.getLogger(record.name)
    assert logger
    log_tail.tap(logger)
    if not relayed.tracked:
        logger.handle(record)
    elif not logger.disabled and logger.filter(record):
        # Past `callHandlers`, where Sentry listens, and would report it a second time.
        while logger:
            for handler in logger.handlers:
                if record.levelno >= handler.level:
                    handler.handle(record)
            logger = logger.parent if logger.propagate else None


def install(send: Callable[[object], bool], worker_levels: dict[str, int]) -> None:
    """In the child."""
    _relay.send = send
    logging.lastResort = _relay
    log_tail.watch(_relay.send_line)
    if not logging.root.handlers:
        for name, level in worker_levels.items():
            if not (logger := logging.getLogger(name)).level or not name:
                logger.setLevel(level)


class _Relay(logging.Handler):
    send: Callable[[object], bool]

    def send_line(self, line: str) -> None:
        """At once, since a child that is killed says no more."""
        self.send(line)

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)  # which also puts a traceback into words, as exc_text
            fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
            plain = {
                name: value if type(value) in _PLAIN else repr(value)
                for name, value in fields.items()
            }
            tracked = getattr(sys.modules.get("sentry_sdk"), "is_initialized", bool)()
            if not self.send(Relayed(logging.makeLogRecord(plain), tracked)):
                print(text, file=sys.stderr)
        except Exception:
            self.handleError(record)


_relay = _Relay()
