"""What a producer says about a job. Each value checks itself once, when it is made."""

import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from datetime import datetime
from enum import Enum
from functools import partial
from itertools import islice
from typing import (
    Annotated,
    Any,
    Final,
    Generic,
    Literal,
    Never,
    NoReturn,
    Protocol,
    TypeAlias,
    TypedDict,
    TypeVar,
    Unpack,
    get_args,
)

from towpath.errors import InvalidInput
from towpath.model import checks, codec
from towpath.model.checks import Duration
from towpath.model.keys import JobKey, JobRef


class Unset(Enum):
    """An argument that was left out, where None has a meaning of its own."""

    UNSET = "unset"

    def __repr__(self) -> str:
        return "UNSET"


UNSET: Final = Unset.UNSET

_HEADER_BYTES = 8 * 1024
BATCH_BYTES = 256 * 1024 * 1024
_MOST_GENERATED = 1_000_000
_MOST_AFTER = 100_000  # for one job
MOST_EDGES = 1_000_000  # the same, for all the jobs of one call together


@dataclass(frozen=True, slots=True)
class Rate:
    """At most `limit` starts in any span of `per`, across all workers."""

    limit: int
    per: Duration

    def __post_init__(self) -> None:
        checks.integer("Rate's limit", self.limit, 1)
        checks.positive_duration("Rate's per", self.per)


def check_rate(rate: object) -> None:
    if rate is not None and not isinstance(rate, Rate):
        checks.refuse("rate", "a Rate, as in Rate(10, per=60)", rate)


def stored_limits(cap: int | Unset | None, rate: Rate | Unset | None) -> dict[str, object]:
    """A cap and a rate, as the SQL type `limits` has them. What is UNSET is left out."""
    stored: dict[str, object] = {} if cap is UNSET else {"cap": cap and int(cap)}
    if rate is not UNSET:
        stored["rate_limit"] = rate and int(rate.limit)
        stored["rate_per"] = rate and checks.seconds(rate.per)
    return stored


@dataclass(frozen=True, slots=True)
class Ordering:
    """Puts a job in the lane `key`, whose jobs start in enqueue order, `concurrency` at a time.

    In a strict lane a job keeps its slot through retries and deferrals. With `on_dlq="pause"`, a
    job that ends in the DLQ pauses the lane until it is replayed or purged.
    """

    key: str
    concurrency: int = 1
    _: KW_ONLY
    strict: bool = True
    rate: Rate | None = None
    on_dlq: Literal["continue", "pause"] = "continue"

    def __post_init__(self) -> None:
        checks.name("Ordering's key", self.key)
        checks.integer("Ordering's concurrency", self.concurrency, 1)
        checks.flag("Ordering's strict", self.strict)
        checks.choice("Ordering's on_dlq", self.on_dlq, ("continue", "pause"))
        check_rate(self.rate)


@dataclass(frozen=True, slots=True)
class Dedup:
    """Says when a job with the same queue, type and `key` makes this one a duplicate.

    - "unfinished": while that job has not ended.
    - "retained": while its record is kept.
    - "throttle": for `window` after it was enqueued.
    - "debounce": until it starts. Each duplicate replaces its payload and puts its start off by
      `window`, up to `max_wait` in all.
    """

    key: str
    mode: Literal["unfinished", "retained", "throttle", "debounce"] = "unfinished"
    _: KW_ONLY
    window: Duration | None = None
    max_wait: Duration | None = None

    def __post_init__(self) -> None:
        checks.name("dedup key", self.key)
        checks.choice("Dedup's mode", self.mode, ("unfinished", "retained", "throttle", "debounce"))
        if self.mode in ("throttle", "debounce"):
            window = checks.positive_duration(f"A {self.mode}'s window", self.window)
        elif self.window is not None:
            raise InvalidInput('Dedup takes a window only with mode="throttle" or "debounce".')
        if self.max_wait is not None:
            if self.mode != "debounce":
                raise InvalidInput('Dedup takes max_wait only with mode="debounce".')
            checks.duration("Dedup's max_wait", self.max_wait, shortest=window)


class HasId(Protocol):
    """What stands for a stored job, as an Enqueued or a JobInfo does."""

    @property
    def id(self) -> int: ...


class NamedTask(Protocol):
    """A Task, whose name is the type of its jobs."""

    @property
    def name(self) -> str: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


After: TypeAlias = "JobRef | HasId | NewJob | Collection[JobRef | HasId | NewJob]"

OnCrash = Literal["retry", "dlq"]
Computed = TypeVar("Computed")


