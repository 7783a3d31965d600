"""Changes to queues, lanes, quotas and schedules. Each action is a command, such as
`towpath pause`, and a POST route, such as /pause. The first line of its docstring is its summary.
"""

import inspect
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from towpath.admin import params, states
from towpath.admin.params import Param
from towpath.errors import InvalidInput
from towpath.model import words

if TYPE_CHECKING:
    from towpath.admin.operator import Operator
    from towpath.model.options import Rate


NOT_AS_SHOWN = "which is not what the page showed. It was left as it is."


@dataclass(frozen=True)
class Outcome:
    """What a change has come to, which need not be what was asked for."""

    sentence: str
    value: object = None  # for --json
    doubt: str | None = None  # a warning, so that in an incident a typo does not pass for a fix
    refused: bool = False


class NothingGiven(InvalidInput):
    """An action needs at least one of these parameters."""

    def __init__(self, *names: str) -> None:
        super().__init__(f"Give a {' or a '.join(names).replace('_', ' ')}.")
        self.names = names


Run = Callable[..., Coroutine[Any, Any, Outcome]]
State = Callable[["Operator", dict[str, Any]], Coroutine[Any, Any, str]]


@dataclass(frozen=True)
class Action:
    name: str
    section: str  # of `towpath --help`
    help: str
    params: Sequence[Param]
    run: Run  # is given an Operator, and the parameters that were filled in
    state: State  # of what those parameters name; see states.py

    async def run_as_shown(self, op: "Operator", shown: str | None, **arguments: Any) -> Outcome:
        """`shown` is None for a script, which was shown nothing."""
        if shown is not None and (state := await self.state(op, arguments)) != shown:
            return Outcome(f"It is {state} now, {NOT_AS_SHOWN}", refused=True)
        return await self.run(op, **arguments)


ACTIONS: list[Action] = []


def _action(section: str, state: State, *parameters: Param) -> Callable[[Run], Run]:
    def add(run: Run) -> Run:
        name = run.__name__.replace("_", "-")
        ACTIONS.append(Action(name, section, inspect.getdoc(run) or "", parameters, run, state))
        return run

    return add


async def _of_queue_or_lane(op: "Operator", given: dict[str, Any]) -> str:
    queue = given.get("queue") or given.get("name") or "default"
    if key := given.get("lane") or given.get("key"):
        return states.of_lane(await op.find_lane(queue, key))
    return states.of_queue(await op.find_queue(queue))


async def _of_quota(op: "Operator", given: dict[str, Any]) -> str:
    return states.of_quota(await op.find_quota(given["name"]))


async def _of_schedule(op: "Operator", given: dict[str, Any]) -> str:
    return states.of_schedule(await op.find_schedule(given["name"]))


_LIMITS, _SCHEDULES = "Change limits", "Change schedules"
_NAME = Param("name", positional=True, required=True)
_QUEUE = Param("queue", positional=True)
_LANE = Param("lane", "Only this lane. Its queue may be left out.", metavar="KEY")
_RATE = Param("rate", "Starts in a span, as in 10/s or 100/5m.", params.RATE.or_none())


@_action(_LIMITS, _of_queue_or_lane, _QUEUE, _LANE)
async def pause(op: "Operator", queue: str | None = None, lane: str | None = None) -> Outcome:
    """Let no job of a queue, or of a lane, start."""
    queue, doubt = await _locate(op, queue, lane)
    await op.queue.pause(queue, lane=lane)
    return _changed(queue, lane, doubt, {"paused": True}, "is paused. Running jobs go on.")


@_action(_LIMITS, _of_queue_or_lane, _QUEUE, _LANE)
async def resume(op: "Operator", queue: str | None = None, lane: str | None = None) -> Outcome:
    """End the pause of a queue or a lane."""
    queue, doubt = await _locate(op, queue, lane)
    await op.queue.resume(queue, lane=lane)
    found = await op.find_lane(queue, lane) if lane else None
    still = " Its queue is still paused." if found and found.queue_paused else ""
    return _changed(queue, lane, doubt, {"paused": False}, f"is resumed.{still}")


@_action(
    _LIMITS,
    _of_queue_or_lane,
    _NAME,
    Param("global_concurrency", "Jobs at once, on all workers.", params.INTEGER.or_none()),
    _RATE,
    Param("require_ordering", "Refuse jobs that have no lane.", params.SWITCH),
    Param("retention", "How long its ended jobs are kept.", params.DURATION.or_none()),
)
async def set_queue(op: "Operator", name: str, **changes: Any) -> Outcome:
    """Change a queue's cap, rate or policy.

    The value `none` clears a setting.
    """
    if not changes:
        raise NothingGiven("global_concurrency", "rate", "require_ordering", "retention")
    _, doubt = await _locate(op, name, None)
    await op.queue.set_queue(name, **changes)
    now = await op.find_queue(name)
    cap = "no cap"
    if now and now.global_concurrency is not None:
        cap = f"a cap of {now.global_concurrency:,}"
        if changes.get("global_concurrency", 0) is None:
            cap += ", which an online worker asks for,"
    in_force = f"It now has {cap} and {_rate(now.rate if now else None)}."
    return _changed(name, None, doubt, changes, f"{_described(changes)} {in_force}")


