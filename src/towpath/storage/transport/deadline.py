"""How long a call may take."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from towpath.runtime.clock import monotonic

# The server stops waiting for locks at the deadline. This much longer is allowed for it to say so,
# which is a sure answer where a dropped connection is not.
GRACE = 0.25
_SLOWEST_LINK = 2 * 1024 * 1024  # bytes a second


def transfer_time(arguments: Iterable[bytes | None]) -> int:
    """How much more time a large call gets."""
    return sum(len(argument) for argument in arguments if argument) // _SLOWEST_LINK


@dataclass(frozen=True, slots=True)
class Deadline:
    """A caller's covers all that it waits for: its turn, a connection, retries and the reply.

    per_step: background work has no caller, and only must not hang. Each step gets all the time.
    lock_patience: if set, the call gives up on a lock after this long, and is not tried again.
    """

    timeout: float
    per_step: bool = False
    began: float = field(default_factory=monotonic)
    lock_patience: float = math.inf

    def left(self) -> float:
        return max(self.began + self.timeout - monotonic(), 0)

    def is_near(self) -> bool:
        """Too near for another try."""
        return self.left() < min(0.1, self.timeout / 10)

    def for_step(self) -> float:
        return self.timeout if self.per_step else self.left()

    def for_locks(self) -> float:
        return min(self.lock_patience, math.inf if self.per_step else self.left())

    def for_reply(self) -> float:
        return self.timeout if self.per_step else self.left() + GRACE
