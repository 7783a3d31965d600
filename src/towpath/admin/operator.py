"""Wraps a Queue, and adds the reads that operators need and the Python API does not offer."""

from collections.abc import Awaitable, Callable, Coroutine, Mapping
from datetime import datetime
from typing import Any, TypeVar

from towpath.admin.jobs import Jobs
from towpath.admin.views import Ask
from towpath.api.core import core_of
from towpath.api.queue import Queue
from towpath.model import checks
from towpath.model.figures import TypeInfo
from towpath.model.options import Rate
from towpath.model.quota import QuotaInfo
from towpath.model.records import (
    Activity,
    DlqGroup,
    JobInfo,
    LaneInfo,
    Page,
    QueueInfo,
    ScheduleInfo,
    WorkerInfo,
)
from towpath.runtime.blocking import run_blocking
from towpath.storage.calls import diagnose, quotas, read, types
from towpath.storage.calls.operation import Operation

T = TypeVar("T")

_PAGE = 1000
_COUNTED = 250_000  # waiting jobs, over all the lanes of a quick page


class Operator:
    def __init__(self, queue: Queue) -> None:
        if not isinstance(queue, Queue):
            checks.refuse("queue", "a Queue", queue)
        self.queue = queue
        self.jobs = Jobs(queue)

    @staticmethod
    def run(work: Coroutine[Any, Any, T]) -> T:
        """For a front end that blocks."""
        return run_blocking(work)

    async def _call(self, operation: Operation[T]) -> T:
        return await core_of(self.queue).call(operation)

    async def now(self) -> datetime:
        return await self._call(read.now())

    @staticmethod
    async def fill(
        listing: Callable[[int, str | None], Awaitable[Page[T]]],
        limit: int | None = None,
        after: str | None = None,
    ) -> Page[T]:
        """Up to `limit` items, or all. One call's search is bounded, so it may take several."""
        items: list[T] = []
        while True:
            page = await listing(_PAGE if limit is None else min(limit - len(items), _PAGE), after)
            items += page
            if (after := page.next) is None or len(items) == limit:
                return Page(items, after)

    async def find_queue(self, name: str) -> QueueInfo | None:
        return next((it for it in await self.fill(self.queue.get_queues) if it.name == name), None)

    async def find_quota(self, name: str) -> QuotaInfo | None:
        return await self._call(quotas.get_quota(name))

    async def asking_for_more(self, quota: str, rates: Mapping[str, Rate | None]) -> int:
        """How many of the jobs in its line ask for more than these rates allow at all."""
        limits = {unit: rate.limit for unit, rate in rates.items() if rate}
        return await self._call(quotas.asking_for_more(quota, limits))

    async def find_schedule(self, name: str) -> ScheduleInfo | None:
        found = await self.fill(self.queue.get_schedules)
        return next((it for it in found if it.name == name), None)

    async def holdups(self, queue: str | None, seconds: float) -> diagnose.Holdups:
        return await self._call(diagnose.holdups(queue, seconds))

    async def is_sealed(self) -> bool:
        return await self._call(read.is_sealed())

    async def find_lane(self, queue: str, key: str) -> LaneInfo | None:
        found = await self._call(read.get_lanes(queue, key, _COUNTED, 1, None))
        return found[0] if found and found[0].key == key else None

    async def lanes(
        self, ask: Ask, queue: str | None, prefix: str | None, search: str | None
    ) -> Page[LaneInfo]:
        budget = _COUNTED if ask.quick else None
        if search:
            return await self._call(read.find_lanes(queue, search, budget, ask.limit, ask.after))
        return await self._call(read.get_lanes(queue, prefix, budget, ask.limit, ask.after))

    async def longest_lanes(
        self, queue: str | None, limit: int, counted: int = _COUNTED
    ) -> Page[LaneInfo]:
        return Page(await self._call(read.longest_lanes(queue, counted, limit)), None)

    async def lanes_named(self, key: str) -> list[LaneInfo]:
        return await self._call(read.lanes_named(key))

    async def workers(self, ask: Ask) -> Page[WorkerInfo]:
        return await self._call(read.get_workers(ask.limit, ask.after, online_first=True))

    async def lane_holders(self, queue: str, key: str, limit: int) -> list[JobInfo]:
        return await self._call(read.lane_holders(queue, key, limit))

    async def activity(self, queue: str | None, seconds: float) -> Activity:
        return await self._call(read.activity(queue, seconds))

    async def dlq_groups(self, queue: str | None, window: int, limit: int) -> list[DlqGroup]:
        """Among the newest `window` jobs of the DLQ."""
        return await self._call(read.dlq_groups(queue, window, limit))

    async def types(
        self, ask: Ask, queue: str | None = None, since: datetime | None = None
    ) -> Page[TypeInfo]:
        """A quick read takes the newest jobs alone, and has a `next` if there are older ones."""
        if not ask.quick:
            return Page(await self.queue.get_types(queue, since=since), None)
        newest = await self._call(types.measure(queue, since, None))
        return Page(types.add_up([newest]), None if newest.next is None else str(newest.next))
