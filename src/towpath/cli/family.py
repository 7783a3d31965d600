"""A job's steps and family, and sending it an event."""

from typing import TYPE_CHECKING

import click

from towpath.admin.tables import STEPS
from towpath.cli import output, text
from towpath.cli.command import Command
from towpath.cli.database import with_operator
from towpath.cli.values import JOB
from towpath.model import words

if TYPE_CHECKING:
    from towpath.admin.operator import Operator
    from towpath.admin.relatives import Progress, Relatives
    from towpath.model.figures import Branch
    from towpath.model.keys import JobRef

_BAR = 30


@click.command("send-event", cls=Command)
@with_operator()
@click.argument("job", metavar="ID", type=JOB)
@click.argument("name")
@click.argument("value", required=False)
@output.json_option
def send_event(op: "Operator", job: "JobRef", name: str, value: str | None, as_json: bool) -> None:
    """Answer a job's wait_for(NAME).

    VALUE is JSON. An event that comes early is kept, and the first of a name wins.
    """
    from towpath.cli import payloads

    document = None if value is None else payloads.from_argument(value)
    job_id = op.run(op.jobs.id_of(job))
    output.outcome(as_json, op.run(op.jobs.send_event(job_id, name, document)))


def as_json(relatives: "Relatives") -> dict[str, object]:
    tree = [
        {"id": row.job.id, "type": row.job.type, "status": row.job.status, "depth": row.depth}
        for row in relatives.tree[1:]
    ]
    return {"steps": relatives.steps.steps, "family": relatives.progress, "descendants": tree}


def show(relatives: "Relatives") -> None:

    if steps := relatives.steps.steps:
        click.echo()
        output.print_table(steps, STEPS)
        if earlier := relatives.steps.total - len(steps):
            output.say(f"and {earlier:,} earlier")
    if progress := relatives.progress:
        click.echo(f"\n{_bar(progress)} {progress.sentence()}")
        if progress.whole and relatives.family and relatives.family.spent:
            output.say(f"Spent on {words.spend(relatives.family.spent)}")
        for row in relatives.tree:
            output.say("  " * row.depth + _branch(row))


def _bar(progress: "Progress") -> str:
    total = max(progress.total, 1)
    done = _BAR * progress.completed // total
    failed = -(-_BAR * (progress.dlq + progress.cancelled) // total)  # even one shows
    return f"[{('#' * done + 'x' * failed).ljust(_BAR, '.')[:_BAR]}]"


def _branch(row: "Branch") -> str:
    job = row.job
    notes = [f"{row.completed:,} of {row.children:,} children completed"] if row.children else []
    if row.shown < row.children:
        notes.append(f"{row.shown} shown, all with `towpath jobs --parent {job.id}`")
    if job.status == "dlq" and job.last_error:
        notes.append(text.shorten(job.last_error, 80))
    return f"{job.id}  {job.type}  {job.status}  {'; '.join(notes)}".rstrip()
