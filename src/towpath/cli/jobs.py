"""Looking at jobs."""

import json
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from towpath.admin.cells import Text
from towpath.admin.tables import JOBS, Column, Table
from towpath.cli import family, output, text
from towpath.cli.command import Command
from towpath.cli.database import with_operator
from towpath.cli.filters import explain_no_match, filter_options, status_option, take_filter
from towpath.cli.paging import Listing, paging_options
from towpath.cli.values import JOB
from towpath.model import words

if TYPE_CHECKING:
    from towpath.admin.operator import Operator
    from towpath.model.keys import JobRef
    from towpath.model.records import JobInfo, RunInfo, Update

_LONGEST_DOCUMENT = 2000

_RUNS: "Table[RunInfo]" = Table(
    "run",
    lambda run: [run.number],
    [
        Column("Run", lambda run: run.number, "number"),
        Column("Worker", lambda run: run.worker_id, "number"),
        Column("Started", lambda run: run.started_at),
        Column(
            "Took",
            lambda run: (
                run.ended_at and words.span((run.ended_at - run.started_at).total_seconds())
            ),
        ),
        Column("Outcome", lambda run: run.outcome or "running"),
        Column("Error", lambda run: Text(run.error or "", "error")),
    ],
)


@click.command(cls=Command)
@with_operator()
@filter_options
@status_option
@paging_options
def jobs(op: "Operator", /, **options: Any) -> None:
    """List jobs, newest first."""
    only, empty = take_filter(options), "There are no such jobs."
    if not Listing(**options).show(op, partial(op.queue.get_jobs, **only), JOBS, empty):
        explain_no_match(only)


@click.command(cls=Command)
@with_operator()
@filter_options
@status_option
@output.json_option
def count(op: "Operator", /, as_json: bool, **options: Any) -> None:
    """Count the jobs that a filter matches."""
    only = take_filter(options)
    jobs = op.queue.sync.count_jobs(**only)
    output.report(as_json, {"count": jobs}, str(jobs))
    if not jobs:
        explain_no_match(only)


@click.command(cls=Command)
@with_operator()
@click.argument("named", metavar="ID", type=JOB)
@click.option("-f", "--follow", is_flag=True, help="Print its output as it comes, until it ends.")
@output.json_option
def job(op: "Operator", named: "JobRef", follow: bool, as_json: bool) -> None:
    """Show a job, its runs, steps, output and family, and why it waits.

    Here and in the commands that change jobs, ID may be a dedup key: TYPE=KEY or TYPE@QUEUE=KEY.
    """
    job_id = op.run(op.jobs.id_of(named))
    if follow:
        _follow(op, job_id, as_json)
        return
    found = op.run(op.jobs.whole(job_id))
    history, explanation = op.queue.sync.history(job_id), op.queue.sync.explain(job_id)
    relatives, emitted = op.run(op.jobs.relatives(job_id)), op.run(op.jobs.latest_output(job_id))
    if as_json:
        extras = {"explanation": explanation, "history": history, **family.as_json(relatives)}
        shown = {field.name: getattr(found, field.name) for field in fields(found)}
        output.print_json(shown | extras | {"output": emitted})
        return
    _print_job(found, explanation)
    family.show(relatives)
    if emitted:
        earlier = emitted[0].number - 1
        click.echo(
            f"\nOutput, after {earlier:,} more that --follow shows:" if earlier else "\nOutput:"
        )
        for update in emitted:
            _print_update(update)
    if history:
        _print_history(history)


def _follow(op: "Operator", job_id: int, as_json: bool) -> None:
    import msgspec

    for update in op.queue.sync.follow(job_id):
        if as_json:
            click.echo(json.dumps(msgspec.to_builtins(update)))
        else:
            _print_update(update)


def _print_update(update: "Update") -> None:
    if update.kind == "ended":
        error = update.value.status != "completed" and update.value.last_error
        said = f"ended: {update.value.status}" + (f". {text.shorten(error, 200)}" if error else "")
    elif update.kind == "restarted":
        said = "restarted: its earlier output is void"
    else:
        said = text.document(update.value) or "null"
    source = "progress" if update.kind == "progress" else update.step
    output.say(f"{update.number:>5}  {f'[{source}] ' if source else ''}{said}")


def _print_job(job: "JobInfo", explanation: str) -> None:
    def document(value: object) -> str | None:
        whole = text.document(value)
        if whole and len(whole) > _LONGEST_DOCUMENT:
            return f"{whole[:_LONGEST_DOCUMENT]}... (--json shows all of it)"
        return whole

    output.print_fields(
        [
            ("id", job.id),
            ("type", job.type),
            ("queue", job.queue),
            ("status", job.status),
            ("why", None if job.ended_at else explanation),
            ("waits for", job.waiting_for),
            ("parent", job.parent_id),
            ("undo of", job.undo_of),
            ("rerun of", job.rerun_of),
            ("rerun as", job.rerun_as),
            ("spent", words.spend(job.spent) or None),
            ("lane", job.lane),
            ("dedup", job.dedup),
            ("priority", job.priority),
            ("attempts", f"{job.attempts}/{job.max_attempts}"),
            ("deferrals", job.deferrals or None),
            ("enqueued", job.enqueued_at),
            ("due", job.due_at),
            ("expires", None if job.ended_at else job.expires_at),
            ("started", job.started_at),
            ("ended", job.ended_at),
            ("payload", document(job.payload)),
            ("headers", document(job.headers or None)),
            ("cursor", document(job.cursor)),
            ("progress", document(job.progress)),
            ("result", document(job.result)),
            ("last error", job.last_error and text.shorten(job.last_error, _LONGEST_DOCUMENT)),
        ]
    )


def _print_history(history: "list[RunInfo]") -> None:
    click.echo()
    output.print_table(history, _RUNS)
    if last := next((run for run in reversed(history) if run.traceback), None):
        trace = text.escape_lines((last.traceback or "").rstrip(), "  ")
        click.echo(f"\nRun {last.number}:\n  {trace}")
