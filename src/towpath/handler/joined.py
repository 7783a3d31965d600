"""The jobs that a join, or an `after`, has waited for."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, Generic, Self, TypeVar

from towpath.handler.flow import Flow
from towpath.handler.port import ReadJoined
from towpath.handler.verdict import UNOPENED, CannotOpen, Refused
from towpath.model.records import JobInfo
from towpath.runtime.blocking import run_blocking
from towpath.storage.calls.waits import Counts

T = TypeVar("T")


class Joined:
    """Jobs that have all ended. `completed`, `dlq` and `cancelled` count how."""

    def __init__(self, flow: Flow, name: str, counts: Counts) -> None:
        self._flow = flow
        self._name = name
        self.completed = counts.completed
        self.dlq = counts.dlq
        self.cancelled = counts.cancelled

    def __repr__(self) -> str:
        return f"<Joined: {self.completed} completed, {self.dlq} dlq, {self.cancelled} cancelled>"

    @property
    def sync(self) -> Self:
        """Itself: what its methods return serves `for` as well as `async for`."""
        return self

    def results(self) -> "Paged[Any]":
        """The results of those that completed, in the order given, read a page at a time.

        Each has its task's annotated return type, if this worker knows that task.
        """
        return Paged(self._flow, self._name, False)

    def jobs(self) -> "Paged[JobInfo]":
        """Each job as it is now, in the order given, but for those that were purged."""
        return Paged(self._flow, self._name, True)


class Paged(Generic[T]):
    """Go through it with `async for`, or with `for` in blocking code."""

    def __init__(self, flow: Flow, name: str, whole: bool) -> None:
        self._flow, self._name, self._whole = flow, name, whole

    async def _page(self, after: int) -> tuple[list[T], int | None]:
        try:
            return await self._flow.request(ReadJoined(self._name, after, self._whole))
        except Refused as refusal:
            self._flow.refuse(str(refusal))
        except CannotOpen:
            self._flow.stop(UNOPENED)

    async def __aiter__(self) -> AsyncIterator[T]:
        after: int | None = 0
        while after is not None:
            items, after = await self._page(after)
            for item in items:
                yield item

    def __iter__(self) -> Iterator[T]:
        after: int | None = 0
        while after is not None:
            items, after = run_blocking(self._page(after))
            yield from items
