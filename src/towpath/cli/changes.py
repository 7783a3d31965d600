"""Changing jobs, by their ids or by a filter."""

import sys
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

import click

from towpath.admin.actions import Outcome
from towpath.admin.tables import JOBS
from towpath.cli import output
from towpath.cli.command import Command
from towpath.cli.database import Callback, with_operator
from towpath.cli.filters import explain_no_match, filter_options, status_option, take_filter
from towpath.cli.values import AHEAD, JOB, given
from towpath.errors import JobNotFound, WrongStatus
from towpath.model import words

if TYPE_CHECKING:
    from rich.progress import Progress

    from towpath.admin.jobs import Selection, Verb
    from towpath.admin.operator import Operator
    from towpath.model.filters import JobFilter
    from towpath.model.keys import JobRef

_PREVIEWED = 10

OnOne = Callable[[int], Coroutine[Any, Any, Outcome]]


def _selection_options(command: Callback) -> Callback:
    ids = click.argument("ids", metavar="[ID]...", type=JOB, nargs=-1)
    dry_run = click.option("--dry-run", is_flag=True, help="Only say which jobs it would take.")
    yes = click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
    return ids(filter_options(dry_run(yes(output.json_option(command)))))


_everything = click.option("--all", "everything", is_flag=True, help="The whole DLQ.")
_family = click.option("--family", is_flag=True, help="With ids: their descendants too.")


@click.command(cls=Command)
@with_operator()
@_selection_options
@status_option
@_family
def cancel(op: "Operator", /, family: bool, **options: Any) -> None:
    """End waiting jobs, or interrupt running ones."""

    _change(op, "cancel", op.jobs.cancel, options, family=family)


@click.command(cls=Command)
@with_operator()
@_selection_options
@status_option
@click.option("--set-payload", metavar="JSON", help="The whole new payload.")
@click.option("--set-priority", type=int, help="Higher runs first.")
@click.option("--set-queue", metavar="NAME", help="Move them to this queue.")
@click.option("--set-run-at", type=AHEAD, help="Not before this, as in 2h, now or a time.")
def update(op: "Operator", /, **options: Any) -> None:
    """Change or move jobs that wait, or are in the DLQ.

    A filter takes those in the DLQ only with --status dlq or --error. Each keeps its id, its
    history and its place in its lane. With --app and ids, a new payload must fit the job's task.
    """
    from towpath.cli import payloads

    flags = {name: options.pop(name) for name in list(options) if name.startswith("set_")}
    changes = {name.removeprefix("set_"): value for name, value in given(**flags).items()}
    if not changes:
        raise click.UsageError("Give --set-payload, --set-priority, --set-queue or --set-run-at.")
    if "payload" in changes:
        changes["payload"] = payloads.from_argument(changes["payload"])

        if options["type"]:
            op.jobs.check_payload(options["type"], changes["payload"])
    op.jobs.check_changes(changes)
    _change(op, "update", lambda id: op.jobs.update(id, changes), options, changes)


@click.command(cls=Command)
@with_operator()
@_selection_options
@_everything
@_family
def replay(op: "Operator", /, family: bool, **options: Any) -> None:
    """Run jobs from the DLQ again."""
    _change(op, "replay", op.jobs.replay, options, family=family)


@click.command(cls=Command)
@with_operator()
@_selection_options
@_everything
def purge(op: "Operator", /, **options: Any) -> None:
    """Delete jobs by id, or those in the DLQ by a filter."""
    _change(op, "purge", op.jobs.purge, options)


@click.command(cls=Command)
@with_operator()
@_selection_options
@status_option
def erase(op: "Operator", /, **options: Any) -> None:
    """Cancel and delete jobs, with all that came of them.

    That is their descendants, reruns, undos, hooks and dedup keys. No hook or undo starts.
    """
    _change(op, "erase", op.jobs.erase, options)


@click.command(cls=Command)
@with_operator()
@click.argument("job", metavar="ID", type=JOB)
@click.option(
    "--from", "from_step", metavar="STEP", help="Keep what came before this step or wait."
)
@output.json_option
def rerun(op: "Operator", job: "JobRef", from_step: str | None, as_json: bool) -> None:
    """Run an ended job again, as a new job."""
    output.outcome(as_json, op.run(op.jobs.rerun(op.run(op.jobs.id_of(job)), from_step)))


@click.command("run-now", cls=Command)
@with_operator()
@click.argument("ids", metavar="ID...", type=JOB, nargs=-1, required=True)
@output.json_option
def run_now(op: "Operator", ids: "tuple[JobRef, ...]", as_json: bool) -> None:
    """Make delayed, deferred or retrying jobs due."""
    _on_each(op, ids, as_json, op.jobs.run_now)


