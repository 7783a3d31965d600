"""The last lines that a run logged, which are stored with its traceback if it fails.

They are taken once a record has been handled, so they show what filters have made of it. A run
that logs nothing pays nothing.
"""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Sequence

from towpath.handler.batch import jobs_in
from towpath.handler.run import Run
from towpath.model.tracebacks import LOG_HEADING, storable

_LINES = 20
_WIDTH = 300  # characters


def keep_line(line: str) -> None:
    for job in jobs_in():
        if isinstance(run := job._port, Run) and not run.outcome:
            run.logged = (*run.logged[1 - _LINES :], line)


def keep(record: logging.LogRecord) -> None:
    keep_line(line_of(record))


def line_of(record: logging.LogRecord) -> str:
    text = record.getMessage()[:_WIDTH]
    if record.exc_info and (error := record.exc_info[1]) is not None:
        text += f" ({type(error).__name__}: {str(error)[:_WIDTH]})"
    elif record.exc_text:  # from a child process
        text += f" ({record.exc_text.rpartition(chr(10))[2][:_WIDTH]})"
    clock = time.strftime("%H:%M:%S", time.gmtime(record.created))
    line = f"{clock}.{int(record.msecs):03} {record.levelname} {record.name}: {text}"
    # One line, so that no text in it can pass for a part of the traceback.
    return " ".join((line if len(line) <= _WIDTH else f"{line[:_WIDTH]}...").splitlines())


@functools.cache
def watch(on_record: Callable[[logging.LogRecord], None] = keep) -> None:
    """A handler on the root logger would miss loggers that do not propagate, and would turn off
    `basicConfig` and the last resort. So this wraps the method that all records pass through.
    """
    call_handlers = logging.Logger.callHandlers

    @functools.wraps(call_handlers)
    def call_and_keep(self: logging.Logger, record: logging.LogRecord) -> None:
        call_handlers(self, record)
        if jobs_in():
            with contextlib.suppress(Exception):  # a bad format is the handlers' to report
                on_record(record)

    logging.Logger.callHandlers = call_and_keep  # type: ignore[method-assign]


def with_lines(traceback: str | None, lines: Sequence[str]) -> str | None:
    if not lines:
        return traceback
    tail = storable("".join(f"  {line}\n" for line in lines))
    return f"{traceback or ''}\n{LOG_HEADING}\n{tail}".lstrip("\n")
