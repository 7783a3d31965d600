"""How a run went. Storage, logs, traces and Django's signals all go by this one verdict."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from typing import Literal, cast

from msgspec import Struct
from msgspec.structs import replace

from towpath.errors import Fatal, InvalidInput, TowpathError
from towpath.model import checks, codec
from towpath.storage.calls.wire import OutcomeKind

Interruption = Literal["cancelled", "timed_out", "lease_lost", "shutdown"]
RetryOn = type[BaseException] | Sequence[type[BaseException]]


class Closing(Struct, frozen=True):
    """Why a run is over, whatever its handler goes on to catch, return or raise."""

    kind: Literal["deferred", "parked", "released", "failed"]
    delay: float | None = None
    until: datetime | None = None
    cursor: str | None = None
    error: Exception | None = None  # of one that has failed
    is_between_steps: bool = False  # of one that is handed back: the handler came to a stop itself


PARKED = Closing("parked")
RELEASED = Closing("released")  # handed back, to run again with no attempt used
BETWEEN_STEPS = Closing("released", is_between_steps=True)
# Its worker cannot open something of the job's, and leaves it for one that can.
UNOPENED = Closing("released", delay=1, is_between_steps=True)


def stronger(old: Closing | None, new: Closing) -> Closing:
    """The first stands, but a failure beats the rest, and a deferral replaces a deferral."""
    if old is None or (new.kind == "failed" and old.kind != "failed"):
        return new
    if old.kind == new.kind == "deferred":
        return replace(new, cursor=new.cursor or old.cursor)
    return old


class RunOver(asyncio.CancelledError):
    """Unwinds a handler whose run is over, as a cancellation does."""


class CannotOpen(TowpathError):
    """A child's result is sealed under a key that this worker lacks."""


class Refused(InvalidInput, Fatal):
    """The handler has a shape that cannot be made right. Its job goes to the DLQ."""


class Unhandled(TowpathError):
    """This worker has no handler for the job's type."""


class ChildError(Exception):
    """A failure in a child process, already put into words there."""

    def __init__(self, message: str, traceback: str | None = None) -> None:
        super().__init__(traceback or message)
        self.message, self.traceback = message, traceback


class Verdict(Struct, frozen=True):
    outcome: OutcomeKind
    ends_job: bool  # as far as this process can tell: a cancel may be on its way


_COMPLETED = Verdict("completed", True)


def judge(
    interruption: Interruption | None,
    closing: Closing | None,
    error: BaseException | None,
    is_last_attempt: bool,
    retry_on: tuple[type[BaseException], ...] | None = None,
) -> Verdict:
    """The first rule that fits decides. A handler that returns has finished its work, even after a
    timeout, unless its run was closed, as it is once the handler has seen an interruption.
    """
    if interruption == "cancelled":
        return Verdict("cancelled", True)
    if closing and closing.error:
        fatal = is_fatal(closing.error)
        return Verdict("fatal" if fatal else "failed", fatal or is_last_attempt)
    if closing and closing.kind in ("deferred", "parked"):
        return Verdict(closing.kind, False)
    if interruption == "timed_out" and (closing or error is not None):
        return Verdict("timed_out", is_last_attempt)
    if closing:
        return Verdict("released", False)
    if error is None:
        return _COMPLETED
    if interruption:
        return Verdict("released", False)
    if isinstance(error, Unhandled):
        return Verdict("unhandled", False)
    if is_fatal(error) or not (retry_on is None or _is_listed(error, retry_on)):
        return Verdict("fatal", True)
    return Verdict("failed", is_last_attempt)


def is_fatal(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(Fatal) is not None
    return isinstance(error, Fatal)


def _is_listed(error: BaseException, retry_on: tuple[type[BaseException], ...]) -> bool:
    """A child's death is no exception of the handler's, so it is retried like a timeout."""
    if isinstance(error, (ChildError, *retry_on)):
        return True
    return isinstance(error, BaseExceptionGroup) and all(
        _is_listed(each, retry_on) for each in error.exceptions
    )


def check_retry_on(given: RetryOn | None) -> tuple[type[BaseException], ...] | None:
    if given is None:
        return None
    classes = tuple(given) if isinstance(given, list | tuple | set | frozenset) else (given,)
    for each in classes:
        if not (isinstance(each, type) and issubclass(each, BaseException)):
            checks.refuse("retry_on", "exception classes, as in (OSError, TimeoutError)", each)
    return cast(tuple[type[BaseException], ...], classes)


def encode_result(result: object) -> str | None:
    try:
        return codec.encode_result(result)
    except InvalidInput as refusal:
        # Its work is done, and another attempt would only do it again.
        raise Fatal(f"the handler succeeded, but its {refusal}") from None
