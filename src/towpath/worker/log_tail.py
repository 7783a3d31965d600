"""The last lines that a run wrote to its log, which are stored with its traceback if it fails.

They are taken from a handler that has written them, so its level, its filters and its formatter
keep out of the database what they keep out of the log. A run that logs nothing pays nothing.
"""

import contextlib
import functools
import inspect
import logging
import weakref
from collections.abc import Callable, Sequence
from typing import Any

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


@functools.cache
def watch(on_line: Callable[[str], object] = keep_line) -> None:
    """Only streams and files, as they write. Other handlers pass records on, and may be followed by
    a filter. A stream with a `write` of its own may be one too.
    """
    emit = logging.StreamHandler.emit

    @functools.wraps(emit)
    def emit_and_keep(self: "logging.StreamHandler[Any]", record: logging.LogRecord) -> None:
        emit(self, record)
        if jobs_in() and record not in _kept:
            with contextlib.suppress(Exception):  # a bad format is the handler's to report
                if inspect.isbuiltin(self.stream.write):
                    on_line(_one_line(self.format(record)))
                    _kept.add(record)

    logging.StreamHandler.emit = emit_and_keep  # type: ignore[assignment]


def with_lines(traceback: str | None, lines: Sequence[str]) -> str | None:
    if not lines:
        return traceback
    tail = storable("".join(f"  {line}\n" for line in lines))
    return f"{traceback or ''}\n{LOG_HEADING}\n{tail}".lstrip("\n")