@_action(
    _LIMITS,
    _of_queue_or_lane,
    Param("key", positional=True, required=True),
    Param("queue", "Default: the one that has the lane.", metavar="NAME"),
    Param("concurrency", "The lane's cap.", params.INTEGER.or_none()),
    _RATE,
)
async def set_lane(op: "Operator", key: str, queue: str | None = None, **changes: Any) -> Outcome:
    """Override a lane's cap or rate.

    The value `none` clears an override.
    """
    if not changes:
        raise NothingGiven("concurrency", "rate")
    queue, doubt = await _locate(op, queue, key)
    await op.queue.set_lane(key, queue=queue, **changes)
    in_force = "It has no jobs and no override."
    if now := await op.find_lane(queue, key):
        sources = {True: "an override", False: "from its jobs"}
        cap = f"a cap of {now.concurrency or 1:,} ({sources[now.cap_overridden]})"
        source = f" ({sources[now.rate_overridden]})" if now.rate else ""
        in_force = f"It now has {cap} and {_rate(now.rate)}{source}."
    return _changed(queue, key, doubt, changes, f"{_described(changes)} {in_force}")


@_action(
    _LIMITS,
    _of_quota,
    _NAME,
    Param(
        "limits",
        "",
        params.LIMIT,
        positional=True,
        required=True,
        many=True,
        metavar="UNIT=RATE...",
    ),
)
async def set_quota(
    op: "Operator", name: str, limits: "Sequence[tuple[str, Rate | None]]"
) -> Outcome:
    """Override a quota's limits, as in tokens=90000/min.

    The rate `none` clears an override.
    """
    before = await op.find_quota(name)
    too_large = before and await op.asking_for_more(name, dict(limits))
    await op.queue.set_quota(name, **dict(limits))
    now = await op.find_quota(name)
    in_force = (
        [
            f"{words.rate(rate)} for {unit}" + (" (an override)" if unit in now.overridden else "")
            for unit, rate in now.limits.items()
        ]
        if now
        else []
    )
    doubt = None
    if before is None:
        doubt = f"Quota {name!r} had never been used. Check the spelling."
    elif new := [unit for unit, _ in limits if unit not in {*before.limits, *before.spent}]:
        doubt = f"It had never been used in {words.named(new)}. Check the spelling."
    elif too_large:
        doubt = too_large_warning(too_large)
    said = ", ".join(in_force) or "no limit"
    return Outcome(f"Quota {name!r} is set. It now has {said}.", now, doubt)


def too_large_warning(jobs: int) -> str:
    return (
        f"The override is less than one request of {words.counted(jobs, 'job')}, which will wait "
        "until it is raised or cleared."
    )


@_action(_SCHEDULES, _of_schedule, _NAME)
async def pause_schedule(op: "Operator", name: str) -> Outcome:
    """Stop a schedule's ticks, through deploys too."""
    changed = await op.queue.pause_schedule(name)
    fate = "is paused. Jobs that it has enqueued stay" if changed else "was paused already"
    return Outcome(f"Schedule {name!r} {fate}.", {"name": name, "paused": True, "changed": changed})


@_action(_SCHEDULES, _of_schedule, _NAME)
async def resume_schedule(op: "Operator", name: str) -> Outcome:
    """Let a schedule go on from its next tick."""
    changed = await op.queue.resume_schedule(name)
    fate = "is resumed. The ticks of its pause are not caught up" if changed else "was not paused"
    value = {"name": name, "paused": False, "changed": changed}
    return Outcome(f"Schedule {name!r} {fate}.", value)


@_action(_SCHEDULES, _of_schedule, _NAME)
async def run_schedule(op: "Operator", name: str) -> Outcome:
    """Enqueue a schedule's job now."""
    added = await op.queue.run_schedule(name)
    if added.created:
        return Outcome(f"Schedule {name!r} has enqueued job {added.id}.", added)
    why = f"job {added.id} has its dedup key, or has not ended and may not be overlapped"
    return Outcome(f"Schedule {name!r} enqueued nothing: {why}.", added, refused=True)


async def _locate(op: "Operator", queue: str | None, lane: str | None) -> tuple[str, str | None]:
    """The queue that is meant, and a warning if the name looks like a typo."""
    if lane is None:
        queue = "default" if queue is None else queue
        if await op.find_queue(queue):
            return queue, None
        return queue, f"Queue {queue!r} had no jobs or settings. Check the spelling."
    lanes = await op.lanes_named(lane)
    homes = [each.queue for each in lanes]
    if queue is None:
        busy = [each.queue for each in lanes if each.head or each.paused_by] or homes
        if len(busy) > 1 and "default" not in busy:
            raise InvalidInput(
                f"The queues {words.named(busy)} each have a lane {lane!r}. Name the one you mean."
            )
        queue = busy[0] if len(busy) == 1 else "default"
        if others := [name for name in homes if name != queue]:
            return queue, f"The lane with that key in {words.named(others)} is unchanged."
    if queue in homes:
        return queue, None
    advice = f"There is one in {words.named(homes)}" if homes else "Check the spelling"
    return queue, f"{_subject(queue, lane)} had no jobs or settings. {advice}."


def _changed(
    queue: str, lane: str | None, doubt: str | None, changes: dict[str, Any], fate: str
) -> Outcome:
    return Outcome(
        f"{_subject(queue, lane)} {fate}", {"queue": queue, "lane": lane, **changes}, doubt
    )


def _subject(queue: str, lane: str | None) -> str:
    return f"Queue {queue!r}" if lane is None else f"Lane {lane!r} of queue {queue!r}"


def _described(changes: dict[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        if value is None:
            return "cleared"
        if isinstance(value, bool):
            return "yes" if value else "no"
        if name == "retention":
            return words.duration(value)
        return words.rate(value) if name == "rate" else f"{value:,}"

    parts = (f"{name.replace('_', ' ')} {shown(name, value)}" for name, value in changes.items())
    return f"is set: {', '.join(parts)}."


def _rate(rate: "Rate | None") -> str:
    return f"a rate of {words.rate(rate)}" if rate else "no rate"
