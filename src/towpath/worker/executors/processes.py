"""Child processes that run handlers, where a timeout or a cancel really stops one."""

import contextlib
import contextvars
import functools
import inspect
import linecache
import math
import multiprocessing
import multiprocessing.resource_tracker
import multiprocessing.util
import os
import pickle
import signal
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from towpath.errors import Fatal, TowpathError
from towpath.handler.batch import batch_key
from towpath.handler.job import Job
from towpath.handler.port import Message
from towpath.handler.registry import Handler, Hook
from towpath.handler.run import Run
from towpath.handler.verdict import ChildError, Closing
from towpath.model import checks, codec, tracebacks
from towpath.model.policy import WorkerSettings
from towpath.runtime.blocking import run_blocking
from towpath.runtime.clock import monotonic
from towpath.runtime.threads import DaemonThreads, Ending
from towpath.worker import forks, log_tail
from towpath.worker.executors import calling, output, relay
from towpath.worker.executors import child as protocol
from towpath.worker.executors.errors import Packed
from towpath.worker.executors.link import DRAIN, Asked, Reply
from towpath.worker.executors.threads import InThread

_LOOK_INTERVAL = 0.25
_EXIT_GRACE = 2  # for a child's exit hooks

# Reads until the worker is gone. It needs nothing of the child, which may hold the GIL, and unlike
# Linux's death signal it reaches the programs that a handler has started.
_GUARD = 'trap "" HUP INT TERM; read _; kill -s KILL -- "-$0" "$0"'


