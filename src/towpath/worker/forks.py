"""Lets a process that a handler forks behave as it would in any Python program."""

import contextlib
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_replaced: dict[int, tuple[object, Any]] = {}  # for each signal, our handler and the one before it
_forking = threading.local()
pid = os.getpid()  # kept here, since each run needs it twice and it is a system call


@contextlib.contextmanager
def handling(
    numbers: Iterable[int], handler: Callable[[int, FrameType | None], object]
) -> Iterator[None]:
    """For the main thread. A fork gets the earlier handlers back."""
    # None is for a handler that was not set in Python.
    before = {number: signal.signal(number, handler) or signal.SIG_DFL for number in numbers}
    _replaced.update({number: (handler, earlier) for number, earlier in before.items()})
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)
            _replaced.pop(number, None)


def _hold_signals() -> None:
    """Python forgets a signal that reaches a fork before its hooks have run."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, list(_replaced))


def _release_signals() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _restore_handlers() -> None:
    global pid
    pid = os.getpid()
    for number, (ours, earlier) in _replaced.items():
        if signal.getsignal(number) is ours:
            # That of asyncio.run would only cancel a task, on a loop that the fork does not run.
            is_runners = (
                getattr(getattr(earlier, "func", None), "__module__", "") == "asyncio.runners"
            )
            signal.signal(number, signal.default_int_handler if is_runners else earlier)
    _replaced.clear()
    _release_signals()


os.register_at_fork(
    before=_hold_signals, after_in_parent=_release_signals, after_in_child=_restore_handlers
)


def exit_if_forked(began_in: int, error: BaseException | None) -> None:
    """A fork that leaves the handler, as by sys.exit, must not go on as a copy of the worker."""
    if pid == began_in:
        return
    code = error.code if isinstance(error, SystemExit) else error
    try:
        if isinstance(code, BaseException):
            traceback.print_exception(code)
        elif not isinstance(code, int | None):
            print(code, file=sys.stderr)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code & 255 if isinstance(code, int) else int(code is not None))