def _on_each(op: "Operator", ids: "tuple[JobRef, ...]", as_json: bool, act: OnOne) -> None:
    """A job that is refused does not hold up the rest."""
    done: list[int] = []
    refused: list[dict[str, object]] = []
    for id in dict.fromkeys(ids):
        try:
            id = op.run(op.jobs.id_of(id))
            if (outcome := op.run(act(id))).refused:
                raise WrongStatus(outcome.sentence)
        except (JobNotFound, WrongStatus) as error:
            refused.append({"id": id, "error": str(error)})
            output.say(f"Error: {error}", err=True)
        else:
            done.append(id)
            if not as_json:
                output.outcome(False, outcome)
    if as_json:
        output.print_json({"count": len(done), "ids": done, "refused": refused})
    if refused:
        raise click.exceptions.Exit(1)


def _change(
    op: "Operator",
    action: "Verb",
    one: OnOne,
    options: dict[str, Any],
    changes: dict[str, Any] | None = None,
    family: bool = False,
) -> None:

    only, ids, as_json = take_filter(options), options["ids"], options["as_json"]
    if bool(ids) == bool(only or options.get("everything")):
        everything = ", or --all" if "everything" in options else ""
        raise click.UsageError(
            f"Give either jobs' ids, or a filter such as --queue, --type or --search{everything}."
        )
    if family and not ids:
        raise click.UsageError("--family goes with jobs' ids.")
    if not ids:
        _change_matches(op, action, only, changes, options["dry_run"], options["yes"], as_json)
    elif options["dry_run"]:
        _on_each(op, ids, as_json, lambda id: op.jobs.rehearse(action, id, family=family))
    elif family:
        _on_each(op, ids, as_json, lambda id: op.jobs.on_family(action, id))
    else:
        _on_each(op, ids, as_json, one)


def _change_matches(
    op: "Operator",
    action: "Verb",
    only: "JobFilter",
    changes: dict[str, Any] | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """It takes only the jobs that it counted, however long the answer is in coming."""
    with _progress() as progress:
        progress.add_task("Searching", total=None)
        selected = op.run(op.jobs.select(action, only))
        reached = op.run(op.jobs.reach(action, selected.ids))
    question = reached.question() + (" in the DLQ" if action in ("replay", "purge") else "")
    if action == "erase" and selected.ids:
        question += ", with any descendants, reruns, undos and hooks"
    would = f"This would {question[0].lower()}{question[1:]}. {reached.details()}".strip()
    if dry_run:
        output.report(as_json, {"count": len(selected.ids)}, would)
        if not as_json:
            _preview(op, selected)
    else:
        if selected.ids and not yes:
            if not (sys.stdin and sys.stdin.isatty()):
                raise click.ClickException(f"{would} To go ahead, add --yes.")
            click.confirm(f"{question}? {reached.details()}".strip(), abort=True, err=True)
        others = None if yes else len(reached.others)
        output.outcome(as_json, _carry_out(op, selected, changes, others))
    if action == "update" and "dlq" not in selected.only["statuses"] and "status" not in only:
        output.say("Jobs in the DLQ are left out. For those, add --status dlq.", err=True)
    if action == "purge" and only:
        output.say("With a filter, purge looks only in the DLQ. `cancel` ends the rest.", err=True)
    if not selected.ids:
        explain_no_match(only)


def _preview(op: "Operator", selected: "Selection") -> None:

    newest = list(selected.ids[: -_PREVIEWED - 1 : -1])
    if jobs := op.run(op.jobs.briefly(newest)):
        output.print_table(jobs, JOBS)
    if more := len(selected.ids) - len(newest):
        output.say(f"and {more:,} older")


def _carry_out(
    op: "Operator", selected: "Selection", changes: dict[str, Any] | None, others: int | None
) -> Outcome:
    with _progress() as progress:
        bar = progress.add_task(selected.action.capitalize(), total=len(selected.ids))
        work = op.jobs.change(selected, changes, lambda jobs: progress.advance(bar, jobs), others)
        try:
            return op.run(work)
        except KeyboardInterrupt:
            raise click.ClickException(
                f"Interrupted after {progress.tasks[0].completed:,.0f} of "
                f"{words.counted(len(selected.ids), 'job')}, and perhaps one batch more. What was "
                "done stays done."
            ) from None


def _progress() -> "Progress":
    from rich.progress import MofNCompleteColumn, Progress

    return Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=output.console(stderr=True),
        transient=True,
        disable=not sys.stderr.isatty(),
    )
