"""Counting jobs by status, once or continually."""

import contextlib
import sys
import time
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import click

from towpath.admin import cells
from towpath.admin.tables import Column, Table
from towpath.cli import output, text
from towpath.cli.command import Command
from towpath.cli.database import with_operator
from towpath.cli.values import DURATION
from towpath.errors import DatabaseUnavailable
from towpath.model import checks

if TYPE_CHECKING:
    from towpath.admin.operator import Operator
    from towpath.model.records import Stats

_QUEUES_SHOWN = 100

_STATS: "Table[tuple[str, Stats]]" = Table(
    "queue",
    lambda row: [row[0]],
    [
        Column("Queue", lambda row: row[0]),
        Column("Pending", lambda row: row[1].pending, "number"),
        Column("Runnable", lambda row: row[1].runnable, "number"),
        Column("Processing", lambda row: row[1].processing, "number"),
        Column("Retrying", lambda row: row[1].failed, "number"),
        Column("Completed", lambda row: row[1].completed, "number"),
        Column("DLQ", lambda row: row[1].dlq, "number"),
        Column("Cancelled", lambda row: row[1].cancelled, "number"),
        Column("Oldest wait", lambda row: cells.wait(row[1].oldest_wait)),
    ],
)


@click.command(cls=Command)
@with_operator()
@click.option("-q", "--queue", metavar="NAME", help="Only of this queue.")
@click.option("--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
@click.option("--interval", type=DURATION, default=2, help="For --watch. Default: 2s.")
@output.json_option
def stats(op: "Operator", queue: str | None, watch: bool, interval: float, as_json: bool) -> None:
    """Count jobs by status."""

    checks.duration("--interval", interval, 0.1)
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(op, queue, interval, as_json)
    else:
        _print_stats(op, queue, as_json)


def _stats_rows(op: "Operator", queue: str | None) -> "list[tuple[str, Stats]]":
    if queue is not None:
        return [(queue, op.queue.sync.stats(queue))]
    queues = op.queue.sync.get_queues(_QUEUES_SHOWN)
    rows = [(f"{it.name} (paused)" if it.paused else it.name, it.stats) for it in queues]
    total = "(all, with those not shown)" if queues.next else "(all)"
    return rows if len(rows) == 1 else [*rows, (total, op.queue.sync.stats())]


def _print_stats(op: "Operator", queue: str | None, as_json: bool) -> None:
    if as_json:
        output.print_json(op.queue.sync.stats(queue))
    else:
        output.print_table(_stats_rows(op, queue), _STATS)


def _watch(op: "Operator", queue: str | None, interval: float, as_json: bool) -> None:
    from rich.console import Group
    from rich.live import Live

    op.queue.sync.stats(queue)  # a database that was never there is an error, not an outage
    redraws = sys.stdout.isatty() and not as_json
    live = Live(console=output.console(), auto_refresh=False)
    with live if redraws else contextlib.nullcontext():
        while True:
            now = text.instant(datetime.now(UTC))
            try:
                if redraws:
                    table = output.table(_stats_rows(op, queue), _STATS)
                    live.update(Group(now, table), refresh=True)
                else:
                    if not as_json:
                        output.say(now)
                    _print_stats(op, queue, as_json)
            except DatabaseUnavailable as error:
                if redraws:
                    live.update(Group(now, text.escape(str(error))), refresh=True)
                else:
                    output.say(str(error), err=True)
            time.sleep(interval)
