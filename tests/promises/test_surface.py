"""A program written against a release keeps working in every later one."""

import importlib.util
import inspect
import re
from pathlib import Path

import pytest

import towpath
from towpath.api.queue import SyncQueue
from towpath.api.scheduler import SyncScheduler
from towpath.handler.job import SyncJob
from towpath.model.options import JOB_OPTIONS, JobOptions

from tests.promises import surface
from tests.support import PATIENCE, ROOT


def test_the_surface_is_the_one_that_was_promised(url):
    promised = set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    if not importlib.util.find_spec("django"):
        promised = {line for line in promised if not line.startswith(surface.DJANGO)}
    found = surface.everything(url)
    assert sorted(promised - found) == [], "these are gone, which breaks users' programs"
    assert sorted(found - promised) == [], (
        "if these are meant to be public, add them to surface.txt"
    )


@pytest.mark.parametrize(
    ("owner", "twin"),
    [(towpath.Queue, SyncQueue), (towpath.Job, SyncJob), (towpath.Scheduler, SyncScheduler)],
)
def test_sync_offers_each_operation_with_the_same_types(owner, twin):
    def public(kind):
        return {n: f for n, f in inspect.getmembers(kind, inspect.isfunction) if n[0] != "_"}

    operations, blocking = public(owner), public(twin)
    awaited = {n for n, f in operations.items() if inspect.iscoroutinefunction(inspect.unwrap(f))}
    assert awaited
    assert awaited - blocking.keys() == set()
    for name, method in blocking.items():
        assert not inspect.iscoroutinefunction(method)
        if hasattr(method, "__wrapped__"):  # it has the types of whatever it wraps
            assert inspect.unwrap(method) is inspect.unwrap(operations[name])
        else:
            twin = str(inspect.signature(operations[name])).replace("AsyncIterator", "Iterator")
            assert str(inspect.signature(method)) == twin


def test_the_reference_names_all_that_is_exported():
    words = set(re.findall(r"\w+", (ROOT / "docs/reference/api.md").read_text()))
    names = {
        line.split(".")[-1]
        for line in surface.python()
        if re.fullmatch(r"towpath\.[A-Z]\w*\.\w+", line)
    }
    documented_elsewhere = {*vars(towpath.JobInfo), *vars(towpath.NewJob), *dir(towpath.Task)}
    assert {*towpath.__all__, *names} - words - documented_elsewhere == set()


def test_enqueueing_imports_no_worker_code_and_no_extra(url, processes):
    program = """
import sys, towpath
towpath.Queue(sys.argv[1]).sync.enqueue("t")
print(*sys.modules)
"""
    process = processes.start("-c", program, url)
    assert process.wait(PATIENCE) == 0
    unwanted = {"towpath.worker", "rich", "sqlalchemy", "django", "pydantic"}
    assert "towpath.api.queue" in process.output().split()
    assert unwanted & set(process.output().split()) == set()


def test_every_public_class_and_method_has_a_docstring():
    found = {}
    for name in surface.MODULES:
        module = importlib.import_module(name)
        for export in module.__all__:
            found[export] = value = getattr(module, export)
            for member, own in inspect.getmembers(value) if inspect.isclass(value) else ():
                function = own.fget if isinstance(own, property) else own
                if member[0] != "_" and getattr(function, "__module__", "").startswith("towpath"):
                    found[f"{export}.{member}"] = function
    generated = re.compile(r"\w+\(.*\)")  # a dataclass is given its signature
    docs = {name: inspect.getdoc(value) for name, value in found.items()}
    assert [name for name, doc in docs.items() if not doc or generated.fullmatch(doc)] == []


def test_the_job_options_are_the_same_as_keywords_and_as_fields():
    assert set(JobOptions.__annotations__) == set(JOB_OPTIONS)


async def test_a_reader_accepts_fields_and_values_from_a_later_release(queue, sql):
    added = await queue.enqueue("t")
    await queue.cancel(added.id)
    sql("UPDATE towpath.ended SET status = 'archived'")
    sql("INSERT INTO towpath.run VALUES (%s, 1, 1, 1, now(), now(), 'evicted')", added.id)
    sql("""CREATE OR REPLACE FUNCTION towpath._stats(_queue text) RETURNS json LANGUAGE sql AS $$
        SELECT to_json(s) FROM (SELECT *, 1 AS novelty FROM towpath.stats) s $$""")
    assert (await queue.get_job(added.id)).status == "archived"
    assert [run.outcome for run in await queue.history(added.id)] == ["evicted"]
    assert (await queue.stats()).cancelled == 1
    assert "archived" in await queue.explain(added.id)
