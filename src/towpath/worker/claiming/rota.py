"""Which of its many queues a worker visits next, so that a claim pays for no others.

It knows each queue's head from the last visit or poll. A hint, or a time that has come, says that a
head may have changed. Whatever it has wrong, the next poll puts right.
"""

import contextlib
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from towpath.runtime.clock import monotonic
from towpath.storage.calls.wire import Exchanged, Head

_FEW = 8  # of the best are named in an exchange
_MOST_HINTED = 1000  # in one exchange
_CONTENDED_REST = 0.02


@dataclass
class Visit:
    queues: list[str]  # those with the best heads first
    bar: int | None = None  # the best rank among the queues that are left out


class _Line:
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


class Rota:
    """Lives on the reactor."""

    def __init__(self, polling_interval: float) -> None:
        self._polling_interval = polling_interval
        self._by_rank = _Line()
        self._by_time = _Line()
        self._hinted: dict[str, None] = {}
        self._poll_at = 0.0

    def hint(self, queues: Iterable[str]) -> None:
        self._hinted.update(dict.fromkeys(queues))

    def hurry_poll(self) -> None:
        self._poll_at = 0

    def poll_is_due(self) -> bool:
        return monotonic() >= self._poll_at

    @contextlib.contextmanager
    def polling(self) -> Iterator[list[Head]]:
        """Yields a list for the heads of all queues. What is hinted meanwhile is kept."""
        began_at, heads = monotonic(), list[Head]()
        self._hinted.clear()
        self._poll_at = math.inf
        try:
            yield heads
        except BaseException:
            self.hurry_poll()
            raise
        self._update([*self._by_rank, *self._by_time], heads, overdue_rest=0)
        # It reads every queue that has work, so with very many it is kept to a tenth of the time.
        rest = 10 * min(monotonic() - began_at, self._polling_interval)
        self._poll_at = min(self._poll_at, began_at + max(self._polling_interval, rest))

    def next_visit(self, finished: Iterable[str]) -> Visit:
        """`finished` has the queues of the runs that are handed in, which may have made room."""
        now = monotonic()
        while (soonest := self._by_time.first(1)) and soonest[0][0] <= now:
            self._by_time.put(soonest[0][1], None)
            self._hinted[soonest[0][1]] = None
        hinted = list(itertools.islice(self._hinted, _MOST_HINTED))
        best = self._by_rank.first(_FEW + 1)
        queues = dict.fromkeys([*(name for _, name in best[:_FEW]), *hinted, *finished])
        for name in queues:
            self._hinted.pop(name, None)
        return Visit(list(queues), int(best[_FEW][0]) if len(best) > _FEW else None)

    def visited(self, visit: Visit, reply: Exchanged) -> None:
        for name in reply.ranks or ():
            self._by_rank.put(name, None)  # it has had its turn
        self._update(visit.queues, reply.heads or [], 0 if reply.more else _CONTENDED_REST)

    def idle_for(self) -> float:
        if self._hinted or self._by_rank:
            return 0
        return min([self._poll_at, *(at for at, _ in self._by_time.first(1))]) - monotonic()

    def _update(self, queues: list[str], heads: list[Head], overdue_rest: float) -> None:
        """A queue with no head has no work."""
        now = monotonic()
        found = {head.queue: head for head in heads}
        for name in dict.fromkeys([*queues, *found]):
            head = found.get(name) or Head(name, None, None)
            self._by_rank.put(name, head.rank)
            if head.due_in is None:
                self._by_time.put(name, None)
            else:
                self._by_time.put(name, now + (head.due_in if head.due_in > 0 else overdue_rest))