class _Child:
    def __init__(self) -> None:
        # Spawned: a fork would copy locks that this process's other threads hold.
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        heard, self._replies = spawn.Pipe(duplex=False)
        self.process = spawn.Process(
            target=protocol.serve, args=(theirs, heard, os.getpid()), name="towpath-child"
        )
        multiprocessing.resource_tracker.ensure_running()  # first, as it unblocks these signals
        # The child inherits this, and so is safe from them until it has handlers of its own.
        signal.pthread_sigmask(signal.SIG_BLOCK, forks.STOP_SIGNALS)
        output.discard_if_unread()
        with theirs, heard:
            self.process.start()
        self.jobs = 0
        self.began = False  # the handler of its current job
        self._lock = threading.Lock()
        self._telling = threading.Lock()
        self._guard: subprocess.Popen[bytes] | None = None
        with contextlib.suppress(FileNotFoundError):  # some images have no shell
            self._guard = subprocess.Popen(
                ["/bin/sh", "-c", _GUARD, str(self.process.pid)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def signal_kill(self) -> None:
        """Kills it with whatever its handlers started, and does not wait."""
        assert self.process.pid
        self.process.kill()  # it may be too young to have a group
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def tell(self, message: object) -> None:
        """It blocks while the pipe is full, so it is not for the reactor."""
        with self._telling, contextlib.suppress(OSError):
            self._replies.send(message)

    def kill(self) -> None:
        """Returns once it is gone."""
        with self._lock:
            if self.pipe.closed:
                return
            self.signal_kill()
            self.process.join()
            self.pipe.close()
            with self._telling:
                self._replies.close()
            if self._guard:
                self._guard.kill()
                self._guard.communicate()

    def dismiss(self) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send(None)

    def death(self) -> ChildError:
        give_up_at = monotonic() + _EXIT_GRACE
        # Not a join, which returns with no code if another thread's start() has just reaped it.
        while self.process.exitcode is None and monotonic() < give_up_at:
            time.sleep(0.01)
        self.kill()
        if (code := self.process.exitcode or 0) >= 0:
            how = f"exited with code {code}"
        else:
            names = {number.value: number.name for number in signal.Signals}
            how = f"was killed by {names.get(-code, f'signal {-code}')}"
        when = "" if self.began else " while it was starting. The worker's output may say why"
        return ChildError(f"ChildDied: the process that ran this job {how}{when}")


class _Stopper:
    """The `stop` of the runs of one assignment."""

    def __init__(
        self, child: _Child, runs: list[Run], grace: float, tell: Callable[[object], object]
    ) -> None:
        self._child = child
        self._runs = runs
        self._grace = grace
        self._tell = tell
        self._once = threading.Lock()
        self.is_over = False

    def __call__(self) -> None:
        if self.is_over:
            return
        if not (reason := calling.must_stop(self._runs)):
            if self._runs[0].is_draining:
                self._tell(DRAIN)
            return
        # With its lease gone, another worker may be about to start the job.
        is_lost = reason == "lease_lost" or any(run.has_lost_lease for run in self._runs)
        if is_lost or not (self._grace and self._child.began):
            self._child.signal_kill()
        elif self._once.acquire(blocking=False):
            self._tell(reason)
            reactor = self._runs[0].context.database.reactor
            reactor.soon(reactor.loop.call_later, self._grace, self._kill)

    def _kill(self) -> None:
        if not self.is_over:
            self._child.signal_kill()


class InChild:
    """A thread watches each child, and serves what its jobs ask."""

    def __init__(
        self, threads: InThread, settings: WorkerSettings, setup: Callable[[], object]
    ) -> None:
        self._threads = threads
        self._setup = pickle.dumps(setup)
        self._settings = settings
        self._idle: list[_Child] = []
        self._all: set[_Child] = set()
        # These outlive the children, as Linux ties a child's death signal to the starting thread.
        self._starters = DaemonThreads("towpath-starter")
        # multiprocessing joins its children at exit, and ours would wait for work for ever.
        self._at_exit = multiprocessing.util.Finalize(None, self._kill_all, exitpriority=10)

    async def execute(self, handler: Handler, jobs: list[Job]) -> list[Ending]:
        def call(jobs: list[Job]) -> list[Ending]:
            called = calling.attempt(self._call, handler, theirs, calling.runs_of(jobs))
            return called.result or [called] * len(jobs)

        for run in calling.runs_of(jobs):
            run.stop, run.is_in_child = None, True  # until there is a child to stop
        hooks = self._threads.hooks_of(handler)
        theirs = [*filter(runs_in_child, hooks)]
        return await self._threads.run([each for each in hooks if each not in theirs], jobs, call)

    def _call(self, handler: Handler, hooks: list[Hook], runs: list[Run]) -> list[Ending]:
        retry_on = handler.retry_on and tuple(filter(_is_importable, handler.retry_on))
        try:
            functions = handler.function, [hook.function for hook in hooks]
            code = pickle.dumps((*functions, retry_on, batch_key.get()))
        except Exception as error:
            raise Fatal(
                'a handler with executor="process" must be a function at the top level of a '
                f"module, so that a child can import it ({error})"
            ) from None
        grace = checks.seconds(handler.grace or 0)
        assignment = protocol.Assignment(
            self._setup,
            code,
            is_batch=bool(handler.batching),
            has_grace=bool(grace),
            claims=[(run.claimed, run.fence, run.lease_duration) for run in runs],
            schema=runs[0].schema,
            log_levels=relay.levels(),
        )
        done = None
        while done is None:
            child = self._take()
            try:
                done = self._attend(child, runs, assignment, grace)
            except (EOFError, OSError):
                death = child.death()
                # One that was dying before it was given this job is no fault of the job.
                if child.began or not child.jobs or calling.must_stop(runs):
                    raise death from None
            except BaseException:
                child.kill()
                raise
            finally:
                if child.pipe.closed:
                    self._all.discard(child)
        # An interruption that came as it finished may have a kill on its way to it.
        self._put_back(child, done.memory_mb, spent=any(run.interruption for run in runs))
        return [
            Ending(error=each.unpack())
            if isinstance(each, Packed)
            else Ending(each and codec.decode("result", each))
            for each in done.endings
        ]

    def close(self) -> None:
        self._retire(self._idle)
        self._at_exit()
        self._starters.shutdown()

    def _retire(self, children: list[_Child]) -> None:
        give_up_at = monotonic() + _EXIT_GRACE
        for child in children:
            child.dismiss()
        for child in children:
            child.process.join(max(give_up_at - monotonic(), 0))
            child.kill()
            self._all.discard(child)

    def _kill_all(self) -> None:
        for child in list(self._all):
            child.kill()

    def _take(self) -> _Child:
        with contextlib.suppress(IndexError):
            while not (child := self._idle.pop()).process.is_alive():
                child.kill()
                self._all.discard(child)
            return child
        self._all.add(child := self._starters.submit(_Child).result())
        return child

    def _put_back(self, child: _Child, memory_mb: float, spent: bool) -> None:
        child.jobs += 1
        most_jobs, most_memory = (
            self._settings.max_jobs_per_child,
            self._settings.max_child_memory_mb,
        )
        if spent or child.jobs >= (most_jobs or math.inf) or memory_mb > (most_memory or math.inf):
            self._retire([child])
        else:
            self._idle.append(child)

    def _attend(
        self, child: _Child, runs: list[Run], assignment: protocol.Assignment, grace: float
    ) -> protocol.Done:
        """Serves the child's jobs until its handler ends."""
        child.began = False
        stop = _Stopper(child, runs, grace, partial(self._threads.submit, child.tell))
        for run in runs:
            run.stop = stop
        try:
            stop()
            child.pipe.send(assignment)
            while True:
                if not child.pipe.poll(_LOOK_INTERVAL):
                    if not child.process.is_alive():  # its own children may keep the pipe open
                        raise EOFError
                    continue
                message = child.pipe.recv()
                if isinstance(message, protocol.Done):
                    return message
                if isinstance(message, relay.Relayed):
                    relay.deliver(message)
                elif isinstance(message, str):
                    log_tail.keep_line(message)
                elif message == protocol.BEGIN:
                    child.began = True
                    for run in runs:
                        run.begin()
                else:
                    self._serve(child, runs[message.place], message)
        finally:
            stop.is_over = True
            for run in runs:
                run.stop = None

    def _serve(self, child: _Child, run: Run, asked: Asked) -> None:
        """It does not wait, since the child's tasks may each have a request under way."""

        def reply(outcome: Callable[[], object]) -> None:
            child.tell(Reply(asked.number, _pickled(outcome)))

        def reply_with(sent: Future[Any]) -> None:
            self._threads.submit(reply, sent.result)

        if isinstance(what := asked.what, Closing):
            run.close(what)
        elif isinstance(what, Message):
            run.send(what).add_done_callback(reply_with)
        else:
            variables = contextvars.copy_context()
            self._threads.submit(variables.run, reply, lambda: run_blocking(run.call(what)))


@functools.lru_cache(maxsize=256)
def runs_in_child(hook: Hook) -> bool:
    """Plain middleware belongs around the handler. It stays in the worker only if a child could
    not import it.
    """
    if not (inspect.isfunction(hook.function) and _is_importable(hook.function)):
        return False
    code = inspect.unwrap(hook.function).__code__
    if hook.function.__module__ == "__main__":
        # A child imports a script, all but its guarded part, and never a package's __main__.py.
        line = linecache.getline(code.co_filename, code.co_firstlineno)
        return bool(line[:1].strip()) and not code.co_filename.endswith("__main__.py")
    return True


def _is_importable(definition: object) -> bool:
    try:
        pickle.dumps(definition)
    except (pickle.PicklingError, AttributeError):
        return False
    return True


def _pickled(outcome: Callable[[], object]) -> bytes:
    try:
        return pickle.dumps((outcome(), None))
    except TowpathError as error:
        return pickle.dumps((None, error))
    except BaseException as error:  # from middleware, and perhaps not something that can be pickled
        return pickle.dumps((None, TowpathError(tracebacks.describe_error(error)[0])))
