"""Tables for people and JSON for scripts. Every value is escaped here, and none is markup."""

import json
import sys
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

import click

from towpath.admin.actions import Outcome
from towpath.admin.cells import Count, Folded, Slots, Text
from towpath.admin.tables import Table
from towpath.cli import text

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table as Drawn


_LONGEST_CELL = 100  # of an error or a value
_COLOURS = {"completed": "green", "processing": "cyan", "retrying": "yellow", "dlq": "red"}

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts.")


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    # In a pipe a row stays one line, for grep.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 100_000
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def say(line: str, *, err: bool = False) -> None:
    click.echo(text.escape(line), err=err)


def print_json(value: object) -> None:
    import msgspec

    click.echo(json.dumps(msgspec.to_builtins(value)))


def report(as_json: bool, value: object, line: str) -> None:
    if as_json:
        print_json(value)
    else:
        say(line)


def outcome(as_json: bool, result: Outcome) -> None:
    report(as_json, result.value, result.sentence)
    if result.doubt:
        say(result.doubt, err=True)


def listing(
    as_json: bool, value: object, items: Sequence[Any], shape: Table[Any], empty: str
) -> None:
    if as_json:
        print_json(value)
    elif items:
        print_table(items, shape)
    else:
        say(empty)


def cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case datetime():
            return text.instant(value)
        case list():
            return " ".join(f"({cell(it)})" if _is_badge(it) else cell(it) for it in value)
        case Text(long, "error" | "code"):
            value = text.shorten(long.partition("\n")[0], _LONGEST_CELL) or "-"
        case Text(short) | Folded(short):
            value = short
        case Count(number, more=more):
            value = f"{number}+" if more else number
        case Slots(running, deferred, cap):
            value = f"{running + deferred:.15g} of {cap}"
    return text.escape(str(value))


def table(items: Sequence[Any], shape: Table[Any]) -> "Drawn":
    import rich.table
    import rich.text

    columns = [column for column in shape.columns if not column.wide]
    drawn = rich.table.Table(box=None, pad_edge=False, header_style="bold")
    for column in columns:
        is_number = column.layout == "number"
        # Ids and keys get copied into other commands, so they fold rather than being cut.
        drawn.add_column(
            column.title.lower(),
            justify="right" if is_number else "left",
            no_wrap=is_number or column.title == "Id",
            overflow="fold",
        )
    for row in shape.rows_of(items):
        values = [column.cell(row) for column in columns]
        drawn.add_row(*(rich.text.Text(cell(value), _colour(value)) for value in values))
    return drawn


def _is_badge(value: object) -> bool:
    return isinstance(value, Text) and value.style == "badge"


def _colour(value: object) -> str:
    return _COLOURS.get(cell(value), "") if _is_badge(value) else ""


def print_table(items: Sequence[Any], shape: Table[Any]) -> None:
    screen = console()
    with screen.capture() as drawn:
        screen.print(table(items, shape))
    click.echo("\n".join(line.rstrip() for line in drawn.get().rstrip("\n").split("\n")))


def print_fields(fields: Iterable[tuple[str, Any]]) -> None:
    shown = [(name, value) for name, value in fields if value is not None]
    width = max(len(name) for name, _ in shown)
    for name, value in shown:
        click.echo(f"{click.style(name.ljust(width), bold=True)}  {cell(value)}")
