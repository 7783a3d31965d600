"""A job's steps and family as an operator sees them, at a bounded cost."""

from dataclasses import dataclass

from towpath.model.family import Family, Steps
from towpath.model.figures import Branch
from towpath.storage.calls import read, waits
from towpath.storage.transport.handle import Handle

COUNTED = 5000  # jobs of a family
_CHILDREN, _ROWS, _STEPS = 20, 60, 50


@dataclass(frozen=True, slots=True)
class Progress:
    total: int
    completed: int
    dlq: int
    cancelled: int
    whole: bool  # of the whole family. For a large one it is of the job's own children.

    def sentence(self) -> str:
        of = f"{self.total:,} {'jobs' if self.whole else 'children'}"
        parts = [f"{self.completed:,} of {of} completed"]
        if self.dlq:
            parts.append(f"{self.dlq:,} in the DLQ")
        if self.cancelled:
            parts.append(f"{self.cancelled:,} cancelled")
        return ", ".join(parts)


@dataclass(frozen=True, slots=True)
class Relatives:
    steps: Steps
    tree: list[Branch]  # the job itself comes first
    family: Family | None  # of its nearest COUNTED jobs. None for a job with no children.

    @property
    def progress(self) -> Progress | None:
        if not (family := self.family):
            return None
        if family.total < COUNTED:
            return Progress(family.total, family.completed, family.dlq, family.cancelled, True)
        top = self.tree[0]
        return Progress(top.children, top.completed, top.dlq, top.cancelled, False)


async def relatives_of(handle: Handle, job_id: int) -> Relatives:
    steps = await handle.call(waits.get_steps(job_id, _STEPS))
    tree = await handle.call(read.family_tree(job_id, _CHILDREN, _ROWS))
    family = await handle.call(waits.get_family(job_id, COUNTED)) if len(tree) > 1 else None
    return Relatives(steps, tree, family)
