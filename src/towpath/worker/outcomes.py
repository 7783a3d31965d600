"""Turning the end of a handler into an outcome, and telling people about it."""

import contextvars
import logging

from towpath.errors import TowpathError
from towpath.handler.registry import Registry, RunReport
from towpath.handler.run import Run
from towpath.handler.verdict import ChildError, Verdict, encode_result, judge
from towpath.model import tracebacks
from towpath.model.backoff import default_backoff, retry_delay
from towpath.runtime.reporting import log
from towpath.storage.calls.wire import Fate, Outcome
from towpath.worker import log_tail
from towpath.worker.executors.errors import RaisedInChild

_LONGEST_UNOPENED = 30  # seconds before a job that could not be opened is offered again


def decide(run: Run, result: object, error: BaseException | None) -> Outcome:
    """Puts the run's verdict into the form that is stored."""
    job = run.claimed
    if error is None and not (run.interruption or run.closing or run.completing):
        return Outcome(job.id, run.token, "completed", result=encode_result(result))
    if run.fault and error is not None and run.interruption in (None, "shutdown"):
        error, run.interruption = run.fault, None  # it was stopped by its own doing
        run.closing = None if run.closing and run.closing.kind == "released" else run.closing
    if run.closing and run.closing.error:
        error = run.closing.error
    is_last = job.attempts + 1 >= job.max_attempts
    verdict = judge(run.interruption, run.closing, error, is_last, run.retry_on)
    if job.on_crash == "dlq" and verdict.outcome == "timed_out":
        verdict = Verdict("timed_out", True)
    elif job.on_crash == "dlq" and (why := _why_cut_off(run, verdict, error)):
        verdict = Verdict("fatal", True)
        error = ChildError(f'{why}\nIts job has on_crash="dlq", so it is not run again by itself.')
    outcome = Outcome(job.id, run.token, verdict.outcome)
    match verdict.outcome:
        case "completed" if run.completing:
            # If its transaction did commit, the database has the job as completed and ignores this.
            never = TowpathError("the handler called job.complete, but that was never committed")
            return decide(run, None, never)
        case "completed":
            outcome.result = encode_result(result)
            if run.interruption == "timed_out":
                message = "%s passed its timeout of %g s, but finished its work, so that counts"
                log.warning(message, run, job.timeout, extra=run.log_fields)
        case "deferred" if closing := run.closing:
            outcome.delay, outcome.until, outcome.cursor = (
                closing.delay,
                closing.until,
                closing.cursor and run.as_stored(closing.cursor),
            )
        case "released" if run.closing and run.closing.delay:
            outcome.delay = min(run.closing.delay * (1 + job.runs), _LONGEST_UNOPENED)
            message = "%s is sealed under a key that this worker lacks, so it is left for another"
            log.warning(message, run, extra=run.log_fields)
        case "timed_out":
            outcome.error = f"TimeoutError: the run passed its timeout of {job.timeout:g} s"
            # The traceback of the cancellation shows where the handler was stuck.
            outcome.traceback = None if error is None else _describe(error)[1]
        case "unhandled":
            outcome.delay = timeout = run.context.policy.unhandled_timeout
            outcome.error = f"Unhandled: no worker had a handler for {job.type!r} for {timeout:g} s"
        case "failed" | "fatal" if error is not None:
            run.error, run.variables = error, contextvars.copy_context()
            outcome.error, outcome.traceback = _describe(error)
    if verdict.outcome in ("failed", "timed_out") and not verdict.ends_job:
        cause = (
            TimeoutError(f"the run passed its timeout of {job.timeout:g} s")
            if verdict.outcome == "timed_out"
            else error
        )
        assert cause is not None
        outcome.delay = _backoff(run, cause)
    if verdict.outcome in ("failed", "fatal", "timed_out"):
        outcome.traceback = log_tail.with_lines(outcome.traceback, run.logged)
    return outcome


def _why_cut_off(run: Run, verdict: Verdict, error: BaseException | None) -> str | None:
    """None unless its handler was stopped at a place that is not known."""
    if not run.has_begun or run.was_waiting:
        return None
    if verdict.outcome == "failed" and type(error) is ChildError:
        return error.message
    # Nothing can stop a thread, so one that came to its next step has finished the one before.
    is_unharmed = not run.interruption or (run.thread is not None and not run.is_in_child)
    if verdict.outcome != "released" or (
        run.closing and run.closing.is_between_steps and is_unharmed
    ):
        return None
    cause = "a shutdown" if run.interruption == "shutdown" else "the loss of its lease or database"
    return f"Interrupted: its run was cut off by {cause}"


def _describe(error: BaseException) -> tuple[str, str | None]:
    if isinstance(error.__cause__, RaisedInChild):
        error = error.__cause__
    if isinstance(error, ChildError):
        return error.message, error.traceback
    return tracebacks.describe_error(error)


def _backoff(run: Run, error: BaseException) -> float:
    handler = run.context.registry.handlers.get(run.claimed.type)
    retry = handler.retry if handler and handler.retry is not None else run.context.policy.retry
    attempt = run.claimed.attempts + 1
    try:
        return retry_delay(retry, attempt, tracebacks.real_errors(error)[0])
    except BaseException:  # the user's function must not cost the job its outcome
        log.exception("%s has a retry function that failed", run, extra=run.log_fields)
        return default_backoff(attempt)


def reports_completions(registry: Registry) -> bool:
    return log.isEnabledFor(logging.INFO) or bool(registry.observers)


def report(run: Run, fate: Fate) -> None:
    """Once the database has ruled on the outcome. On the reactor, so all of it is passed on."""
    assert run.outcome
    kind: str = run.outcome.outcome
    if fate == "refused":
        kind = "lost"
        message = "%s had lost its lease, so the outcome of this run was refused"
        log.warning(message, str(run), extra=run.log_fields)
    elif fate == "completed":
        kind = "completed"
        if log.isEnabledFor(logging.INFO):
            log.info("%s completed in %.3f s", str(run), run.duration, extra=run.log_fields)
    elif run.outcome.error and (kind != "unhandled" or fate == "dlq"):
        # With the handler's context variables, which hold an error tracker's tags and its trace.
        (run.variables or contextvars.Context()).run(_report_failure, run, run.outcome, fate)
    elif kind == "parked":
        kind = "deferred"
        message = "%s is waiting; `towpath job %d` says for what"
        log.info(message, str(run), run.claimed.id, extra=run.log_fields)
    elif kind != "unhandled":
        what = "handed back" if kind == "released" else kind
        log.info("%s was %s", str(run), what, extra=run.log_fields)
    if kind != "unhandled" and (registry := run.context.registry).observers:
        job, kind = run.claimed, "failed" if kind == "fatal" else kind
        registry.observe(RunReport(job.queue, job.type, kind, job.waited, run.duration))


def _report_failure(run: Run, failure: Outcome, fate: Fate) -> None:
    what_next = {
        "retrying": f"will be retried in {round(failure.delay or 0, 1):,.12g} s",
        "dlq": "is in the DLQ",
    }.get(fate, f"is {fate}")
    log.log(
        logging.ERROR if fate == "dlq" else logging.WARNING,
        "%s failed on attempt %d of %d, and %s: %s",
        str(run),
        run.claimed.attempts + 1,
        run.claimed.max_attempts,
        what_next,
        (failure.error or "").partition("\n")[0][:500],
        # Error trackers want the exception itself, but not one that is huge or not valid text.
        exc_info=None if tracebacks.was_altered(failure.traceback or "") else run.error,
        extra=run.log_fields,
    )
