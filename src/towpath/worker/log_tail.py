"""The last lines that a run wrote to its log, which are stored with its traceback if it fails.

They are taken from the handler that writes them, so its level, its filters and its formatter
keep out of the database what they keep out of the log. A run that logs nothing pays nothing.
"""

import contextlib
import inspect
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

from towpath.handler.batch import jobs_in
from towpath.handler.run import Run
from towpath.model.tracebacks import LOG_HEADING, storable

_LINES = 20
_WIDTH = 300  # characters
_kept: "weakref.WeakSet[logging.LogRecord]" = weakref.WeakSet()  # once, for all of its handlers


def keep_line(line: str) -> None:
    for job in jobs_in():
        if isinstance(run := job._port, Run) and not run.outcome:
            run.logged = (*run.logged[1 - _LINES :], line)


def _one_line(text: str) -> str:
    """So that no text in it can pass for a part of the traceback. Of many it has the two ends."""
    lines = text.splitlines()
    ends = lines if len(lines) <= 2 else [lines[0], "...", lines[-1]]
    return " ".join(each if len(each) <= _WIDTH else f"{each[:_WIDTH]}..." for each in ends)


class _Tap(logging.Filter):
    """The last filter of a handler, which sees exactly the records that the handler will write."""

    def __init__(self, handler: "logging.StreamHandler[Any]") -> None:
        super().__init__()
        self._handler = handler

    def filter(self, record: logging.LogRecord) -> bool:
        if jobs_in() and record not in _kept and self._handler.filters[-1] is self:
            with contextlib.suppress(Exception):  # a bad format is the handler's to report
                # A stream with a `write` of its own may remove secrets there.
                if (stream := self._handler.stream) is None or inspect.isbuiltin(stream.write):
                    _on_line(_one_line(self._handler.format(record)))
                    _kept.add(record)
        return True


def tap(logger: logging.Logger | None) -> None:
    """Only the standard library's stream and file handlers. Any other handler may pass a record on
    to more filters, or change it as it writes.
    """
    while logger:
        for handler in logger.handlers:
            if _is_standard_stream(handler) and not isinstance([None, *handler.filters][-1], _Tap):
                others = [each for each in handler.filters if not isinstance(each, _Tap)]
                handler.filters = [*others, _Tap(handler)]
        logger = logger.parent if logger.propagate else None


def _is_standard_stream(handler: logging.Handler) -> TypeGuard["logging.StreamHandler[Any]"]:
    return isinstance(handler, logging.StreamHandler) and all(
        getattr(method, "__module__", "") in ("logging", "logging.handlers")
        for method in (handler.handle, handler.filter, handler.emit)
    )


def watch(on_line: Callable[[str], object] = keep_line) -> None:
    """Handlers can be added at any time, so they are tapped whenever a run makes a record."""
    global _on_line, _factory
    _on_line, make = on_line, logging.getLogRecordFactory()

    def make_and_tap(name: str | None, *args: Any, **kwargs: Any) -> logging.LogRecord:
        if name and jobs_in():
            tap(logging.getLogger(name))
        return make(name, *args, **kwargs)

    if make is not _factory:
        logging.setLogRecordFactory(_factory := make_and_tap)


_on_line: Callable[[str], object] = keep_line
_factory: object = None


def with_lines(traceback: str | None, lines: Sequence[str]) -> str | None:
    if not lines:
        return traceback
    tail = storable("".join(f"  {line}\n" for line in lines))
    return f"{traceback or ''}\n{LOG_HEADING}\n{tail}".lstrip("\n")
