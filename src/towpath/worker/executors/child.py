"""What runs inside a child process."""

import asyncio
import contextlib
import contextvars
import ctypes
import inspect
import multiprocessing
import os
import pickle
import resource
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from towpath.handler.batch import batch_key
from towpath.handler.job import Job, note_ending, running_job, watch_writes
from towpath.handler.registry import Hook, hooks_behind
from towpath.handler.verdict import encode_result
from towpath.runtime.threads import Ending
from towpath.storage.calls.wire import Claimed, Fence
from towpath.worker import escapes, forks
from towpath.worker.executors import calling, output, relay
from towpath.worker.executors.calling import attempt
from towpath.worker.executors.errors import Packed
from towpath.worker.executors.link import DRAIN, INTERRUPT, Line, Parent, Reply

_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Assignment:
    # These are pickled apart, so that a failure to import is the job's and not the child's.
    setup: bytes
    code: bytes  # the handler's function, the middleware's, retry_on's classes and a batch's key
    is_batch: bool
    has_grace: bool
    claims: list[tuple[Claimed, Fence, float]]  # each with the duration of its lease
    schema: str
    log_levels: dict[str, int]


@dataclass(frozen=True)
class Done:
    endings: list[str | Packed | None]  # for each job, its result or its error
    memory_mb: float


BEGIN = ("begin",)  # the message that comes just before the handler

_for_life = contextlib.ExitStack()  # never closed, so that it lasts through the exit hooks


def serve(pipe: Connection, replies: Connection, parent_pid: int) -> None:
    # A service manager signals every process, but draining is the parent's decision. A handler that
    # does nothing, unlike SIG_IGN, is not passed on to programs that a job starts.
    _for_life.enter_context(forks.handling(forks.STOP_SIGNALS, lambda *_: None))
    _tie_to_parent(parent_pid)
    output.write_by_line()
    # One loop for all its jobs, as in the parent, so that handlers may keep clients between them.
    with asyncio.Runner() as runner, contextlib.suppress(EOFError):
        escapes.contain_tasks(runner.get_loop())
        server = _Server(pipe, runner)
        threading.Thread(target=server.listen, args=(replies,), daemon=True).start()
        while assignment := pipe.recv():
            pipe.send(server.perform(assignment))


class _Server:
    def __init__(self, pipe: Connection, runner: asyncio.Runner) -> None:
        self._pipe = pipe
        self._runner = runner
        self._line = Line(pipe)
        self._is_set_up = False
        # What an import sets, such as an error tracker's scope, is there for each job.
        self._variables = contextvars.copy_context()

    def listen(self, replies: Connection) -> None:
        """A child is interrupted once at most, and then retired."""
        with contextlib.suppress(EOFError, OSError):
            while True:
                if isinstance(message := replies.recv(), Reply):
                    self._line.receive(message)
                elif message == DRAIN:
                    Parent.is_draining = True
                else:
                    self._line.interrupt(message)

    def perform(self, assignment: Assignment) -> Done:
        self._line = line = Line(self._pipe)
        output.discard_if_unread()
        try:
            called = attempt(self._set_up_and_call, assignment)
            endings = called.result or [called] * len(assignment.claims)
            packed: dict[int, Packed] = {}  # once for an error that a whole batch shares
            return Done([_for_parent(ending, packed) for ending in endings], _memory_mb())
        finally:
            line.hang_up()
            for stream in (sys.stdout, sys.stderr):  # it may be killed before it would flush
                with contextlib.suppress(Exception):
                    stream.flush()

    def _set_up_and_call(self, assignment: Assignment) -> list[Ending]:
        line = self._line
        function, hooks, retry_on, key = self._variables.run(self._load, assignment)
        relay.install(line.tell, assignment.log_levels)
        if assignment.has_grace:
            signal.signal(INTERRUPT, line.stop_if_interrupted)
        watch_writes()
        jobs = [
            Job(claimed, Parent(line, place, fence, assignment.schema, lease, retry_on))
            for place, (claimed, fence, lease) in enumerate(assignment.claims)
        ]
        self._variables.run(hooks_behind.set, assignment.claims[0][0].hooks_behind)
        self._variables.run(batch_key.set, key)
        line.tell(BEGIN)  # only now, so that starting a child does not count towards a timeout
        call = partial(self._call, function, assignment.is_batch)
        variables = self._variables.copy()
        if not assignment.is_batch:
            variables.run(running_job.set, jobs[0])
        return variables.run(calling.in_middleware, [*map(Hook, hooks)], jobs, call)

    def _load(self, assignment: Assignment) -> Any:
        process = multiprocessing.current_process()
        vars(process)["towpath_is_importing"] = True
        try:
            if not self._is_set_up:
                pickle.loads(assignment.setup)()
                self._is_set_up = True
            return pickle.loads(assignment.code)
        finally:
            vars(process)["towpath_is_importing"] = False

    def _call(
        self, function: Callable[[Any], Any], is_batch: bool, jobs: list[Job]
    ) -> list[Ending]:
        call = calling.bind(function, is_batch, jobs)
        if is_batch:
            whole = calling.batch_variables(jobs).run(self._call_whole, jobs, call)
            return [*map(_encoded, calling.share_out(whole, jobs))]
        return [_encoded(self._call_whole(jobs, call))]

    def _call_whole(self, jobs: list[Job], call: Callable[[], Any]) -> Ending:
        line = self._line

        def plain() -> Any:
            with line.interruptible():
                return call()

        async def awaited() -> Any:
            with line.interruptible(asyncio.current_task()):
                return await ending.result

        ending = calling.call_blocking(jobs, plain)
        if inspect.isawaitable(ending.result):
            variables = contextvars.copy_context()
            ending = self._runner.run(calling.call_awaited(jobs, awaited), context=variables)
        for job in jobs:
            note_ending(job, line.has_stopped)
        return ending


def _encoded(ending: Ending) -> Ending:
    return ending if ending.error is not None else attempt(encode_result, ending.result)


def _for_parent(ending: Ending, packed: dict[int, Packed]) -> str | Packed | None:
    if ending.error is None:
        text: str | None = ending.result
        return text
    if id(ending.error) not in packed:
        packed[id(ending.error)] = Packed.of(ending.error)
    return packed[id(ending.error)]


def _tie_to_parent(parent_pid: int) -> None:
    # A group of its own: Ctrl-C reaches only the parent, and a kill reaches its subprocesses.
    os.setpgid(0, 0)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, forks.STOP_SIGNALS)
    if sys.platform == "linux":  # works even while a handler holds the GIL
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:
        os._exit(1)
    threading.Thread(target=_die_with_parent, daemon=True).start()


def _die_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


def _memory_mb() -> float:
    with contextlib.suppress(OSError):
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (2**20 if sys.platform == "darwin" else 2**10)
