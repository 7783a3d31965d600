"""Makes a command of each view and each action."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from towpath.admin import params
from towpath.admin.actions import Action, NothingGiven
from towpath.admin.params import Param
from towpath.admin.views import Ask, View
from towpath.cli import output
from towpath.cli.command import Command
from towpath.cli.database import Callback, with_operator
from towpath.cli.paging import Listing, paging_options
from towpath.cli.values import click_type, given

if TYPE_CHECKING:
    from towpath.admin.operator import Operator


def listing_command(view: View) -> click.Command:
    def show(op: "Operator", /, **options: Any) -> None:
        only = given(**{param.name: options.pop(param.name) for param in view.params})
        empty = f"No {view.name} match." if only else f"{view.empty}. {view.advice}"

        def fetch(limit: int, after: str | None) -> Any:
            return view.fetch(op, Ask(limit, after, quick=False), **only)

        if view.paged:
            Listing(**options).show(op, fetch, view.table, empty)
        else:
            found = list(op.run(op.fill(fetch)))
            output.listing(options["as_json"], {"items": found}, found, view.table, empty)

    callback = paging_options(show) if view.paged else output.json_option(show)
    return _command(view.name, view.summary, view.params, callback)


def action_command(action: Action) -> click.Command:
    def act(op: "Operator", /, as_json: bool, **options: Any) -> None:
        try:
            outcome = op.run(action.run(op, **given(**options)))
        except NothingGiven as error:
            raise click.UsageError(f"Give {' or '.join(map(_flag, error.names))}.") from None
        output.outcome(as_json, outcome)

    return _command(action.name, action.help, action.params, output.json_option(act))


def _command(
    name: str, help: str, parameters: Sequence[Param], callback: Callback
) -> click.Command:
    for param in reversed(parameters):
        callback = _declare(param)(callback)
    return click.command(name, cls=Command, help=help)(with_operator()(callback))


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _declare(param: Param) -> Any:
    flag = _flag(param.name)
    if param.kind is params.SWITCH:
        return click.option(f"{flag}/--no-{flag[2:]}", help=param.help)
    shared: Any = {"type": param.kind and click_type(param.kind), "metavar": param.metavar}
    if param.choices:
        shared["type"] = click.Choice(param.choices)
    if param.positional:
        count = -1 if param.many else 1
        return click.argument(param.name, required=param.required, nargs=count, **shared)
    short = ["-q"] if param.name == "queue" else []
    return click.option(*short, flag, help=param.help, multiple=param.many, **shared)
