"""Giving a command its Queue."""

import functools
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import towpath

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
    from towpath.api.queue import queue_without_app
    from towpath.cli import app as apps
    from towpath.model.options import given_only
    from towpath.storage.locate.location import EMBEDDED
    from towpath.storage.locate.url import parse_url
    from towpath.storage.schema.script import check_name

    if schema is not None:
        check_name(schema)
    if database_url is not None:
        if database_url.strip() != EMBEDDED:
            parse_url(database_url, "--database-url")
        # So that the app's other queues, and its child processes, agree.
        os.environ["TOWPATH_DATABASE_URL"] = database_url
    if app is not None:
        queue = apps.load(app)
    else:
        queue = click.get_current_context().find_object(towpath.Queue) or queue_without_app()
    if database_url is not None or schema is not None:
        _redirect(queue, **given_only({"url": database_url, "schema": schema}))
    return queue


def with_queue(*, installs: bool = False) -> Callable[[Callback], Callback]:
    """Passes the Queue as the first argument. Only a command that `installs` may put a schema in
    a database other than the embedded one.
    """

    def decorate(command: Callback) -> Callback:
        @click.option("--app", metavar="APP", help="Use this Queue's settings, as in app:queue.")
        @database_options
        def call(
            app: str | None, database_url: str | None, schema: str | None, **options: Any
        ) -> None:
            from towpath.api.core import core_of
            from towpath.cli import logs

            logs.show_warnings()
            with find_queue(app, database_url, schema) as queue:
                if not installs and not core_of(queue).settings.locate().embedded:
                    _redirect(queue, migrate=False)
                command(queue, **options)

        parameters = vars(call)["__click_params__"] + vars(command).get("__click_params__", [])
        functools.update_wrapper(call, command)
        vars(call)["__click_params__"] = parameters
        return call

    return decorate


def _redirect(queue: "Queue", **changes: Any) -> None:
    from dataclasses import replace

    from towpath.api.core import core_of

    core_of(queue).redirect(lambda settings: replace(settings, **changes))