class PortableOptions(TypedDict, Generic[Computed], total=False):
    """The job options that every way of enqueueing has. Django has words of its own for
    the rest.
    """

    delay: Duration | Computed | None
    max_attempts: int | Computed | None
    timeout: Duration | Computed | None
    lease_duration: Duration | Computed | None
    ordering: Ordering | Computed | None
    dedup: str | Dedup | Computed | None
    headers: Mapping[str, str] | Computed | None
    expires: Duration | datetime | Computed | None
    after: "After | Computed | None"
    allow_failures: bool | Computed | None
    on_failure: str | NamedTask | Computed | None
    on_crash: OnCrash | Computed | None


class AllOptions(PortableOptions[Computed], total=False):
    """`Computed` is what else an option may be: for a task's default, a function."""

    queue: str | Computed | None
    run_at: datetime | Computed | None
    priority: int | Computed | None


class JobOptions(AllOptions[Never], total=False):
    """The options of NewJob, as keyword arguments. None is the same as leaving one out."""


Stored = dict[str, object]  # attributes of the SQL type new_job


@dataclass(frozen=True, slots=True)
class _Rule:
    """`check` refuses a bad value. Unless there is a `store`, what it returns is what is stored."""

    check: Callable[[str, Any], object]
    store: Callable[[Any], Stored] | None = None


def _check_ordering(option: str, value: object) -> None:
    if not isinstance(value, Ordering):
        checks.refuse(option, 'an Ordering, as in Ordering("email:acme")', value)


def _store_ordering(lane: Ordering) -> Stored:
    return {
        "lane": checks.text(lane.key),
        "strict": lane.strict,
        "pause_on_dlq": lane.on_dlq == "pause",
        **stored_limits(lane.concurrency, lane.rate or UNSET),
    }


def _check_dedup(option: str, value: object) -> None:
    if not isinstance(value, Dedup):
        checks.name(option, value)


def _store_dedup(given: str | Dedup) -> Stored:
    dedup = given if isinstance(given, Dedup) else Dedup(given)
    return {
        "dedup_key": checks.text(dedup.key),
        "dedup_mode": dedup.mode,
        "dedup_window": None if dedup.window is None else checks.seconds(dedup.window),
        "dedup_max_wait": None if dedup.max_wait is None else checks.seconds(dedup.max_wait),
    }


def _check_headers(option: str, value: object) -> None:
    if not isinstance(value, Mapping) or not all(
        isinstance(part, str) for pair in value.items() for part in pair
    ):
        checks.refuse(option, "a mapping of strings to strings", value)


def _store_headers(headers: Mapping[str, str]) -> Stored:
    return {"headers": codec.encode("headers", dict(headers), _HEADER_BYTES)} if headers else {}


def _store_expires(expires: object) -> Stored:
    if isinstance(expires, datetime):
        return {"expires_at": checks.instant("expires", expires)}
    return {"expires_in": checks.positive_duration("expires", expires)}


def _check_on_crash(option: str, value: Any) -> str:
    checks.choice(option, value, get_args(OnCrash))
    return checks.text(value)


def _check_after(option: str, after: object) -> None:
    """Thousands of jobs may share one long list, so most of it is left for the enqueue to check."""
    if count_dependencies(after) > _MOST_AFTER:
        raise InvalidInput(
            f"`after` names more than the limit of {_MOST_AFTER:,} jobs. Make them the children of "
            "one job, which joins them, and name that."
        )
    dependencies(after, 20)


def count_dependencies(after: object) -> int:
    try:
        return len(after) if isinstance(after, Collection) else 1
    except OverflowError:  # a huge range
        return sys.maxsize


def dependencies(after: object, most: int | None = None) -> "list[JobRef | NewJob]":
    """The ids, the keys and the new jobs that `after` names, in order."""
    if isinstance(after, str | bytes | Mapping):
        checks.refuse("after", "a list of ids, JobKey, Enqueued or NewJob", after)
    named: list[JobRef | NewJob] = []
    # An iterator is no Collection, so it is refused: a first look would use it up.
    for each in islice(after, most) if isinstance(after, Collection) else [after]:
        job = each if isinstance(each, NewJob) else getattr(each, "id", each)
        if not isinstance(job, NewJob | JobKey) and (type(job) is not int or not 0 < job < 2**63):
            checks.refuse("after", "a list of ids, JobKey, Enqueued or NewJob", each)
        named.append(job)
    return named


def hook_type(hook: object) -> str:
    name = getattr(hook, "name", None) if callable(hook) else hook
    if not isinstance(name, str):
        checks.refuse("on_failure", "a task, or the name of a type", hook)
    return checks.name("on_failure", name)


