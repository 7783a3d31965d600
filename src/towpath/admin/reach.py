"""What a change will touch besides the jobs that it names, and what it has really changed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from towpath.model import words
from towpath.storage.calls import reach, read
from towpath.storage.calls.manage import Action as Verb
from towpath.storage.calls.manage import Changes
from towpath.storage.selection import PAST
from towpath.storage.transport.handle import Handle

_BATCH = 5000
_KIN = {
    "cancel": "that descend from {} or come after {}",
    "replay": "that died of {}, or that {} died of",
}


@dataclass
class Reach:
    verb: Verb
    as_of: datetime
    named: int
    others: list[int] = field(default_factory=list)
    undone: int = 0
    is_whole: bool = True

    def question(self) -> str:
        """As in "Cancel 25 jobs"."""
        jobs = words.counted(self.named + len(self.others), "job")
        return f"{self.verb.capitalize()} {'' if self.is_whole else 'at least '}{jobs}"

    def details(self) -> str:
        said = []
        if self.named and self.others:
            said.append(
                f"That is the {self.named:,} picked, and {len(self.others):,} more {self._kin()}."
            )
        if self.undone:
            said.append(f"The steps of {words.counted(self.undone, 'job')} will be undone.")
        return " ".join(said)

    def _kin(self) -> str:
        them, they = ("it", "it") if self.named == 1 else ("them", "they")
        return _KIN[self.verb].format(them, them if self.verb == "cancel" else they)

    async def result(self, handle: Handle) -> tuple[int, str]:
        """How many of the others have changed, and that in words."""
        changed, is_spreading = await changed_among(handle, self.verb, self.others, self.as_of)
        done, past = len(changed), PAST[self.verb]
        said = [f"Also {past} {words.counted(done, 'job')} {self._kin()}."] if done else []
        if not self.named:
            said = [f"{past.capitalize()} {words.counted(done, 'job')} of that family."]
        if left := len(self.others) - done:
            if is_spreading:
                said.append(f"Workers see to {'' if self.is_whole else 'at least '}{left:,} more.")
            else:
                said.append(f"It left {words.counted(left, 'related job')} unchanged.")
        return done, " ".join(said)


async def reach_of(
    handle: Handle, verb: Verb, ids: Sequence[int], *, family: bool = False
) -> Reach:
    """For a family, `ids` has its top, and all that would change count as the others."""
    found = Reach(verb, await handle.call(read.now()), 0 if family else len(ids))
    touched: set[int] = set()
    for at in range(0, len(ids) if verb in _KIN else 0, _BATCH):
        reached = await handle.call(reach.reach(verb, list(ids[at : at + _BATCH]), family))
        touched.update(reached.ids)
        found.undone += reached.undone
        found.is_whole &= reached.is_whole
    found.others = sorted(touched if family else touched.difference(ids))
    found.undone = min(found.undone, len(touched))  # batches may share relatives
    return found


async def changed_among(
    handle: Handle, verb: Verb, ids: Sequence[int], as_of: datetime, changes: Changes | None = None
) -> tuple[list[int], bool]:
    """Those that are as the change leaves them, and whether workers are still spreading one."""
    changed: list[int] = []
    is_spreading = False
    for at in range(0, len(ids), _BATCH):
        batch = list(ids[at : at + _BATCH])
        found = await handle.call(reach.changed_among(verb, batch, changes or {}, as_of))
        changed += found.ids
        is_spreading |= found.is_spreading
    return changed, is_spreading
