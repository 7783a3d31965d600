"""How a Job reaches its run, whether from a loop, a thread, a child process or a test.

A method of Job builds one of these requests and sends it through the port. The type in each
request's base is that of its reply.
"""

from collections.abc import Mapping
from concurrent.futures import Future
from typing import Any, Generic, Literal, Protocol, TypeVar

from msgspec import Struct

from towpath.handler.verdict import Closing, Interruption
from towpath.model.options import NewJob
from towpath.model.records import Enqueued
from towpath.storage.calls import journal, quotas, waits
from towpath.storage.calls.operation import Operation
from towpath.storage.calls.wire import Fence, JobSpec

T = TypeVar("T")

# Why a run that stays should park after all: its worker cannot keep it, or nothing will answer it.
Departure = Literal["crowded", "finished"]


class Request(Struct, Generic[T], gc=False):
    """One for `Port.call`."""


class Message(Struct, Generic[T], gc=False):
    """One for `Port.send`. Serving it runs none of the application's code."""


class Port(Protocol):
    @property
    def fence(self) -> Fence: ...

    @property
    def schema(self) -> str:
        """Empty for a job that is in no database."""

    @property
    def lease_duration(self) -> float: ...

    @property
    def resources(self) -> Mapping[str, Any]: ...

    @property
    def retry_on(self) -> tuple[type[BaseException], ...] | None: ...

    @property
    def interruption(self) -> Interruption | None: ...

    @property
    def has_lost_lease(self) -> bool:
        """Its own or a named one, perhaps after it was interrupted for another reason."""

    @property
    def is_draining(self) -> bool:
        """No step may begin: its worker is stopping by a deadline, or a cancel is due."""

    @property
    def has_ended(self) -> bool:
        """Its handler and its middleware have."""

    @property
    def closing(self) -> Closing | None: ...

    def close(self, closing: Closing) -> None: ...

    async def call(self, request: Request[T]) -> T:
        """Awaited, or run straight through by blocking code."""

    def send(self, message: Message[T]) -> Future[T]:
        """From any thread. It goes on even if nobody waits for it."""


class Execute(Request[T]):
    """Any call to the database. The run sends it again for as long as an outage lasts.

    The other requests are those that need more of the worker than its connections.
    """

    operation: Operation[T]
    skip_in_outage: bool = False  # the reply is then None


class AsStored(Request[str]):
    """Tags a cursor that is going to be sealed."""

    cursor: str


class Seal(Request[Operation[T]]):
    """Takes a call that the handler's own connection will make through the worker's cipher."""

    operation: Operation[T]


# The journal


class Record(Message[journal.Recorded]):
    record: journal.Record


class ReadValues(Message[list[str]]):
    keys: list[journal.Key]


class Heard(Struct):
    answered: bool = False
    called: list[waits.Line] = []
    eviction: Departure | None = None


class Watch(Message[Heard]):
    """Replied to once there is news of the run's waits, or another Watch has replaced it."""

    lines: list[waits.Line]  # those that it is in
    stays: str | None  # why it has not parked, if it has no step running
    keeps_slot: bool
    stops_clock: bool  # of its timeout
    eviction: Departure | None  # the one that it has heard of
    is_in_step: bool = False
    refusals: int = 0  # by lines; each may have set an alarm that the worker has to hear of


class Resume(Message[None]):
    """Ends a Watch. Replied to once the run has a slot again."""


class Pledged(Message[None]):
    """A step or a checkpoint rests on this transaction, which must commit before the run ends."""

    transaction: str
    what: str


# Other jobs


class Checkpoint(Request[list[Enqueued]]):
    cursor: str
    jobs: list[NewJob]
    group: str | None


class AddChildren(Request[None]):
    """The last jobs of a join."""

    name: str
    jobs: list[NewJob]


class Prepare(Request[list[JobSpec]]):
    """Takes jobs through their defaults and the middleware, for the handler's own connection."""

    jobs: list[NewJob]


class ReadJoined(Request[tuple[list[Any], int | None]]):
    """A page of results, or with `whole` of JobInfo, and where the next begins."""

    name: str
    after: int
    whole: bool


# The run itself


class BeginCompletion(Request[None]):
    """The handler's transaction now decides."""

    result: str | None


# Quotas and named leases


class Spend(Message[quotas.Answer]):
    item: quotas.Item


class Acquire(Request[int | None]):
    """Replied to with the lease's token, or else with None once the run has joined its line."""

    name: str
    limit: int
    ttl: float
    others: list[Fence]  # the rest of its batch
    turn: quotas.Turn


class CoolDown(Message[None]):
    token: int
    duration: float


class Release(Request[bool]):
    """Replied to with whether it was held to the end."""

    token: int
