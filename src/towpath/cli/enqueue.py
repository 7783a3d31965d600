"""Adding one job, or a file of them."""

import functools
from typing import TYPE_CHECKING, Any, BinaryIO

import click

import towpath
from towpath.cli import output
from towpath.cli.command import Command
from towpath.cli.database import with_operator
from towpath.cli.values import DURATION, HEADER, INSTANT, JOB_ID, RATE, given

if TYPE_CHECKING:
    from towpath.admin.operator import Operator


@click.command(cls=Command)
@with_operator(installs=True)
@click.argument("type")
@click.argument("payload", required=False)
@click.option(
    "--file",
    type=click.File("rb"),
    help="A job for each payload in this JSON Lines file or JSON array; - is standard input.",
)
@click.option("-q", "--queue", metavar="NAME", help="Default: default.")
@click.option("--priority", type=int, help="Higher runs first. Default: 0.")
@click.option("--delay", type=DURATION, help="Not before this long from now.")
@click.option("--run-at", type=INSTANT, help="Not before this, as in 2030-01-31T09:00:00Z.")
@click.option("--expires", type=DURATION, help="Cancel it if it has not started by then.")
@click.option(
    "--after", type=JOB_ID, metavar="ID", multiple=True, help="Once that job has completed."
)
@click.option("--allow-failures", is_flag=True, help="With --after: however they end.")
@click.option("--on-failure", metavar="TYPE", help="Enqueue this if it ends without completing.")
@click.option(
    "--on-crash",
    type=click.Choice(["retry", "dlq"]),
    help="After a run that is lost, times out or is cut off. Default: the task's, or retry.",
)
@click.option("--max-attempts", type=int, help="Runs in all. Default: the task's, or 3.")
@click.option("--timeout", type=DURATION, help="For each run.")
@click.option("--lease-duration", type=DURATION, help="Default: the worker's.")
@click.option("--header", "headers", type=HEADER, multiple=True, help="Repeat it for more.")
@click.option("--lane", "--ordering", "lane", metavar="KEY", help="The lane to put it in.")
@click.option("--concurrency", type=int, help="The lane's cap. Default: 1.")
@click.option("--strict/--no-strict", default=True, help="Keep the slot while not due (default).")
@click.option("--rate", type=RATE, help="The lane's rate, as in 10/s or 100/5m.")
@click.option("--on-dlq", type=click.Choice(["continue", "pause"]), help="What the lane does then.")
@click.option("--dedup", metavar="KEY", help="Add no job if one has this key.")
@click.option(
    "--dedup-mode",
    "mode",
    type=click.Choice(["unfinished", "retained", "throttle", "debounce"]),
    help="Default: unfinished.",
)
@click.option("--window", type=DURATION, help="Of a throttle or a debounce.")
@click.option("--max-wait", type=DURATION, help="Of a debounce.")
@output.json_option
def enqueue(
    op: "Operator",
    type: str,
    payload: str | None,
    file: BinaryIO | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Add a job, or one for each record of a file.

    PAYLOAD is JSON, as in '{"to": "a@example.com"}'. A file is enqueued whole or not at all.
    With --app, the defaults of the type's handler apply, and a task's arguments are checked.
    """
    from towpath.cli import payloads

    options = _job_options(given(**flags))
    job = towpath.NewJob(
        type, None if payload is None else payloads.from_argument(payload), **options
    )
    check = functools.partial(op.jobs.check_payload, job.type)
    if file is None:
        check(job.payload)
        (added,) = op.queue.sync.enqueue_many([job])
        fate = (
            "Enqueued job {}." if added.created else "Job {} has this dedup key. Nothing was added."
        )
        if not added.created and flags["mode"] == "debounce":
            fate = "Job {} has this dedup key. It takes this payload, and its window starts again."
        output.report(as_json, added, fate.format(added.id))
        return
    if payload is not None:
        raise click.UsageError("Give PAYLOAD or --file, not both.")
    if job.dedup:
        raise click.UsageError(
            "With --dedup, a file's records would all be duplicates of its first."
        )
    from towpath.cli.bulk import enqueue_file

    enqueue_file(op.queue, file, job, check, as_json)


def _job_options(flags: dict[str, Any]) -> dict[str, Any]:
    def take(key: str, *details: str) -> dict[str, Any] | None:
        taken = {name: flags.pop(name) for name in details if name in flags}
        if key in flags:
            return {"key": flags.pop(key), **taken}
        if taken:
            flag = next(iter(taken)).replace("_", "-").replace("mode", "dedup-mode")
            raise click.UsageError(f"--{flag} needs --{key}.")
        return None

    if lane := take("lane", "concurrency", "strict", "rate", "on_dlq"):
        flags["ordering"] = towpath.Ordering(**lane)
    if dedup := take("dedup", "mode", "window", "max_wait"):
        flags["dedup"] = towpath.Dedup(**dedup)
    if "headers" in flags:
        flags["headers"] = dict(flags["headers"])
    return flags
