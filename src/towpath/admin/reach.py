"""What a change will touch besides the jobs that it names, and what it has really changed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from towpath.errors import WrongStatus
from towpath.model import words
from towpath.storage.calls import reach, read
from towpath.storage.calls.manage import Action as Verb
from towpath.storage.calls.manage import Changes
from towpath.storage.selection import PAST
from towpath.storage.transport.handle import Handle

_BATCH = 5000
_EFFECTS: dict[Verb, Verb] = {
    "cancel": "cancel",
    "purge": "cancel",
    "replay": "replay",
}  # on others


class HasGrown(WrongStatus):
    """A change would touch more jobs than its confirmation counted."""


@dataclass
class Reach:
    verb: Verb
    as_of: datetime
    named: int
    others: list[int] = field(default_factory=list)
    undone: int = 0
    joining: int = 0
    is_whole: bool = True

    def question(self) -> str:
        """As in "Cancel 25 jobs"."""
        others = 0 if self.verb == "purge" else len(self.others)
        jobs = words.counted(self.named + others, "job")
        return f"{self.verb.capitalize()} {'' if self.is_whole else 'at least '}{jobs}"

    def details(self) -> str:
        said, others = [], len(self.others)
        if others and self.verb == "purge":
            said.append(f"That cancels {words.counted(others, 'job')} {self._kin(others)}.")
        elif others and self.named:
            more = f"{others:,} more {self._kin(others)}"
            said.append(f"That is the {self.named:,} picked, and {more}.")
        if self.undone:
            said.append(f"The steps of {words.counted(self.undone, 'job')} will be undone.")
        if self.joining:
            said.append(
                f"The join of {words.counted(self.joining, 'other job')} will see a failure. "
                "That may send it to the DLQ, and cancel its other children."
            )
        return " ".join(said)

    def refuse_more_than(self, counted: int | None) -> None:
        if counted is not None and len(self.others) > counted:
            raise HasGrown(
                f"Nothing was changed, since it would take more by now. {self.details()}"
            )

    def _kin(self, count: int) -> str:
        them, they = ("it", "it") if self.named == 1 else ("them", "they")
        if self.verb == "replay":
            return f"that died of {them}, or that {they} died of"
        s = "s" if count == 1 else ""
        return f"that descend{s} from {them} or come{s} after {them}"

    async def result(self, handle: Handle) -> tuple[int, str]:
        """How many of the others have changed, and that in words."""
        effect = _EFFECTS.get(self.verb, self.verb)
        changed, is_spreading = await changed_among(handle, effect, self.others, self.as_of)
        done, past = len(changed), PAST[effect]
        said = [f"Also {past} {words.counted(done, 'job')} {self._kin(done)}."] if done else []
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
    for at in range(0, len(ids) if verb in _EFFECTS else 0, _BATCH):
        reached = await handle.call(reach.reach(verb, list(ids[at : at + _BATCH]), family))
        touched.update(reached.ids)
        found.undone += reached.undone
        found.joining = max(found.joining, reached.joining)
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
