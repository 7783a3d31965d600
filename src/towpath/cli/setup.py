"""Setting up and looking after an installation."""

import contextlib
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from towpath.cli import output, text
from towpath.cli.command import Command, needs_extra
from towpath.cli.database import with_operator

if TYPE_CHECKING:
    from towpath.admin.operator import Operator


@click.command(cls=Command)
@with_operator(installs=True)
@click.option("--sql", is_flag=True, help="Print the SQL instead, without connecting.")
@click.option(
    "--from-version",
    type=click.IntRange(0),
    help="For --sql: the version that is installed. Default: 0, which is none.",
)
@output.json_option
def migrate(op: "Operator", sql: bool, from_version: int | None, as_json: bool) -> None:
    """Install or upgrade the schema."""
    from towpath.admin import database

    if from_version is not None and (not sql or from_version > database.VERSION):
        raise click.UsageError(
            f"--from-version goes with --sql, and is at most {database.VERSION}."
        )
    if not sql:
        output.outcome(as_json, database.migrate(op.queue))
    elif as_json:
        output.print_json(database.migration(op.queue, from_version or 0))
    else:
        click.echo(database.migration(op.queue, from_version or 0)["sql"], nl=False)


@click.command(cls=Command)
@with_operator()
@output.json_option
def reseal(op: "Operator", as_json: bool) -> None:
    """Rewrite all that is stored under the newest key.

    It takes the cipher from --app, and fails if anything could not be opened.
    """
    counts = op.queue.sync.reseal()
    rest = f"{counts.unopened:,} could not be opened: a key is missing from the cipher."
    said = f"Resealed {counts.resealed:,}. {rest if counts.unopened else 'Older keys can go.'}"
    output.report(as_json, counts, said)
    if counts.unopened:
        raise click.exceptions.Exit(1)


@click.command(cls=Command)
@with_operator()
@click.option(
    "--check/--no-check",
    default=True,
    help="Also verify the stored invariants (default), which reads every job.",
)
@output.json_option
def doctor(op: "Operator", check: bool, as_json: bool) -> None:
    """Look for design mistakes and damage.

    It prints nothing for a healthy queue, and exits with 1 if it finds anything.
    """
    findings = op.queue.sync.doctor(check=check)
    if as_json:
        output.print_json(findings)
    for place, finding in enumerate(() if as_json else findings):
        code = click.style(finding.code, fg="yellow", bold=True)
        if place:
            click.echo()
        click.echo(f"{code}: {text.escape(finding.message)}")
        output.say(f"  Remedy: {finding.remedy}")
    if findings:
        raise click.exceptions.Exit(1)


def _need_dashboard(what: str) -> None:
    if not all(map(find_spec, ("itsdangerous", "jinja2", "starlette", "uvicorn"))):
        raise needs_extra(what, "dashboard")


_port = click.option(
    "--port", type=click.IntRange(0, 65535), default=8765, help="Default: 8765. 0 takes a free one."
)


@click.command(cls=Command)
@with_operator()
@click.option("--host", default="127.0.0.1", help="Default: 127.0.0.1. Others need a token.")
@_port
@click.option(
    "--token",
    envvar="TOWPATH_DASHBOARD_TOKEN",
    help="What a visitor must give. Better set as TOWPATH_DASHBOARD_TOKEN, which ps does not show.",
)
@click.option("--read-only", is_flag=True, help="Allow no changes.")
def dashboard(op: "Operator", host: str, port: int, token: str | None, read_only: bool) -> None:
    """Serve the dashboard."""
    _need_dashboard("The dashboard")
    from towpath.cli import logs
    from towpath.dashboard.server import serve

    logs.configure(None, None)
    with contextlib.suppress(KeyboardInterrupt):
        serve(op.queue, host=host, port=port, token=token, read_only=read_only)


@click.command(cls=Command)
@click.option("--dashboard", is_flag=True, help="Serve the dashboard over a busy queue instead.")
@_port
@click.option("--fast", is_flag=True, help="Leave no time to read along.")
def demo(dashboard: bool, port: int, fast: bool) -> None:
    """Watch real workers on a throwaway database."""
    if dashboard:
        _need_dashboard("--dashboard")
        from towpath.demo import showcase

        showcase.run(port)
    else:
        from towpath.demo import tour

        tour.run(pace=0.1 if fast else 1)


@click.command(cls=Command)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print a script that completes commands in your shell.

    \b
    bash:  eval "$(towpath completion bash)"
    zsh:   eval "$(towpath completion zsh)"
    fish:  towpath completion fish | source
    """
    from click.shell_completion import get_completion_class

    completer = get_completion_class(shell)
    assert completer
    main = click.get_current_context().find_root().command
    click.echo(completer(main, {}, "towpath", "_TOWPATH_COMPLETE").source())
