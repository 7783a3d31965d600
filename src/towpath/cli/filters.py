"""The flags of the one filter, which every command that lists or changes many jobs takes."""

from typing import TYPE_CHECKING, Any

import click

from towpath.cli import output
from towpath.cli.database import Callback
from towpath.cli.values import AGO, JOB_ID

if TYPE_CHECKING:
    from towpath.model.filters import JobFilter

_STATUSES = ("pending", "processing", "retrying", "completed", "dlq", "cancelled")

status_option = click.option(
    "--status", type=click.Choice(_STATUSES), help="Only with this status."
)

_OPTIONS = [
    click.option("-q", "--queue", metavar="NAME", help="Only of this queue."),
    click.option("--type", metavar="TYPE", help="Only of this type."),
    click.option("--lane", metavar="KEY", help="Only of this lane."),
    click.option("--search", metavar="TEXT", help="With this in the payload, lane or error."),
    click.option(
        "--payload",
        metavar="FIELD=VALUE",
        multiple=True,
        help="With this in the payload, as in order_id=1234 or user.name=Ada. Repeat it for more.",
    ),
    click.option(
        "--header",
        "headers",
        metavar="NAME=VALUE",
        multiple=True,
        help="With this header, as in customer=7. Repeat it for more.",
    ),
    click.option("--error", help="In the DLQ with this exception's name, or this first line."),
    click.option("--parent", type=JOB_ID, metavar="ID", help="Only the children of this job."),
    click.option("--worker", type=int, metavar="ID", help="Only those that it runs or has run."),
    click.option("--dedup", metavar="KEY", help="Only with this dedup key."),
    click.option("--since", type=AGO, help="Enqueued since then, as in 2h or 2030-01-31T09:00Z."),
    click.option("--until", type=AGO, help="Enqueued before then."),
]


def filter_options(command: Callback) -> Callback:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def take_filter(options: dict[str, Any]) -> "JobFilter":
    """Removes the filter's flags from `options`, and returns those that were given."""
    from towpath.model import filters

    pairs, headers = options.pop("payload"), options.pop("headers")
    only: Any = {name: options.pop(name, None) for name in filters.FIELDS}
    only["payload"] = filters.read_fields(pairs) if pairs else None
    only["headers"] = filters.read_headers(headers) if headers else None
    only = {name: value for name, value in only.items() if value is not None}
    filters.stored(only)
    checked: JobFilter = only
    return checked


def explain_no_match(only: "JobFilter") -> None:
    from towpath.model import filters

    if advice := filters.why_none(only, search="--search"):
        output.say(advice, err=True)
