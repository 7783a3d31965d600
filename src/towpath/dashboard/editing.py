"""The form that changes one job.

Its address has what each field held when it was shown. Only what was typed over is saved, so that
another operator's change to the rest stands.
"""

import contextlib
import hashlib
import json
from dataclasses import replace
from typing import Any

from starlette.responses import Response

from towpath.admin.jobs import TAKES, Shown
from towpath.admin.params import BadField, reading
from towpath.dashboard import filters
from towpath.dashboard.visit import LARGE_FORM, Visit
from towpath.errors import InvalidInput, TowpathError, WrongStatus
from towpath.model.records import JobInfo

_EDITED = 200_000  # characters of a payload


async def edit(
    visit: Visit, typed: dict[str, str] | None = None, problem: TowpathError | None = None
) -> Response:
    now = await visit.op.now()
    job = await visit.op.jobs.whole(visit.job_id)
    if job.status not in TAKES["update"] and not problem:
        raise WrongStatus(f"Job {job.id} is {job.status}, so it cannot be changed.")
    text = json.dumps(job.payload, indent=2, ensure_ascii=False)
    shown = {"priority": str(job.priority), "queue": job.queue, "run_at": ""}
    is_sealed = job.payload == "sealed" and await visit.op.is_sealed()
    if len(text) <= _EDITED and not is_sealed:
        shown["payload"] = text
    return visit.page(
        "edit.html",
        400 if problem else 200,
        job=job,
        values=shown | (typed or {}),
        was={f"was_{name}": mark for name, mark in _marks(job).items()},
        is_sealed=is_sealed,
        problem=problem,
        now=max(now, job.ended_at or now),
    )


async def update(visit: Visit) -> Response:
    form = await visit.form(LARGE_FORM)
    job = await visit.op.jobs.whole(visit.job_id)
    was = {name: visit.request.query_params.get(f"was_{name}") for name in _marks(job)}
    fields = form.keys() & was.keys()
    typed = {name: form[name] for name in fields if _mark(name, form[name]) != was.get(name)}
    shown = Shown(visit.shown_at, visit.get("status"))
    try:
        changes = filters.changes(typed, await visit.op.now())
        if "payload" in typed:
            with reading("payload"):
                changes["payload"] = filters.document("The payload", typed["payload"])
        for name, mark in _marks(job).items():
            if name in changes and was[name] not in (None, mark):
                theirs = "" if name == "payload" else f", to {mark}"
                said = f"Someone else has changed the {name} meanwhile{theirs}."
                raise BadField(name, f"{said} Save again to replace theirs.")
        said = (await visit.op.jobs.update(job.id, changes, shown)).sentence if changes else ""
    except (InvalidInput, WrongStatus) as error:
        return await edit(visit, typed, error)
    if "replay" not in form:
        return visit.done("updated", said or f"Job {job.id} is as it was: no field was changed.")
    if visit.shown_at and (await visit.op.jobs.reach("replay", [job.id])).others:
        asked = {name: visit.get(name) for name in ("back", "status", "as_of")}
        return visit.done(
            "updated", said, to=visit.address(f"/confirm/jobs/{job.id}/replay", asked)
        )
    try:
        replayed = await visit.op.jobs.replay(job.id, shown)
    except WrongStatus as error:
        return visit.done("refused", f"{said} {error}".strip())
    return visit.report(replace(replayed, sentence=f"{said} {replayed.sentence}".strip()))


def _marks(job: JobInfo) -> dict[str, str]:
    return {
        "payload": _digest(job.payload),
        "priority": str(job.priority),
        "queue": job.queue.strip(),
        "run_at": job.scheduled_for.isoformat(),
    }


def _mark(name: str, text: str) -> str:
    """What `_marks` would have for a job with this value."""
    if name == "payload":
        with contextlib.suppress(InvalidInput):
            return _digest(filters.document(name, text))
    return text.strip()


def _digest(payload: Any) -> str:
    return hashlib.sha256(json.dumps(payload).encode()).hexdigest()[:16]
