"""A process that is a worker or a scheduler and nothing else, and so may decide when it exits."""

import asyncio
import atexit
import contextlib
import importlib
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NoReturn

import click

from towpath.api import inheritance
from towpath.api.core import core_of
from towpath.api.queue import Queue
from towpath.api.scheduler import Scheduler, has_failed
from towpath.errors import TowpathError
from towpath.model.policy import WorkerOptions
from towpath.runtime import reporting
from towpath.runtime.reporting import log
from towpath.worker import escapes
from towpath.worker.supervisor import Supervision
from towpath.worker.worker import Worker

_HOOKS_GRACE = 3  # for worker hooks to end, once the worker has given up on a handler
_THREADS_GRACE = 5  # for threads that handlers have left behind


def pass_on_flags(queue: Queue, url: str | None, schema: str | None) -> None:
    """So that a program which a handler starts, and which imports the app, connects alike."""
    core = core_of(queue)
    inheritance.export(core.name(), core.origin, url, schema)


def run_worker(
    queue: Queue,
    options: WorkerOptions,
    shutdown_timeout: float | None,
    supervision: Supervision | None,
) -> None:
    worker = core_of(queue).new_worker(options)
    if not core_of(queue).registry.handlers:
        log.warning("This Queue has no handlers. Does its module import those that register them?")
    if supervision:
        supervision.on_stop = lambda now: worker.request_stop(0 if now else shutdown_timeout)

        def report(started: Future[None]) -> None:
            if not started.exception():
                supervision.report_started()

        worker.started.add_done_callback(report)
    closed, joined = threading.Event(), threading.Event()
    threading.Thread(target=_see_out, args=(worker, closed, joined), daemon=True).start()
    # Not asyncio.run, which would wait for ever for a task that ignores its cancellation.
    runner = asyncio.Runner(loop_factory=_loop_factory())
    asyncio.set_event_loop(loop := runner.get_loop())
    try:
        escapes.run_to_end(loop, worker.run(shutdown_timeout))
    except TowpathError:
        if worker.started.done() and not worker.started.exception():  # it has logged why
            raise click.exceptions.Exit(1) from None
        raise
    except Exception:
        log.exception("The worker could not run")
        raise click.exceptions.Exit(1) from None
    finally:
        if worker.left_handlers_running():
            _exit_now(1)
        runner.close()
        closed.set()
        atexit.register(joined.set)  # the first hook to run, once Python has joined its threads
        queue.sync.close()


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    try:
        uvloop = importlib.import_module("uvloop")
    except ImportError:
        return asyncio.new_event_loop
    factory: Callable[[], asyncio.AbstractEventLoop] = uvloop.new_event_loop
    return factory


def _see_out(worker: Worker, closed: threading.Event, joined: threading.Event) -> None:
    """Ends the process if the main thread cannot: a handler blocks its loop, or has left a thread
    or a task that Python would wait for.
    """
    while worker.is_alive():
        if worker.has_given_up():
            time.sleep(_HOOKS_GRACE)
            _exit_now(1)
        time.sleep(0.25)
    time.sleep(_THREADS_GRACE)
    # Exit hooks may take their time, and a program that called the command may go on.
    is_exiting = _is_python_exiting()
    if (is_exiting and not joined.is_set()) or not closed.is_set():
        message = "Exiting without waiting for a thread or a task that a handler left running"
        _exit_now(1, lambda: log.warning(message))
    if is_exiting and reporting.records.is_stuck():  # logging would wait for that handler's lock
        _exit_now(1)


def _is_python_exiting() -> bool:
    """A thread pool refuses work from the moment when Python begins to join threads at exit."""
    try:
        ThreadPoolExecutor(1).submit(int)
    except RuntimeError:
        return True
    return False


def _exit_now(code: int, last_words: Callable[[], None] = lambda: None) -> NoReturn:
    def say_last_words() -> None:
        reporting.flush()
        last_words()

    for flush in (say_last_words, logging.shutdown, sys.stdout.flush, sys.stderr.flush):
        # A stuck handler may hold the stream's lock.
        flushing = threading.Thread(target=flush, daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread can start while Python shuts down
            flushing.start()
            flushing.join(1)
    os._exit(code)


def run_scheduler(scheduler: Scheduler) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        scheduler.sync.start()
        log.info("The scheduler is running")
        while not has_failed(scheduler):
            time.sleep(0.25)  # a signal that another thread took wakes nobody
        raise click.exceptions.Exit(1)
    scheduler.sync.stop()
    log.info("The scheduler has stopped")
