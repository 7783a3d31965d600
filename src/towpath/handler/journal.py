"""A job's journal as one run sees it: what earlier runs have stored, and what this one adds.

A run has one round trip under way at most. So answers are stored in the order of their turns, and
no run can have had an answer that a later run would put after another.
"""

from towpath.handler.output import Output
from towpath.handler.port import ReadValues, Record
from towpath.storage.calls import journal
from towpath.storage.calls.journal import Ask, Entry, Key, Recorded, Status, Write
from towpath.storage.calls.wire import Fence

MOST = 10_000  # steps of one job, and as many waits


class Journal:
    """It does no I/O and has no lock: the Flow that owns it sees to both."""

    # Defaults live on the class, since most runs never change them.
    is_busy = False  # a round trip is under way
    is_urgent = False  # it has marks that must be stored before another step begins
    joined: frozenset[str] = frozenset()  # the joins that an earlier run has closed
    output: Output | None = None  # for a job that has any
    _turn = 1
    _wants_load = False
    _wants_look = False
    _wanted: Entry | None = None  # whose value has to be read
    _sending_urgent = False
    _steps = 0
    _waits_begun = 0

    def __init__(self, is_first_run: bool) -> None:
        self.is_loaded = is_first_run
        self._entries: dict[Key, Entry] = {}
        self._latest: dict[tuple[str, str], Entry] = {}  # by kind and name, in this run
        self._replayed: set[str] = set()  # the stored steps that this run has come to
        # What has yet to be sent. An entry with a status has its outcome written too.
        self._dirty: dict[Entry, Status | None] = {}
        self._asks: dict[Entry, Ask] = {}
        self._open: set[Key] = set()  # the waits that the database is holding for this job
        self._sent: list[Entry] = []  # whose outcomes, or values, are on their way

    def load(self) -> None:
        self._wants_load = not self.is_loaded

    def latest(self, kind: str, name: str) -> Entry | None:
        return self._latest.get((kind, name))

    def is_over_limit(self, kind: str) -> bool:
        return (self._steps if kind == "step" else self._waits_begun) > MOST

    def next(self, kind: str, name: str, within: Entry | None) -> Entry:
        """The entry for this call of the name."""
        latest = self._latest.get((kind, name))
        occurrence = latest.occurrence + 1 if latest else 1
        # A stored step is not called, so the calls that it made are not made again.
        while (entry := self._entries.get((kind, name, occurrence))) and any(
            _label(step) in self._replayed for step in self._steps_around(entry)
        ):
            occurrence += 1
        if entry is None:
            entry = self._entries[kind, name, occurrence] = Entry(kind, name, occurrence)
            self._count(kind, 1)
        elif kind == "step" and (entry.turn is not None or entry.cancelled_after is not None):
            self._replayed.add(_label(entry))
        entry.within = _label(within) if within else None
        self._latest[kind, name] = entry
        return entry

    def may_repeat(self, entry: Entry) -> bool:
        """Whether its name may be used again: it failed, or a step around it did."""
        return any(
            each.status in ("failed", "timed_out") or each.cancelled_after is not None
            for each in (entry, *self._steps_around(entry))
        )

    def take_back(self, entry: Entry) -> None:
        """For a call that came to nothing, so that the next of its name stands in its place."""
        del self._entries[entry.key]
        self._count(entry.kind, -1)
        self._latest[entry.kind, entry.name] = Entry(
            entry.kind, entry.name, entry.occurrence - 1, "failed"
        )

    def _count(self, kind: str, change: int) -> None:
        if kind == "step":
            self._steps += change
        elif kind != "spend":
            self._waits_begun += change

    def _steps_around(self, entry: Entry) -> list[Entry]:
        steps: list[Entry] = []
        while entry.within:
            occurrence, _, name = entry.within.partition(" ")
            outer = self._entries.get(("step", name, int(occurrence)))
            if outer is None or outer in steps:
                break
            steps.append(entry := outer)
        return steps

    # What this run adds

    def store(self, entry: Entry, status: Status, value: str) -> None:
        entry.value, self._dirty[entry] = value, status

    def take_turn(self) -> int:
        self._turn += 1
        return self._turn - 1

    def ask(self, entry: Entry, ask: Ask) -> None:
        ask.occurrence, self._asks[entry] = entry.occurrence, ask

    def look(self) -> None:
        self._wants_look = True

    def read(self, entry: Entry) -> None:
        self._wanted = entry

    def mark(self, entry: Entry) -> None:
        """Its marks have changed. No step begins until they are stored."""
        self._dirty.setdefault(entry, None)
        self.is_urgent = True
        if entry.cancelled_after is not None:
            self._asks.pop(entry, None)

    def is_flushed(self) -> bool:
        return not (self.is_busy or self._dirty or self._has_output())

    def _has_output(self) -> bool:
        return self.output is not None and bool(self.output.unsent)

    def is_safe_to_act(self) -> bool:
        return not (self.is_urgent or self._sending_urgent)

    # Round trips

    def may_have_message(self) -> bool:
        return not self.is_busy and bool(
            self._dirty
            or self._asks
            or self._wants_load
            or self._wants_look
            or self._wanted
            or self._has_output()
        )

    def next_message(self, fence: Fence, is_over: bool) -> Record | ReadValues | None:
        """The run must send it. One that is over only writes, since a wait that it took an answer
        from would no longer wake its job.
        """
        message: Record | ReadValues
        if is_over:
            if not (self._dirty or self._has_output()):
                return None
            message = Record(self._record(fence, looks=False))
        elif self._wants_load:
            message = Record(journal.Record(fence, [], [], journal.Waits(None)))
        elif self._asks or self._wants_look or self.is_urgent or any(self._dirty.values()):
            message = Record(self._record(fence, looks=True))
        elif self._wanted and self._wanted.value is None:
            first = self._wanted.turn or 0
            unread = [
                e for e in self._entries.values() if e.value is None and (e.turn or 0) > first
            ]
            self._sent = [self._wanted, *sorted(unread, key=lambda entry: entry.turn or 0)[:1000]]
            message, self._wanted = ReadValues([entry.key for entry in self._sent]), None
        elif self._has_output():
            message = Record(self._record(fence, looks=False))
        else:
            return None
        self.is_busy = True
        return message

    def _record(self, fence: Fence, looks: bool) -> journal.Record:
        dirty, self._dirty = self._dirty, {}
        self._sending_urgent, self.is_urgent = self.is_urgent, False
        record = journal.Record(fence, [], [])
        if self._open or self._asks:
            record.waits = self._waits(dirty, looks)
        if self.output:
            record.output = self.output.take()
        self._wants_look = False
        for entry, status in dirty.items():
            write, entry.undo = write_of(entry), None
            if status:
                write.status, write.turn = status, self.take_turn()
                self._sent.append(entry)
            record.writes.append(write)
            record.values.append((status and entry.value) or "")
        self._writes = record.writes
        return record

    def _waits(self, dirty: dict[Entry, Status | None], looks: bool) -> journal.Waits | None:
        left = [e.key for e in dirty if e.cancelled_after is not None and e.key in self._open]
        self._open.difference_update(left)
        if not looks:
            return journal.Waits(self._turn, False, [], left) if left else None
        asks, self._asks = self._asks, {}
        self._open.update(entry.key for entry in asks)
        waits = journal.Waits(self._turn, True, list(asks.values()), left)
        # Whatever waits are over came before the steps that go along, so they get earlier turns.
        self._turn += len(self._open)
        return waits

    def receive(self, reply: Recorded | list[str]) -> list[Entry]:
        """Returns the entries that now have their turns."""
        sent, self._sent = self._sent, []
        self.is_busy = self._sending_urgent = False
        if isinstance(reply, list):
            for entry, value in zip(sent, reply, strict=False):
                entry.value = value
            return []
        if not self.is_loaded:
            self._fill(reply)
            return []
        if self.output:
            self.output.note_stored()
        for entry, write in zip(sent, (w for w in self._writes if w.status), strict=True):
            entry.status, entry.turn = write.status or "open", write.turn
        for stored in reply.entries:
            entry = self._entries.setdefault(stored.key, stored)
            entry.status, entry.turn, entry.value = stored.status, stored.turn, stored.value
            self._open.discard(entry.key)
            sent.append(entry)
        return sent

    def _fill(self, reply: Recorded) -> None:
        self._entries = {entry.key: entry for entry in reply.entries}
        self._open, self.joined = set(reply.open), frozenset(reply.joined)
        self.output = Output(reply.output) if reply.output else None
        self._turn = max((entry.turn or 0 for entry in reply.entries), default=0) + 1
        for entry in reply.entries:
            self._count(entry.kind, 1)
        self.is_loaded, self._wants_load = True, False


def write_of(entry: Entry) -> Write:
    return Write(
        entry.kind,
        entry.name,
        entry.occurrence,
        entry.given,
        entry.final,
        entry.cancelled_after,
        entry.cancelled_at,
        entry.within,
        entry.undo,
        entry.took,
    )


def _label(step: Entry) -> str:
    return f"{step.occurrence} {step.name}"
