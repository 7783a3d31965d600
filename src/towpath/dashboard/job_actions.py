"""What the buttons of one job change. Each carries the status that its page showed, and when."""

from starlette.responses import Response

from towpath.admin.actions import NOT_AS_SHOWN
from towpath.admin.jobs import HasChanged, Shown, Verb, status_of
from towpath.admin.params import reading
from towpath.dashboard import filters
from towpath.dashboard.visit import LARGE_FORM, Visit
from towpath.errors import WrongStatus
from towpath.model.records import JobInfo


async def ask_cancel(visit: Visit) -> Response:
    job = await visit.op.jobs.one(visit.job_id)
    if job.ended_at:
        raise WrongStatus(f"Job {job.id} has ended: it is {status_of(job)}.")
    if job.status != (visit.get("status") or job.status):
        raise HasChanged(job)
    warning = (
        "It is interrupted, and cannot be replayed."
        if job.status == "processing"
        else "A cancelled job cannot be replayed."
    )
    return await _ask(visit, "cancel", job, warning, status=job.status)


async def _ask(visit: Visit, verb: Verb, job: JobInfo, warning: str, **shown: object) -> Response:
    reached = await visit.op.jobs.reach(verb, [job.id])
    action = reached.question() if reached.others else f"{verb.capitalize()} job {job.id}"
    details, others = visit.counted(reached)
    warning = f"{details} {warning}".strip()
    facts = {"Job": str(job.id), **_facts(job)}
    return visit.confirm(
        action, warning, danger=verb == "cancel", facts=facts, others=others, **shown
    )


async def cancel(visit: Visit) -> Response:
    if not await visit.is_confirmed():
        return visit.ask_first()
    shown = Shown(None, visit.get("status"), visit.others)
    return visit.report(await visit.op.jobs.cancel(visit.job_id, shown))


async def run_now(visit: Visit) -> Response:
    return visit.report(await visit.op.jobs.run_now(visit.job_id, _shown(visit)))


async def ask_replay(visit: Visit) -> Response:
    job = await visit.op.jobs.one(visit.job_id)
    if job.status != "dlq":
        raise HasChanged(job)
    return await _ask(visit, "replay", job, "Each runs again with new attempts.")


async def replay(visit: Visit) -> Response:
    """It asks first only if other jobs would come back too."""
    shown, jobs = _shown(visit), visit.op.jobs
    if (
        shown
        and not await visit.is_confirmed()
        and (await jobs.reach("replay", [visit.job_id])).others
    ):
        return visit.ask_first()
    return visit.report(await jobs.replay(visit.job_id, shown))


async def ask_rerun(visit: Visit) -> Response:
    job, step = await visit.op.jobs.one(visit.job_id), visit.get("from_step")
    _check_reruns(visit, job)
    warning = "A new job does all of it again."
    if step:
        warning = f"A new job keeps what came before {step!r}, unless that was undone, and goes on."
    warning += " The old one can then no longer be replayed."
    rerun_as = job.rerun_as or 0
    facts = _facts(job)
    return visit.confirm(
        f"Rerun job {job.id}", warning, danger=False, facts=facts, rerun_as=rerun_as
    )


async def rerun(visit: Visit) -> Response:
    job = await visit.op.jobs.one(visit.job_id)
    if not await visit.is_confirmed():
        return visit.ask_first(rerun_as=visit.get("rerun_as") or job.rerun_as or 0)
    _check_reruns(visit, job)
    outcome = await visit.op.jobs.rerun(job.id, visit.get("from_step"))
    return visit.report(outcome, to=f"/jobs/{(await visit.op.jobs.one(job.id)).rerun_as or job.id}")


def _check_reruns(visit: Visit, job: JobInfo) -> None:
    """A rerun that has ended by now would be no duplicate of a second one."""
    if job.rerun_as and visit.get("rerun_as") not in (None, str(job.rerun_as)):
        raise WrongStatus(f"Job {job.id} has been rerun as job {job.rerun_as}, {NOT_AS_SHOWN}")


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
    with reading("value"):
        value = filters.document("The value", text) if text else None
    if (outcome := await visit.op.jobs.send_event(job_id, name, value)).refused:
        raise WrongStatus(outcome.sentence)
    return visit.report(outcome)


async def ask_family(visit: Visit) -> Response:
    verb, job = _family_verb(visit), await visit.op.jobs.one(visit.job_id)
    reached = await visit.op.jobs.reach_family(verb, job.id)
    progress = (await visit.op.jobs.relatives(job.id)).progress
    facts = _facts(job) | ({"Family": progress.sentence()} if progress else {})
    state = "unfinished by then" if verb == "cancel" else "in the DLQ"
    warning = f"It takes job {job.id} and each descendant that is {state}. {reached.details()}"
    return visit.confirm(
        reached.question(),
        warning,
        danger=verb == "cancel",
        facts=facts,
        as_of=reached.as_of.isoformat(),
    )


async def on_family(visit: Visit) -> Response:
    if not await visit.is_confirmed():
        return visit.ask_first()
    return visit.report(
        await visit.op.jobs.on_family(_family_verb(visit), visit.job_id, _shown(visit))
    )


def _family_verb(visit: Visit) -> Verb:
    return "cancel" if visit.path.endswith("/cancel-family") else "replay"


def _shown(visit: Visit) -> Shown | None:
    """None for a script, which was shown no page."""
    return Shown(visit.shown_at, visit.get("status"), visit.others) if visit.shown_at else None


def _facts(job: JobInfo) -> dict[str, str]:
    return {"Type": job.type, "Queue": job.queue, "Status": job.status}