@dataclass(frozen=True, init=False)
class NewJob:
    """A job to enqueue. An option left as None takes its handler's default, or else towpath's."""

    type: str
    payload: Any = None
    _: KW_ONLY
    queue: Annotated[str | None, _Rule(checks.name)] = None
    delay: Annotated[Duration | None, _Rule(checks.duration)] = None
    run_at: Annotated[datetime | None, _Rule(checks.instant)] = None
    priority: Annotated[int | None, _Rule(checks.integer)] = None
    max_attempts: Annotated[int | None, _Rule(partial(checks.integer, lowest=1))] = None
    timeout: Annotated[Duration | None, _Rule(checks.positive_duration)] = None
    lease_duration: Annotated[
        Duration | None, _Rule(partial(checks.duration, shortest=checks.SHORTEST_LEASE))
    ] = None
    ordering: Annotated[Ordering | None, _Rule(_check_ordering, _store_ordering)] = None
    dedup: Annotated[str | Dedup | None, _Rule(_check_dedup, _store_dedup)] = None
    headers: Annotated[Mapping[str, str] | None, _Rule(_check_headers, _store_headers)] = None
    expires: Annotated[
        Duration | datetime | None, _Rule(lambda _, given: _store_expires(given), _store_expires)
    ] = None
    # Stored by storage/calls/produce.py, which sees the whole call and the hook's own defaults.
    after: Annotated["After | None", _Rule(_check_after, lambda _: {})] = field(
        default=None, repr=False
    )
    allow_failures: Annotated[bool | None, _Rule(checks.flag)] = None
    on_failure: Annotated[
        str | NamedTask | None, _Rule(lambda _, given: hook_type(given), lambda _: {})
    ] = None

    on_crash: Annotated[OnCrash | None, _Rule(_check_on_crash)] = None

    def __init__(self, type: str, payload: Any = None, **options: Unpack[JobOptions]) -> None:
        # A generated one would set every field, which is an eighth of what a bulk enqueue costs.
        vars(self).update(options, type=type, payload=payload)
        if options:
            checks.known_options(options, JOB_OPTIONS)
            self.__post_init__()
        else:
            checks.name("type", type)

    def __post_init__(self) -> None:
        checks.name("type", self.type)
        for option, value in vars(self).items():
            if value is not None and (rule := _RULES.get(option)):
                rule.check(option, value)
        if self.delay is not None and self.run_at is not None:
            raise InvalidInput("Give delay or run_at, not both.")
        if self.after and isinstance(self.dedup, Dedup) and self.dedup.mode == "debounce":
            raise InvalidInput(
                "A debounced job cannot have `after`, since a duplicate would replace its payload "
                "but not the jobs that it comes after."
            )


_RULES: dict[str, _Rule] = {f.name: get_args(f.type)[1] for f in fields(NewJob) if f.kw_only}
JOB_OPTIONS: Final = tuple(_RULES)


def stored_options(job: NewJob) -> Stored:
    """The job's type and the options that it sets."""
    stored: Stored = {"type": checks.text(job.type)}
    for option, value in vars(job).items():
        if value is not None and (rule := _RULES.get(option)):
            if rule.store:
                stored |= rule.store(value)
            else:
                stored[option] = rule.check(option, value)
    return stored


def given_only(options: Mapping[str, Any]) -> dict[str, Any]:
    return {option: value for option, value in options.items() if value is not None}


def job_list(name: str, jobs: Iterable[NewJob]) -> list[NewJob]:
    if not isinstance(jobs, Iterable):
        checks.refuse(name, "a list or other iterable of NewJob", jobs)
    listed: list[NewJob] = []
    size, is_lazy = 0, not isinstance(jobs, Collection)
    for job in jobs:
        if not isinstance(job, NewJob):
            wanted = 'a NewJob, as in NewJob("send-email", payload)'
            checks.refuse(f"{name}[{len(listed)}]", wanted, job)
        listed.append(job)
        if is_lazy:  # it may never end, so it is measured as it comes
            size += len(codec.encode(f"{name}[{len(listed) - 1}]'s payload", job.payload))
            if size > BATCH_BYTES or len(listed) > _MOST_GENERATED:
                refuse_batch("256 MiB" if size > BATCH_BYTES else "a million jobs from an iterator")
    return listed


def refuse_batch(limit: str) -> NoReturn:
    raise InvalidInput(
        f"Nothing was enqueued, as these jobs are over the limit of {limit} for one call. Enqueue "
        "them in smaller batches, in one transaction if they must commit together."
    )
