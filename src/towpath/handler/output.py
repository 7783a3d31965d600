"""A job's output as one run sees it; sql/repair/output.sql is the other end."""

import zlib
from collections import Counter

from towpath.storage.calls.journal import Emitted, PastOutput

MOST = 100_000  # entries of one job
MOST_BYTES = 64 * 1024 * 1024
LONGEST_BACKLOG = 4 * 1024 * 1024  # bytes that may wait to be sent before `emit` blocks


class Output:
    """It does no I/O and has no lock: it goes along with the journal's entries."""

    def __init__(self, past: PastOutput) -> None:
        self.last = self.stored_to = past.last
        self.unsent: list[Emitted] = []
        self.backlog = 0
        self._size = past.size
        self._steps = set(past.steps)
        # A run that wakes from a wait passes again what its job has emitted outside steps.
        digests = [*map(_digest, past.digests)]
        self._repeats = Counter(digests)
        self._opening = {*map(_digest, past.opening)} if digests else set()
        self._in_order = iter(digests)
        self._sent_to = past.last

    def add(self, step: str | None, text: str, has_moved_on: bool) -> bool:
        """Returns False if it would pass a limit. `has_moved_on`: the run has had an answer that
        no earlier one had.
        """
        data, digest = text.encode(), None
        if step is None and self._is_repeat(digest := zlib.crc32(data), has_moved_on):
            return True
        if self.last >= MOST or self._size + len(data) > MOST_BYTES:
            return False
        self._size += len(data)
        self.backlog += len(data)
        self.last += 1
        self.unsent.append(Emitted(self.last, step, text, digest, len(data)))
        if step is not None:
            self._steps.add(step)
        return True

    def _is_repeat(self, digest: int, has_moved_on: bool) -> bool:
        """A value may differ from run to run, as a time does. Until the run has moved on, such a
        one is taken for the next that is due.
        """
        if not self._repeats[digest] and not has_moved_on:
            if digest in self._opening and self._repeats.total():
                return True  # from code that runs whatever the cursor is
            digest = next((each for each in self._in_order if self._repeats[each]), digest)
        if is_repeat := self._repeats[digest] > 0:
            self._repeats[digest] -= 1
        return is_repeat

    def begin_step(self, name: str) -> None:
        """What an earlier call of it has emitted is void."""
        if name in self._steps:
            self._steps.remove(name)
            self.last += 1
            self.unsent.append(Emitted(self.last, name))

    def end_replay(self) -> None:
        """The handler is past all that earlier runs did, so nothing more is a repeat."""
        self._repeats.clear()

    def take(self) -> list[Emitted]:
        taken, self.unsent, self.backlog, self._sent_to = self.unsent, [], 0, self.last
        return taken

    def note_stored(self) -> None:
        self.stored_to = self._sent_to


def _digest(stored: int | str) -> int:
    return zlib.crc32(stored.encode()) if isinstance(stored, str) else stored
