"""A worker's bookmark of scan floors, and when to refresh it; see sql/work/floors.sql."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field

import msgspec

from towpath.runtime.clock import monotonic
from towpath.storage.calls import work
from towpath.storage.calls.operation import Operation
from towpath.storage.calls.wire import Bookmark, Exchanged

_RANKS_KEPT = 32  # for each queue; every one costs each survey an index probe
_QUEUES_KEPT = 4096
_QUEUES_SENT = 32  # to a call that looks at all queues
_FEW_QUEUES = 8
_WORTH_A_SURVEY = 32  # jobs claimed from one of many queues


@dataclass
class _Queue:
    ranks: dict[int, None] = field(default_factory=dict)  # the most recently claimed last
    claimed: int = 0  # since its floors were raised
    floors: msgspec.Raw | None = None


class Floors:
    def __init__(self) -> None:
        self._shared: Bookmark = {}  # all but the queues' floors
        self._queues: dict[str, _Queue] = {}  # the most recently claimed from last
        self._touched: set[str] = set()  # since the last survey
        self._claimed = 0
        self._surveyed_at = monotonic()

    def bookmark(self, queues: Iterable[str] | None = None) -> bytes | None:
        """With the floors of those queues, or else of the latest to be claimed from."""
        if not self._shared:
            return None
        if queues is None:
            queues = itertools.islice(reversed(self._queues), _QUEUES_SENT)
        known = ((name, self._queues.get(name)) for name in queues)
        floors = {name: queue.floors for name, queue in known if queue and queue.floors}
        return msgspec.json.encode({**self._shared, "floors": floors})

    def count(self, reply: Exchanged) -> None:
        for name, ranks in (reply.ranks or {}).items():
            queue = self._queues[name] = self._queues.pop(name, _Queue())
            self._touched.add(name)
            for rank in ranks:
                queue.ranks.pop(rank, None)
                queue.ranks[rank] = None
            while len(queue.ranks) > _RANKS_KEPT:
                del queue.ranks[next(iter(queue.ranks))]
        if len(self._queues) > _FEW_QUEUES:
            for job in reply.jobs or ():
                self._queues[job.queue].claimed += 1
        self._claimed += len(reply.jobs or ())
        while len(self._queues) > _QUEUES_KEPT:
            self._touched.discard(oldest := next(iter(self._queues)))
            del self._queues[oldest]

    def survey_is_due(self) -> bool:
        # Only claims leave dead entries behind, so an idle worker asks nothing.
        since = monotonic() - self._surveyed_at
        return self._claimed > 0 and since >= (0.05 if self._claimed >= 100 else 1)

    def survey(self) -> Operation[Bookmark]:
        """Give its reply to `adopt`."""
        if len(self._queues) <= _FEW_QUEUES:
            names = list(self._queues)
        else:
            names = [n for n in self._touched if self._queues[n].claimed >= _WORTH_A_SURVEY]
        self._touched.clear()
        self._claimed, self._surveyed_at = 0, monotonic()
        ranks = {name: list(self._queues[name].ranks) for name in names}
        return work.survey(self.bookmark(names), ranks)

    def adopt(self, surveyed: Bookmark) -> None:
        if surveyed["epoch"] != self._shared.get("epoch"):
            for queue in self._queues.values():
                queue.floors = None
        raised = msgspec.json.decode(surveyed.pop("floors"), type=dict[str, msgspec.Raw] | None)
        for name, floors in (raised or {}).items():
            self._queues[name].floors, self._queues[name].claimed = floors.copy(), 0
        self._shared = surveyed
