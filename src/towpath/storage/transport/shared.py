"""Lets calls of one kind that overlap share a statement, and so a commit."""

import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from typing import Any, Generic, Protocol, TypeVar

from towpath.runtime.blocking import promise
from towpath.runtime.platform import Lock
from towpath.runtime.reactor import closed
from towpath.storage.calls.operation import Operation
from towpath.storage.transport.database import Database

Item = TypeVar("Item")
Reply = TypeVar("Reply")

_MOST_ITEMS = 1000
_MOST_BYTES = 4 * 1024 * 1024


class Receiver(Protocol):
    """The settling half of a future, which is much cheaper to make than a whole one."""

    def set_result(self, reply: Any, /) -> None: ...
    def set_exception(self, error: BaseException, /) -> None: ...


class Shared(Generic[Item, Reply]):
    """Nothing waits for company: a batch is whatever arrived during the last round trip."""

    def __init__(
        self, database: Database, build: Callable[[list[Item]], Operation[list[Reply]]]
    ) -> None:
        self._database = database
        self._build = build
        self._waiting: deque[tuple[Item, int, Receiver]] = deque()
        self._lock = Lock()
        self._sending = False

    def add(self, item: Item, size: int = 0) -> Future[Reply]:
        self.send(item, size, future := promise())
        return future

    def send(self, item: Item, size: int, future: Receiver) -> None:
        """From any thread or loop. An item is sent even if its caller is cancelled."""
        with self._lock:
            self._waiting.append((item, size, future))
            start, self._sending = not self._sending, True
        if start:
            self._database.reactor.submit(self._send_all()).add_done_callback(self._abandon)

    def _take(self) -> dict[Receiver, Item]:
        batch: dict[Receiver, Item] = {}
        total = 0
        with self._lock:
            while self._waiting and len(batch) < _MOST_ITEMS and total < _MOST_BYTES:
                item, size, future = self._waiting.popleft()
                batch[future] = item
                total += size
            self._sending = bool(batch)
        return batch

    async def _send_all(self) -> None:
        while batch := self._take():
            try:
                replies = await self._database.execute(self._build(list(batch.values())))
            except BaseException as error:
                for future in batch:
                    future.set_exception(copy(error) if isinstance(error, Exception) else closed())
                if not isinstance(error, Exception):
                    raise
            else:
                for future, reply in zip(batch, replies, strict=True):
                    future.set_result(reply)

    def _abandon(self, sender: Future[None]) -> None:
        if error := sender.exception():
            while batch := self._take():
                for future in batch:
                    future.set_exception(error)


def shared_by(
    database: Database, build: Callable[[list[Item]], Operation[list[Reply]]]
) -> Shared[Item, Reply]:
    """The one that this database's callers of `build` are using, or else a new one."""
    shared: Shared[Item, Reply] = _in_use.get((id(database), build)) or _in_use.setdefault(
        (id(database), build), Shared(database, build)
    )
    return shared


# Each lives while a caller or its own sender holds it, and so does its database.
_in_use: "weakref.WeakValueDictionary[object, Shared[Any, Any]]" = weakref.WeakValueDictionary()
