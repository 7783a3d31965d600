"""Lets one idle worker answer a queue's hints for all of them.

A worker that follows a hint and finds nothing tells the others that it is on the lookout. They then
put off their look at the next hint by a random moment, and drop it if someone has found the queue
empty meanwhile. Every worker hears these notices in one order, so they agree on who the lookout is.
One that is busy or dead gives no notice, and costs that moment.
"""

import asyncio
import random
from collections.abc import Callable

from towpath.handler.run import Context
from towpath.runtime.clock import monotonic
from towpath.storage.calls import work
from towpath.storage.transport.pool import Pool

_WAIT_PER_WORKER = 0.01  # seconds; about what a look and its notice take
_LONGEST_WAIT = 0.25
_REST = 2  # seconds without a notice, after the database has declined one


class Lookout:
    """Lives on the reactor."""

    def __init__(self, context: Context, look: Callable[[str], None], timeout: float) -> None:
        self._context = context
        self._look = look
        self._timeout = timeout
        self._covered: dict[str, int] = {}  # queues with another lookout, and how many serve each
        self._put_off: dict[str, asyncio.TimerHandle] = {}
        self._unanswered: set[str] = set()  # hinted since the last notice
        self._dropped: set[str] = set()  # hints that its own notice has made the others drop
        self._rest_until = 0.0

    def hinted(self, queue: str) -> None:
        self._unanswered.add(queue)
        if queue not in self._covered:
            self._look(queue)
        elif queue not in self._put_off:
            longest = min(self._covered[queue] * _WAIT_PER_WORKER, _LONGEST_WAIT)
            wait = _WAIT_PER_WORKER + random.uniform(0, longest)
            self._put_off[queue] = asyncio.get_running_loop().call_later(wait, self._step_in, queue)

    def _step_in(self, queue: str) -> None:
        del self._put_off[queue]
        self._look(queue)

    def noticed(self, notice: str) -> None:
        worker_id, workers, queue = notice.split(":", 2)
        if int(worker_id) == self._context.worker_id:
            self._covered.pop(queue, None)
            if queue in self._unanswered:  # that hint came between its look and its notice
                self._dropped.add(queue)
                self._context.wake.set()
        elif queue in self._unanswered or queue in self._covered:
            self._covered[queue] = int(workers)
            self._unanswered.discard(queue)
            if timer := self._put_off.pop(queue, None):
                timer.cancel()

    def found_work(self) -> None:
        """A worker in demand follows every hint at once."""
        self._covered.clear()

    async def found_nothing(self, pool: Pool) -> None:
        if self._unanswered and monotonic() > self._rest_until:
            queues, self._unanswered = list(self._unanswered), set()
            notice = work.give_notice(self._context.worker_id, queues)
            if not await self._context.database.execute(notice, pool, self._timeout):
                self._rest_until = monotonic() + _REST

    async def repeat_dropped(self, pool: Pool) -> None:
        if self._dropped:
            queues, self._dropped = list(self._dropped), set()
            await self._context.database.execute(work.hint(queues), pool, self._timeout)
