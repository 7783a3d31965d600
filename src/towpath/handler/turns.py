"""Which answer is next. They are given one at a time, in the order in which they were stored, and a
cancellation has its place among them. So the first run's winner wins a race in every run.
"""

import heapq
import itertools

from towpath.handler.calls import Call
from towpath.storage.calls.journal import Entry

Place = tuple[int, int, float]

_arrivals = itertools.count()


def _place_of(entry: Entry) -> Place:
    if entry.cancelled_after is not None:
        return entry.cancelled_after, 1, entry.cancelled_at or 0
    return entry.turn or 0, 0, 0


class Turns:
    """Calls leave its heaps lazily: one that no longer blocks is dropped at the top."""

    def __init__(self) -> None:
        self.last = 0  # the latest turn that has been given
        self._ready: list[tuple[Place, int, Call]] = []
        self._uncancelled: list[tuple[Place, int, Call]] = []

    def add(self, call: Call) -> None:
        """It has its answer, or an earlier run's cancellation that has now come again."""
        heapq.heappush(self._ready, (_place_of(call.entry), next(_arrivals), call))

    def expect_cancel(self, call: Call) -> None:
        """An earlier run cancelled it, so later answers wait until this run has too."""
        heapq.heappush(self._uncancelled, (_place_of(call.entry), next(_arrivals), call))

    def next(self) -> Call | None:
        if (call := _first(self._ready)) is None or self._is_behind_cancel(call):
            return None
        return call

    def is_due(self, call: Call) -> bool:
        """Whether an earlier run's cancellation of it came at this point."""
        return self.last >= (call.entry.cancelled_after or 0) and not self._is_behind_cancel(call)

    def _is_behind_cancel(self, call: Call) -> bool:
        other = _first(self._uncancelled)
        return other is not None and _place_of(other.entry) < _place_of(call.entry)


def _first(heap: list[tuple[Place, int, Call]]) -> Call | None:
    while heap:
        if (wake := (call := heap[0][2]).wake) is not None and not wake.done():
            return call
        heapq.heappop(heap)
    return None
