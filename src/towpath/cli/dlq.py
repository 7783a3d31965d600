"""Looking at the dead letter queue."""

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from towpath.admin.tables import DLQ, DLQ_GROUPS
from towpath.cli import output
from towpath.cli.command import Command
from towpath.cli.database import with_operator
from towpath.cli.filters import explain_no_match, filter_options, take_filter
from towpath.cli.paging import Listing, paging_options

if TYPE_CHECKING:
    from towpath.admin.operator import Operator
    from towpath.model.filters import JobFilter

_GROUPED = 50_000


@click.command(cls=Command)
@with_operator()
@filter_options
@click.option("--groups", is_flag=True, help="Count them by queue, type and error instead.")
@paging_options
def dlq(op: "Operator", /, groups: bool, **options: Any) -> None:
    """List the dead letter queue, newest first."""
    only = take_filter(options)
    listing = Listing(**options)
    empty = "The DLQ has no such jobs." if only else "The DLQ is empty."
    if groups:
        _show_groups(op, listing, empty, only)
        return
    narrowed: Any = only  # it has no status, since this command has no such flag
    if not listing.show(op, partial(op.queue.get_dlq, **narrowed), DLQ, empty):
        explain_no_match(only)


def _show_groups(op: "Operator", listing: Listing, empty: str, only: "JobFilter") -> None:

    if listing.after or only.keys() - {"queue"}:
        raise click.UsageError("--groups takes no filter but --queue, and no --after.")
    limit = _GROUPED if listing.everything else min(listing.limit, _GROUPED)
    found = op.run(op.dlq_groups(only.get("queue"), _GROUPED, limit + 1))
    groups, more = found[:limit], len(found) > limit
    output.listing(listing.as_json, {"items": groups, "more": more}, groups, DLQ_GROUPS, empty)
    if more and not listing.as_json:
        output.say("For the smaller groups too, add --all", err=True)
    if op.queue.sync.stats().dlq > _GROUPED:
        output.say(f"Only the newest {_GROUPED:,} jobs of the DLQ are counted.", err=True)
