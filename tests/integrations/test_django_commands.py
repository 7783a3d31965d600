"""manage.py and the settings."""

import io
import json
import os
from importlib import import_module

import pytest
from django.core import checks, mail
from django.core.exceptions import ImproperlyConfigured
from django.core.management import CommandError, call_command
from django.test import override_settings
from django.test.utils import setup_test_environment, teardown_test_environment
from psycopg.conninfo import conninfo_to_dict

from towpath import Ordering, Queue, SchemaError
from towpath.api.core import core_of
from towpath.integrations.django import get_queue, using

from tests.integrations.django_project import fixtures
from tests.integrations.django_project.fixtures import BACKEND, SETTINGS, job_of, point_at, work
from tests.integrations.django_project.framework import (
    PACKAGE,
)
from tests.support import PATIENCE

tasks, heard = fixtures.tasks, fixtures.heard


def test_migrate_installs_the_schema_and_later_brings_it_up_to_date(tasks, empty_url):
    def migrate():
        call_command("migrate", stdout=(output := io.StringIO()))
        return "towpath's schema" in output.getvalue()

    point_at(empty_url)
    with pytest.raises(SchemaError, match=r"manage\.py migrate"):
        tasks.add.enqueue(1)
    assert migrate()
    result = tasks.add.enqueue(1)
    assert not migrate()
    tasks.query("UPDATE towpath.schema_version SET checksum = 'of an older release' RETURNING 1")
    assert migrate()
    assert work(result).return_value == 1


def test_a_flush_removes_jobs_only_in_tests(tasks, monkeypatch):
    monkeypatch.setattr("towpath.under_test.current", lambda: None)  # as on a staging site
    call_command("migrate", verbosity=0)
    using(tasks.add, ordering=Ordering("a"), dedup="a").enqueue(1)
    mail.outbox = []  # as with the locmem backend
    call_command("flush", interactive=False)
    assert tasks.queue.sync.stats().pending == 1
    setup_test_environment()
    try:
        call_command("migrate", verbosity=0)
        assert tasks.queue.sync.stats().pending == 1
        with override_settings(ALLOWED_HOSTS=["example.com"]):  # it is a test all the same
            call_command("flush", interactive=False)
        assert tasks.queue.sync.stats().pending == 0
    finally:
        teardown_test_environment()
    assert work(using(tasks.add, ordering=Ordering("a"), dedup="a").enqueue(2)).return_value == 2


def test_the_worker_command_finds_and_runs_every_kind_of_task(tasks, url, processes):
    results = [
        tasks.in_child.enqueue(),
        tasks.declared_elsewhere.using(backend="default").enqueue(),
    ]
    added = [tasks.queue.sync.enqueue(type) for type in ("native", "native-in-child")]
    worker = processes.start(
        *("-m", "django", "towpath", "worker", "--burst", "--settings", SETTINGS),
        env={"DJANGO_SETTINGS_MODULE": "replaced by the option"},
    )
    assert worker.wait(PATIENCE) == 0
    name = conninfo_to_dict(url)["dbname"]
    (pid, *seen), elsewhere = (job_of(result).result for result in results)
    assert pid not in (os.getpid(), worker.pid)
    assert (seen, elsewhere) == ([1, name], "ran")
    with Queue(url) as queue:
        assert [queue.sync.get_job(each.id).result for each in added] == [name, name]


def test_the_other_commands_use_the_projects_database(tasks):
    result = tasks.add.enqueue(1)
    call_command("towpath", "cancel", result.id, stdout=io.StringIO())
    call_command("towpath", "job", result.id, "--json", stdout=(output := io.StringIO()))
    assert json.loads(output.getvalue())["status"] == "cancelled"
    with pytest.raises(CommandError, match="no entry 'immediate'"):
        call_command("towpath", "--backend", "immediate", "stats")


def test_wrong_settings_are_reported(tasks):
    import_module(f"{PACKAGE}.checks")  # as the backport does once it is in INSTALLED_APPS

    def with_options(**options):
        return override_settings(TASKS={"default": {"BACKEND": BACKEND, "OPTIONS": options}})

    assert checks.run_checks() == []
    with with_options(database="nowhere"), override_settings(INSTALLED_APPS=[]):
        assert [found.id for found in checks.run_checks()] == ["towpath.E001", "towpath.E002"]
    for wrong in ({"databse": "default"}, {"imports": "shop.mail"}, {"pool_size": 0}):
        with with_options(**wrong), pytest.raises(ImproperlyConfigured, match=next(iter(wrong))):
            get_queue()


def test_towpath_is_the_base_of_each_backends_options_and_serves_without_one(tasks):
    backend = {"default": {"BACKEND": BACKEND, "OPTIONS": {"schema": "own"}}}
    with override_settings(TOWPATH={"schema": "shared", "pool_size": 2}):
        with override_settings(TASKS=backend):
            assert (
                core_of(get_queue()).settings.schema,
                core_of(get_queue()).settings.pool_size,
            ) == ("own", 2)
        with override_settings(TASKS={}):
            assert core_of(get_queue()).settings.schema == "shared"
            assert get_queue() is get_queue()
    with override_settings(TASKS={}):
        with override_settings(TOWPATH={"database": "nowhere"}):
            assert [found.id for found in checks.run_checks()] == ["towpath.E002"]
        for wrong in ({"databse": "default"}, {"pool_size": 0}, {"defaults": {}}, "jobs"):
            with (
                override_settings(TOWPATH=wrong),
                pytest.raises(ImproperlyConfigured, match="In TOWPATH"),
            ):
                get_queue()
