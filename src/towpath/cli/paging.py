"""What the listing commands share."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import click

from towpath.admin.tables import Table
from towpath.cli import output
from towpath.cli.database import Callback

if TYPE_CHECKING:
    from towpath.admin.operator import Operator
    from towpath.model.records import Page

T = TypeVar("T")


def paging_options(command: Callback) -> Callback:
    limit = click.option("-n", "--limit", type=click.IntRange(1), default=50, help="Default: 50.")
    after = click.option("--after", metavar="NEXT", help="Go on from an earlier page.")
    everything = click.option("--all", "everything", is_flag=True, help="List every page.")
    return limit(after(everything(output.json_option(command))))


class Listing(NamedTuple):
    """The values of `paging_options`."""

    limit: int
    after: str | None
    everything: bool
    as_json: bool

    def show(
        self,
        op: "Operator",
        listing: "Callable[[int, str | None], Awaitable[Page[T]]]",
        table: Table[Any],
        empty: str,
    ) -> bool:
        """Returns whether there was anything to show."""
        page = op.run(op.fill(listing, None if self.everything else self.limit, self.after))
        output.listing(self.as_json, {"items": list(page), "next": page.next}, page, table, empty)
        if page.next and not self.as_json:
            output.say(f"For more, add --all, or --after {page.next}", err=True)
        return bool(page)
