"""Chooses which of a worker's many queues the next fetch names, so that it pays for no others.

It remembers the rank of each queue's next job, from the last fetch or poll. A notification, or a
due time that has come, says that this may have changed. The next poll corrects anything else.

A drain from 1,000 queues is 9 times as fast with it (`scripts/benchmark many-queues`).
"""

import contextlib
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from towpath.runtime.clock import monotonic
from towpath.storage.calls.wire import Exchanged, NextUp

_FEW = 8  # how many of the best queues a fetch names
_MOST_NOTIFIED = 1000  # in one exchange
_CONTENDED_REST = 0.02


@dataclass
class Choice:
    queues: list[str]  # those with the best next jobs first
    cutoff: int | None = None  # the best rank among the queues that are left out


class _Ranking:
    """Names in order of a key, and at equal keys in order of joining."""

    def __init__(self) -> None:
        self._entries: dict[str, tuple[float, int, str]] = {}
        self._heap: list[tuple[float, int, str]] = []  # with entries that have been replaced
        self._joined = itertools.count()

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def put(self, name: str, key: float | None) -> None:
        """It keeps its place if its key is the same, and leaves if that is None."""
        if key is None:
            self._entries.pop(name, None)
        elif name not in self._entries or self._entries[name][0] != key:
            self._entries[name] = entry = (key, next(self._joined), name)
            heapq.heappush(self._heap, entry)
            if len(self._heap) > 2 * len(self._entries):
                self._heap = sorted(self._entries.values())

    def first(self, count: int) -> list[tuple[float, str]]:
        found: list[tuple[float, int, str]] = []
        while self._heap and len(found) < count:
            entry = heapq.heappop(self._heap)
            if self._entries.get(entry[2]) is entry:
                found.append(entry)
        for entry in found:
            heapq.heappush(self._heap, entry)
        return [(key, name) for key, _, name in found]


class QueueSelector:
    """Lives on the reactor."""

    def __init__(self, polling_interval: float) -> None:
        self._polling_interval = polling_interval
        self._by_rank = _Ranking()
        self._by_time = _Ranking()
        self._notified: dict[str, None] = {}
        self._poll_at = 0.0

    def notify(self, queues: Iterable[str]) -> None:
        self._notified.update(dict.fromkeys(queues))

    def hurry_poll(self) -> None:
        self._poll_at = 0

    def poll_is_due(self) -> bool:
        return monotonic() >= self._poll_at

    @contextlib.contextmanager
    def polling(self) -> Iterator[list[NextUp]]:
        """Yields a list for what all queues have next. What is notified meanwhile is kept."""
        began_at, upcoming = monotonic(), list[NextUp]()
        self._notified.clear()
        self._poll_at = math.inf
        try:
            yield upcoming
        except BaseException:
            self.hurry_poll()
            raise
        self._update([*self._by_rank, *self._by_time], upcoming, overdue_rest=0)
        # It reads every queue that has work, so with very many it is kept to a tenth of the time.
        rest = 10 * min(monotonic() - began_at, self._polling_interval)
        self._poll_at = min(self._poll_at, began_at + max(self._polling_interval, rest))

    def choose(self, finished: Iterable[str]) -> Choice:
        """`finished` has the queues of the runs being completed, which may have made room."""
        now = monotonic()
        while (soonest := self._by_time.first(1)) and soonest[0][0] <= now:
            self._by_time.put(soonest[0][1], None)
            self._notified[soonest[0][1]] = None
        notified = list(itertools.islice(self._notified, _MOST_NOTIFIED))
        best = self._by_rank.first(_FEW + 1)
        queues = dict.fromkeys([*(name for _, name in best[:_FEW]), *notified, *finished])
        for name in queues:
            self._notified.pop(name, None)
        return Choice(list(queues), int(best[_FEW][0]) if len(best) > _FEW else None)

    def update(self, choice: Choice, reply: Exchanged) -> None:
        for name in reply.ranks or ():
            self._by_rank.put(name, None)  # it has had its turn
        self._update(choice.queues, reply.upcoming or [], 0 if reply.more else _CONTENDED_REST)

    def idle_for(self) -> float:
        if self._notified or self._by_rank:
            return 0
        return min([self._poll_at, *(at for at, _ in self._by_time.first(1))]) - monotonic()

    def _update(self, queues: list[str], upcoming: list[NextUp], overdue_rest: float) -> None:
        """A queue that is not among `upcoming` has no work."""
        now = monotonic()
        found = {next_up.queue: next_up for next_up in upcoming}
        for name in dict.fromkeys([*queues, *found]):
            next_up = found.get(name) or NextUp(name, None, None)
            self._by_rank.put(name, next_up.rank)
            if next_up.due_in is None:
                self._by_time.put(name, None)
            else:
                self._by_time.put(
                    name, now + (next_up.due_in if next_up.due_in > 0 else overdue_rest)
                )
