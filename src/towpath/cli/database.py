"""Giving a command its Queue."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import towpath
from towpath.cli import app as apps

if TYPE_CHECKING:
    from towpath.api.queue import Queue

Callback = Callable[..., None]


def database_options(command: Callback) -> Callback:
    url = click.option(
        "--database-url",
        metavar="URL",
        help="The database, or `embedded`. Default: TOWPATH_DATABASE_URL, DATABASE_URL or PG*.",
    )
    schema = click.option("--schema", metavar="NAME", help="Its schema. Default: towpath.")
    return url(schema(command))


def find_queue(app: str | None, database_url: str | None, schema: str | None) -> "Queue":
    """The app's Queue, or the one that another program passed as click's `obj`, or a new one."""
    from towpath.admin import database

    database.use_flags(database_url, schema)
    if app is not None:
        queue = apps.load(app)
    else:
        passed = click.get_current_context().find_object(towpath.Queue)
        queue = passed or database.queue_without_app()
    database.direct(queue, database_url, schema)
    return queue


def with_operator(*, installs: bool = False) -> Callable[[Callback], Callback]:
    """Passes an Operator as the first argument. Only a command that `installs` may put a schema in
    a database other than the embedded one.
    """

    def decorate(command: Callback) -> Callback:
        @click.option("--app", metavar="APP", help="Use this Queue's settings, as in app:queue.")
        @database_options
        def call(
            app: str | None, database_url: str | None, schema: str | None, **options: Any
        ) -> None:
            from towpath.admin import database
            from towpath.admin.operator import Operator
            from towpath.cli import logs

            logs.show_warnings()
            with find_queue(app, database_url, schema) as queue:
                if not installs:
                    database.forbid_installing(queue)
                command(Operator(queue), **options)

        parameters = vars(call)["__click_params__"] + vars(command).get("__click_params__", [])
        functools.update_wrapper(call, command)
        vars(call)["__click_params__"] = parameters
        return call

    return decorate
