"""Keeps tests out of the real database, and each test's jobs from the next.

Django guards and rolls back only its own connections, and a Queue has others.
"""

import contextlib
import functools
import unittest
from typing import Any

from django.conf import settings
from django.core import mail
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from towpath import under_test

Address = tuple[object, ...]
ADDRESS_KEYS = ("HOST", "PORT", "NAME")

_real: dict[str, Address] = {}  # by alias, from before a test runner renames anything
_real_hosts: list[str] = []  # ALLOWED_HOSTS, to which a test runner adds one
_watched: set[str] = set()  # aliases of test databases that hold a queue
_used: set[str] = set()  # those that a Queue has been asked about since they were last emptied


def address(alias: str) -> Address:
    return tuple(connections.settings.get(alias, {}).get(key) for key in ADDRESS_KEYS)


def note_real_settings() -> None:
    if not _real:
        _real_hosts.extend(settings.ALLOWED_HOSTS)
    for alias in connections:
        # A test that changes INSTALLED_APPS has the app made ready again.
        _real.setdefault(alias, address(alias))


def _is_blocked() -> bool:
    """pytest-django swaps this method, from collection on, wherever a test may use no database."""
    return BaseDatabaseWrapper.ensure_connection.__module__.startswith("pytest_django")


def _in_tests() -> bool:
    """Between setup_test_environment() and its teardown, which add and remove `mail.outbox`. A
    staging site with the locmem backend has that too, so a second sign is needed.
    """
    return hasattr(mail, "outbox") and bool(under_test.current() or _has_test_host())


def _has_test_host() -> bool:
    """It looks beneath each override_settings too, since a test may replace ALLOWED_HOSTS."""
    layer: Any = settings
    while layer is not None:
        hosts = list(getattr(layer, "ALLOWED_HOSTS", ()))
        if hosts.count("testserver") > _real_hosts.count("testserver"):
            return True
        layer = getattr(layer, "default_settings", None)
    return False


def is_test_database(alias: str) -> bool:
    if not _in_tests() or alias not in _real:
        return False
    database = connections.settings[alias]
    return address(alias) != _real[alias] or database["TEST"]["NAME"] == database["NAME"]


def refusal(alias: str) -> str | None:
    """Why the queue may not use this database just now, if it may not."""
    if _is_blocked():
        return (
            "The queue is in the database, which this test may not use. Give the test the mark "
            '"django_db", or the fixture "db" or "transactional_db".'
        )
    if not _in_tests() or alias not in connections:
        return None
    # A test case wraps this method for each database that is not among its `databases`.
    if hasattr(connections[alias].cursor, "wrapped"):
        return (
            f"The queue is in the database {alias!r}, which this test may not use. Make it a "
            f"TestCase or a TransactionTestCase, with {alias!r} among its `databases`."
        )
    if not is_test_database(alias):
        return (
            f"Tests are running, but DATABASES[{alias!r}] is not a test database, so the queue "
            f"stays out of it. Use the queue inside a TestCase whose `databases` has {alias!r}, "
            "with towpath's app in INSTALLED_APPS. If this database is meant for tests, give its "
            'name as ["TEST"]["NAME"] too.'
        )
    return None


def note_use(alias: str) -> None:
    if is_test_database(alias):
        watch(alias)
        _used.add(alias)


def watch(alias: str) -> None:
    _watched.add(alias)
    _empty_after_each_test()


@functools.cache
def _empty_after_each_test() -> None:
    """Django has no signal for the end of a test: a TestCase sends none, and a flush none with
    `serialized_rollback` or `available_apps`. So this wraps two public methods that end after the
    rollback or the flush: calling a test, and its class's cleanups. pytest-django makes a class for
    each test function, and calls only the second.
    """
    from django.test import SimpleTestCase, TestCase, TransactionTestCase

    patched: Any = SimpleTestCase
    run, clean_up = SimpleTestCase.__call__, vars(unittest.TestCase)["doClassCleanups"].__func__

    def empty_after(kind: type[SimpleTestCase]) -> None:
        commits = issubclass(kind, TransactionTestCase) and not issubclass(kind, TestCase)
        for alias in list(_watched if commits else _used):
            if alias in kind.databases and is_test_database(alias):
                _used.discard(alias)
                # A new one, since a TestCase's own is in a transaction that will be rolled back.
                with contextlib.closing(connections.create_connection(alias)) as connection:
                    empty(connection)

    def run_and_empty(test: SimpleTestCase, result: Any = None) -> None:
        run(test, result)
        empty_after(type(test))

    def clean_up_and_empty(kind: type[SimpleTestCase]) -> None:
        clean_up(kind)
        empty_after(kind)

    patched.__call__, patched.doClassCleanups = run_and_empty, classmethod(clean_up_and_empty)


def empty(connection: BaseDatabaseWrapper) -> None:
    from towpath.testing.database import EMPTY

    with connection.cursor() as cursor:
        cursor.execute(EMPTY)
