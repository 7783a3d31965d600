"""Adding jobs."""

import graphlib
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec
from msgspec.structs import astuple

from towpath.errors import InvalidInput
from towpath.model import codec
from towpath.model.keys import JobRef
from towpath.model.options import (
    BATCH_BYTES,
    MOST_EDGES,
    NewJob,
    Stored,
    count_dependencies,
    dependencies,
    hook_type,
    refuse_batch,
    stored_options,
)
from towpath.model.records import Enqueued
from towpath.storage.calls.operation import Operation, operation, reading
from towpath.storage.calls.wire import Added, Fence, JobSpec

DefaultsOf = Callable[[str], Mapping[str, Any]]  # the job options that a type's handler declares

# A hook's job commits with an ending, which can neither wait for a key nor be refused.
_NOT_FOR_HOOKS = ("dedup", "after", "on_failure")


def _no_defaults(type: str) -> Mapping[str, Any]:
    return {}


def to_spec(job: NewJob, defaults_of: DefaultsOf = _no_defaults) -> JobSpec:
    """A job that is stored again and again, as a schedule's is."""
    if job.after:
        raise InvalidInput("A schedule's job is due at each tick: leave out after.")
    if isinstance(job.expires, datetime):
        raise InvalidInput("On a schedule, expires counts from each tick: give a duration.")
    return to_specs([job], defaults_of=defaults_of)[0]


def to_specs(
    jobs: list[NewJob], given: Sequence[NewJob] = (), defaults_of: DefaultsOf = _no_defaults
) -> list[JobSpec]:
    """`given` has the same jobs as the caller made them, since `after` names those objects."""
    specs: list[JobSpec] = []
    hooks: dict[str, Stored] = {}
    places: dict[int, int] = {}
    size = 0
    if sum(count_dependencies(job.after) for job in jobs if job.after is not None) > MOST_EDGES:
        refuse_batch("a million entries of `after`")
    try:
        for job in jobs:
            spec = JobSpec(stored_options(job), codec.encode("payload", job.payload))
            if job.on_failure is not None:
                type = hook_type(job.on_failure)
                spec.options["on_failure"] = hooks[type] = hooks.get(type) or _hook(
                    type, defaults_of
                )
            if job.after is not None and (named := dependencies(job.after)):
                places = places or _places(jobs, given)
                spec.options["dependencies"] = [_reference(each, places) for each in named]
            specs.append(spec)
            if (size := size + len(spec.payload)) > BATCH_BYTES:
                break
    except InvalidInput as error:
        if len(jobs) == 1:
            raise
        raise InvalidInput(f"Nothing was enqueued. In jobs[{len(specs)}], {error}") from None
    if size > BATCH_BYTES:
        refuse_batch("256 MiB")
    if places:
        _check_acyclic(specs)
    return specs


def _hook(type: str, defaults_of: DefaultsOf) -> Stored:
    defaults = {k: v for k, v in defaults_of(type).items() if k not in _NOT_FOR_HOOKS}
    return stored_options(NewJob(type, **defaults))


def _places(jobs: list[NewJob], given: Sequence[NewJob]) -> dict[int, int]:
    """By identity, from 1. An object that is in the call twice has 0."""
    places: dict[int, int] = {}
    for listed in (jobs, given):
        for place, job in enumerate(listed, 1):
            places[id(job)] = place if places.get(id(job), place) == place else 0
    return places


def _reference(job: JobRef | NewJob, places: dict[int, int]) -> JobRef:
    if not isinstance(job, NewJob):
        return job
    if place := places.get(id(job)):
        return -place
    raise InvalidInput(
        f"`after` names a NewJob of type {job.type!r} that is "
        + (
            "in this call twice. Make a NewJob for each."
            if place == 0
            else "not in this call. Enqueue them together, or give the id that it got."
        )
    )


def _check_acyclic(specs: list[JobSpec]) -> None:
    graph: dict[int, list[int]] = {}
    for place, spec in enumerate(specs, 1):
        if isinstance(named := spec.options.get("dependencies"), list):
            graph[place] = [-each for each in named if isinstance(each, int) and each < 0]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        cycle = " after ".join(f"jobs[{place - 1}]" for place in error.args[1][::-1][:10])
        raise InvalidInput(f"Nothing was enqueued, as `after` forms a cycle: {cycle}.") from None


def batch(specs: list[JobSpec]) -> tuple[bytes, bytes, bool]:
    """Payloads travel apart, so that the server reads each once."""
    jobs = msgspec.json.encode([spec.options for spec in specs])
    payloads = "\x1e".join([spec.payload for spec in specs]).encode()
    if len(jobs) + len(payloads) > BATCH_BYTES:
        refuse_batch("256 MiB")
    return jobs, payloads, any("dedup_key" in spec.options for spec in specs)


def any_dependent(specs: list[JobSpec]) -> bool:
    return any("dependencies" in spec.options for spec in specs)


def enqueued(reply: bytes) -> list[Enqueued]:
    added = reading(Added)(reply)
    if added.refusal:
        raise InvalidInput(added.refusal)
    return [Enqueued(id, place not in added.duplicates) for place, id in enumerate(added.ids, 1)]


def enqueue(specs: list[JobSpec]) -> Operation[list[Enqueued]]:
    name = "enqueue_after_v1" if any_dependent(specs) else "enqueue_v2"
    return operation(name, *batch(specs), reply=enqueued)


def checkpoint(
    fence: Fence, cursor: str, specs: list[JobSpec], group: str | None = None
) -> Operation[list[Enqueued]]:
    """With a `group`, the jobs are one page of that join's children."""
    jobs = *batch(specs), any_dependent(specs)
    return operation("checkpoint_v3", *astuple(fence), cursor, group, *jobs, reply=enqueued)
