"""What the buttons of one job change. Each carries the status that its page showed, and when."""

import hashlib
import json
from typing import Any

import msgspec
from starlette.responses import Response

from towpath.admin.jobs import TAKES, HasChanged, Shown, Verb, status_of
from towpath.dashboard import filters
from towpath.dashboard.visit import LARGE_FORM, Visit
from towpath.errors import InvalidInput, WrongStatus
from towpath.model.records import JobInfo

_EDITED = 200_000  # characters of a payload


async def ask_cancel(visit: Visit) -> Response:
    job = await visit.op.jobs.one(visit.job_id)
    if job.ended_at:
        raise WrongStatus(f"Job {job.id} has ended: it is {status_of(job)}.")
    warning = (
        "If it is processing, it is interrupted. Its unfinished descendants are cancelled too. A "
        "cancelled job cannot be replayed."
    )
    return visit.confirm(f"Cancel job {job.id}", warning, danger=True, facts=_facts(job))


async def cancel(visit: Visit) -> Response:
    if not await visit.is_confirmed():
        return visit.ask_first()
    return visit.report(await visit.op.jobs.cancel(visit.job_id))


async def run_now(visit: Visit) -> Response:
    return visit.report(await visit.op.jobs.run_now(visit.job_id))


async def replay(visit: Visit) -> Response:
    return visit.report(await visit.op.jobs.replay(visit.job_id, _shown(visit)))


async def ask_purge(visit: Visit) -> Response:
    now, job = await visit.op.now(), await visit.op.jobs.one(visit.job_id)
    shown_at = visit.shown_at or max(now, job.ended_at or now)
    if job.status != (visit.get("status") or job.status) or (job.ended_at or shown_at) > shown_at:
        raise HasChanged(job)
    return visit.confirm(
        f"Purge job {job.id}",
        "The job and its history are deleted for good.",
        danger=True,
        facts=_facts(job),
        status=job.status,
        as_of=shown_at.isoformat(),
    )


async def purge(visit: Visit) -> Response:
    job_id = visit.job_id
    if not await visit.is_confirmed():
        return visit.ask_first()
    outcome = await visit.op.jobs.purge(job_id, _shown(visit))
    return visit.report(outcome, to="/jobs" if visit.back == f"/jobs/{job_id}" else None)


async def send_event(visit: Visit) -> Response:
    job_id, form = visit.job_id, await visit.form(LARGE_FORM)
    name, text = form.get("name", "").strip(), form.get("value", "").strip()
    value = _json("The value", text) if text else None
    if (outcome := await visit.op.jobs.send_event(job_id, name, value)).refused:
        raise WrongStatus(outcome.sentence)
    return visit.report(outcome)


async def ask_cancel_family(visit: Visit) -> Response:
    warning = (
        "It takes this job and each descendant that is unfinished by then, and any that they add."
    )
    return await _ask_family(visit, "Cancel", warning)


async def ask_replay_family(visit: Visit) -> Response:
    warning = "It takes this job and each descendant that is in the DLQ by then."
    return await _ask_family(visit, "Replay", warning)


async def _ask_family(visit: Visit, verb: str, warning: str) -> Response:
    job = await visit.op.jobs.one(visit.job_id)
    progress = (await visit.op.jobs.relatives(job.id)).progress
    facts = _facts(job) | ({"Family": progress.sentence()} if progress else {})
    action = f"{verb} the family of job {job.id}"
    return visit.confirm(action, warning, danger=verb == "Cancel", facts=facts)


async def on_family(visit: Visit) -> Response:
    if not await visit.is_confirmed():
        return visit.ask_first()
    cancels = visit.path.endswith("/cancel-family")
    verb: Verb = "cancel" if cancels else "replay"
    return visit.report(await visit.op.jobs.on_family(verb, visit.job_id))


async def edit(visit: Visit, form: dict[str, str] | None = None, problem: str = "") -> Response:
    now = await visit.op.now()
    job = await visit.op.jobs.whole(visit.job_id)
    if job.status not in TAKES["update"] and not problem:
        raise WrongStatus(f"Job {job.id} is {job.status}, so it cannot be changed.")
    text = json.dumps(job.payload, indent=2, ensure_ascii=False)
    shown = {"priority": str(job.priority), "queue": job.queue, "run_at": ""}
    if len(text) <= _EDITED:
        shown["payload"] = text
    was = {
        "was_payload": _digest(job.payload),
        "was_priority": job.priority,
        "was_queue": job.queue,
    }
    return visit.page(
        "edit.html",
        400 if problem else 200,
        job=job,
        values=shown | (form or {}),
        was=was,
        problem=problem,
        now=max(now, job.ended_at or now),
    )


async def update(visit: Visit) -> Response:
    form = await visit.form(LARGE_FORM)
    job = await visit.op.jobs.whole(visit.job_id)
    try:
        changes = _changes(visit, job, form)
        if text := form.get("run_at", "").strip():
            changes["run_at"] = filters.moment("Run at", text, await visit.op.now(), ahead=True)
        shown = Shown(visit.shown_at, visit.get("status"))
        said = (await visit.op.jobs.update(job.id, changes, shown)).sentence if changes else ""
    except (InvalidInput, WrongStatus) as error:
        return await edit(visit, form, str(error))  # with what was typed
    if "replay" not in form:
        return visit.done("updated", said or f"Job {job.id} is as it was: no field was changed.")
    try:
        replayed = await visit.op.jobs.replay(job.id, shown)
    except WrongStatus as error:
        return visit.done("refused", f"{said} {error}".strip())
    return visit.done("replayed", f"{said} {replayed.sentence}".strip())


def _changes(visit: Visit, job: JobInfo, form: dict[str, str]) -> dict[str, Any]:
    """Only what was typed over, so that another operator's change to the rest stands."""
    changes: dict[str, Any] = {}
    was = visit.request.query_params
    if "payload" in form:
        payload = _json("The payload", form["payload"])
        if _digest(payload) != was.get("was_payload"):
            if was.get("was_payload") not in (None, _digest(job.payload)):
                raise WrongStatus(
                    "Someone else has changed the payload meanwhile. Save again to replace theirs."
                )
            changes["payload"] = payload
    if (text := form.get("priority", "").strip()) not in ("", was.get("was_priority")):
        changes["priority"] = filters.integer("The priority", text)
    if (name := form.get("queue", "")).strip() not in ("", was.get("was_queue", "").strip()):
        changes["queue"] = name.strip()
    return changes


def _shown(visit: Visit) -> Shown | None:
    """None for a script, which was shown no page."""
    return Shown(visit.shown_at, visit.get("status")) if visit.shown_at else None


def _facts(job: JobInfo) -> dict[str, str]:
    return {"Type": job.type, "Queue": job.queue, "Status": job.status}


def _json(what: str, text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidInput(f'{what} is not JSON: {error}. Text needs its "quotes".') from None


def _digest(payload: object) -> str:
    return hashlib.sha256(json.dumps(payload).encode()).hexdigest()[:16]
