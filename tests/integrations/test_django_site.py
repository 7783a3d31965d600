"""A Django site that uses no tasks framework, driven by the commands that its team would type."""

import re

import pytest
from psycopg.conninfo import conninfo_to_dict

from towpath import Queue

from tests.support import PATIENCE, ROOT


@pytest.fixture
def python(empty_url, processes):
    def run(*arguments, status=0):
        env = {"PROJECT_DATABASE_URL": empty_url, "DJANGO_SETTINGS_MODULE": "django_site.settings"}
        process = processes.start(*arguments, env=env, cwd=ROOT / "tests" / "integrations")
        assert process.wait(PATIENCE * 2) == status
        return process.output()

    return run


@pytest.fixture
def real(empty_url):
    """The site's real queue, with a job in it that its tests must neither add to nor remove."""
    with Queue(empty_url, schema="jobs") as queue:
        added = queue.sync.enqueue("a customer's")
        yield
        assert [(job.id, job.status) for job in queue.sync.get_jobs()] == [(added.id, "pending")]


def test_migrate_and_a_worker_need_only_the_app(python, empty_url):
    assert 'schema "jobs"' in python("-m", "django", "migrate")
    with Queue(empty_url, schema="jobs", migrate=False) as queue:
        added = [
            queue.sync.enqueue(f"django_site.tasks.{name}", {})
            for name in ("which_database", "in_child")
        ]
        python("-m", "django", "towpath", "worker", "--burst")
        in_thread, (_, in_child) = (queue.sync.get_job(each.id).result for each in added)
    assert in_thread == in_child == conninfo_to_dict(empty_url)["dbname"]


def test_tests_are_isolated_under_djangos_runner(python, real):
    assert "Ran 17 tests" in python("-m", "django", "test", "--noinput", "django_site.suite")


def test_tests_are_isolated_under_pytest_django(python, real):
    alone = ("-c", "/dev/null", "--noconftest", "--rootdir", ".", "-p", "no:cacheprovider")
    chosen = ("django_site/suite.py", "-k", "not Dashboard and not child")
    assert re.search(r"\b15 passed", python("-m", "pytest", *alone, *chosen))


def test_jobs_join_blocks_and_drain_in_a_test_case(python, real):
    assert "Ran 7 tests" in python(
        "-m", "django", "test", "--noinput", "django_site.in_transaction"
    )
