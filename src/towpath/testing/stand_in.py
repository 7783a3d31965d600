"""A job for calling a handler directly, with no database."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, Self

from towpath.handler.job import Job, flow_of, make_home, running_job
from towpath.handler.verdict import Interruption
from towpath.model import checks, codec
from towpath.storage.calls.wire import Claimed
from towpath.testing.recorder import Notes, Recorder


class StandInJob(Job, Notes):
    """Notes what its handler asks of it. Inside `with`, it is `current_job()`, and a deferral or a
    parking ends the block quietly.

    Args:
        held: The names of leases that someone else holds and of quotas that have no room, so that
            asking for one parks the job.
        steps: The values of steps that an earlier run has stored, by name, or their exceptions.
        events: The events that have come, by name and in that order. The class TimeoutError stands
            for a timeout.
        joins: By name, the results of the children; an exception stands for one that died.
        dependencies: The same list, for the jobs that it came after.

    A sleep passes at once. A join or an event that is not given parks the job, and is named in
    `waiting_for`.
    """

    def __init__(
        self,
        payload: Any = None,
        *,
        id: int = 1,
        type: str = "test",
        queue: str = "default",
        attempt: int = 1,
        max_attempts: int = 3,
        deferrals: int = 0,
        runs: int | None = None,
        cursor: Any = None,
        scheduled_for: datetime | None = None,
        headers: Mapping[str, str] | None = None,
        resources: Mapping[str, Any] | None = None,
        interrupted: Interruption | None = None,
        held: Collection[str] = (),
        steps: Mapping[str, Any] | None = None,
        events: Mapping[str, Any] | None = None,
        joins: Mapping[str, Sequence[Any]] | None = None,
        dependencies: Sequence[Any] = (),
    ) -> None:
        if isinstance(held, str):
            checks.refuse("held", 'a list of names, as in ["provider:acme"]', held)
        claimed = Claimed(
            id=id,
            queue=queue,
            type=type,
            payload=codec.encode("payload", payload),
            enqueued_at=time.time(),
            max_attempts=max_attempts,
            waited=0,
            attempts=checks.integer("attempt", attempt, 1) - 1,
            deferrals=deferrals,
            runs=attempt - 1 + deferrals if runs is None else runs,
            cursor=codec.encode("cursor", cursor),
            headers=codec.encode("headers", dict(headers or {})),
        )
        claimed.scheduled_for = claimed.enqueued_at
        if scheduled_for is not None:
            claimed.scheduled_for = checks.instant("scheduled_for", scheduled_for).timestamp()
        ended = {**(joins or {}), "": dependencies}
        Notes.__init__(self, dict(steps or {}))
        recorder = Recorder(self, id, resources or {}, interrupted, held, events or {}, ended)
        super().__init__(claimed, recorder)
        make_home(self, _here())
        self._blocks: list[contextlib.ExitStack] = []

    def __enter__(self) -> Self:
        self._blocks.append(block := contextlib.ExitStack())
        block.callback(running_job.reset, running_job.set(self))
        make_home(self, home := _here())
        if isinstance(home, asyncio.Task):
            from towpath.worker import escapes

            block.callback(escapes.contain_tasks(home.get_loop()))
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self._blocks.pop().close()
        if error is None:
            flow_of(self).refuse_unentered()
        flow_of(self).abandon()
        closing = self._port.closing
        if closing and closing.error and closing.error is not error:
            raise closing.error
        if isinstance(error, BaseExceptionGroup):
            return bool(closing) and error.split(asyncio.CancelledError)[1] is None
        return bool(closing) and isinstance(error, asyncio.CancelledError)


def _here() -> asyncio.Task[Any] | threading.Thread:
    with contextlib.suppress(RuntimeError):
        if task := asyncio.current_task():
            return task
    return threading.current_thread()
