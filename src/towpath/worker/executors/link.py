"""A child process's end of its pipes. It has no connection: its jobs' calls go to the parent."""

import asyncio
import contextlib
import itertools
import os
import pickle
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar, cast

from towpath.errors import InvalidInput, TowpathError
from towpath.handler.port import Message, Request
from towpath.handler.verdict import Closing, Interruption, stronger
from towpath.runtime.blocking import promise, result_of
from towpath.storage.calls import produce
from towpath.storage.calls.wire import Fence

T = TypeVar("T")

INTERRUPT = signal.SIGUSR2
DRAIN = "drain"  # from the parent, as is each Interruption

_numbers = itertools.count()


@dataclass(frozen=True, slots=True)
class Asked:
    """For the run at `place` in the assignment."""

    place: int
    what: Request[Any] | Message[Any] | Closing
    number: int = -1


@dataclass(frozen=True, slots=True)
class Reply:
    number: int
    pickled: bytes  # a value and an error; apart, so that one which cannot be read spoils no other


class Line:
    """What the jobs of one assignment share: the pipe, and the word that they are to stop."""

    def __init__(self, pipe: Connection) -> None:
        self._pipe: Connection | None = pipe
        self._lock = threading.RLock()
        self._speaker: threading.Thread | None = None
        self._pid = os.getpid()
        self._replies: dict[int, Future[Any]] = {}
        self.interruption: Interruption | None = None  # only a child with a grace lives to see one
        self.has_stopped = False  # the handler, by raising in it
        self._stop: Callable[[], object] | None = None

    @property
    def is_hung_up(self) -> bool:
        return self._pipe is None

    def ask(self, place: int, what: Request[T] | Message[T]) -> Future[T]:
        if os.getpid() != self._pid:
            raise InvalidInput("A job's methods cannot be used in a fork of its process.")
        reply = self._replies[number := next(_numbers)] = promise()
        if not self._send(Asked(place, what, number)):
            problem = "This job's run is over, so its methods can no longer be used."
            self._replies.pop(number).set_exception(InvalidInput(problem))
        return reply

    def receive(self, reply: Reply) -> None:
        if future := self._replies.pop(reply.number, None):
            try:
                value, error = pickle.loads(reply.pickled)
            except Exception as problem:
                value, error = (
                    None,
                    TowpathError(f"A reply of the worker cannot be read: {problem}"),
                )
            future.set_exception(error) if error else future.set_result(value)

    def tell(self, message: object) -> bool:
        is_sent = self._send(message)
        self.stop_if_interrupted()
        return is_sent

    def _send(self, message: object) -> bool:
        """Not from a fork, nor from a finaliser that runs in the middle of another message."""
        if os.getpid() != self._pid:
            return False
        with self._lock:
            if self._pipe is None or self._speaker:
                return False
            self._speaker = threading.current_thread()
            try:
                self._pipe.send(message)
            finally:
                self._speaker = None
        return True

    def hang_up(self) -> None:
        with self._lock:
            self._pipe = None

    def interruptible(self, task: asyncio.Task[Any] | None = None) -> contextlib.ExitStack:
        """Around the handler itself, on the main thread, so that middleware gets to finish."""

        def stop() -> None:
            self.has_stopped = True
            # A task that is in the middle of a blocking call would never see a cancel.
            if task is None or asyncio.current_task(task.get_loop()) is task:
                raise asyncio.CancelledError(self.interruption)
            task.get_loop().call_soon_threadsafe(task.cancel)

        # Not a generator, through which a frozen dataclass could not be raised.
        block = contextlib.ExitStack()
        block.callback(setattr, self, "_stop", None)
        self._stop = stop
        self.stop_if_interrupted()
        return block

    def stop_if_interrupted(self, *_: object) -> None:
        """Once, and never in the middle of a message. It is also the handler of the signal."""
        main = threading.main_thread()
        if self.interruption and threading.current_thread() is main and self._speaker is not main:
            stop, self._stop = self._stop, None
            if stop:
                stop()

    def interrupt(self, reason: Interruption) -> None:
        """From another thread. A signal wakes the main one from a sleep or a read."""
        self.interruption = reason
        signal.pthread_kill(cast(int, threading.main_thread().ident), INTERRUPT)


class _NoResources(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise KeyError(
            f"{key!r}: job.resources is empty in a child process, where the handler and its plain "
            "middleware run. Make middleware that needs it async, and it runs in the worker."
        )


class Parent:
    """The port of a child's Job. Each request is served by the Run at `place` in the parent."""

    has_lost_lease = False  # the parent would have killed this process
    is_draining = False  # set on the class, since it is true of the whole worker
    resources = _NoResources()

    def __init__(
        self,
        line: Line,
        place: int,
        fence: Fence,
        schema: str,
        lease_duration: float,
        retry_on: tuple[type[BaseException], ...] | None,
    ) -> None:
        self._line = line
        self._place = place
        self.closing: Closing | None = None
        self.fence = fence
        self.schema = schema
        self.lease_duration = lease_duration
        self.retry_on = retry_on

    @property
    def interruption(self) -> Interruption | None:
        return self._line.interruption

    @property
    def has_ended(self) -> bool:
        return self._line.is_hung_up

    def close(self, closing: Closing) -> None:
        if (closing := stronger(self.closing, closing)) is not self.closing:
            self.closing = closing
            self._line.tell(Asked(self._place, closing))

    async def call(self, request: Request[T]) -> T:
        try:
            reply = self._line.ask(self._place, request)
        except (pickle.PicklingError, AttributeError, TypeError):
            # Only jobs hold a user's objects. Those are not JSON, and this says where.
            produce.to_specs(getattr(request, "jobs", []))
            raise
        self._line.stop_if_interrupted()
        return await result_of(reply)

    def send(self, message: Message[T]) -> Future[T]:
        return self._line.ask(self._place, message)
