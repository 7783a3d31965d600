"""What every command shares: one clear error, and no traceback."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import click

from towpath.cli.text import escape_lines
from towpath.errors import TowpathError

# A URL in the wrong place on the command line would otherwise be repeated, password and all.
_PASSWORD = re.compile(r"(://[^\s:/]*:)\S*(?=@)|(password=)[^\s&]+")


def _safe(message: str) -> str:
    return escape_lines(_PASSWORD.sub(r"\1\2***", message))


@contextlib.contextmanager
def _clear_errors() -> Iterator[None]:
    try:
        yield
    except TowpathError as error:
        raise click.ClickException(_safe(str(error))) from None
    except click.ClickException as error:
        vars(error)["message"] = _safe(error.message)
        raise


def needs_extra(what: str, extra: str) -> click.ClickException:
    return click.ClickException(
        f"{what} needs the {extra} extra. Install it with: pip install 'towpath[{extra}]'"
    )


class Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _clear_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _clear_errors():
            return super().invoke(ctx)


class Group(Command, click.Group):
    """Lists its commands under headings."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._sections: dict[str, list[click.Command]] = {}

    def add_to_section(self, title: str, *commands: click.Command) -> None:
        self._sections.setdefault(title, []).extend(commands)
        for command in commands:
            self.add_command(command)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in self._sections.items():
            with formatter.section(title):
                formatter.write_dl(
                    [(f"{each.name:15}", each.get_short_help_str(80)) for each in commands]
                )
