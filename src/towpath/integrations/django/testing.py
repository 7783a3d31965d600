"""For a Django project's tests."""

from typing import Any

from towpath.integrations.django.queues import get_entry
from towpath.model.records import JobInfo
from towpath.testing import jobs

__all__ = ["enqueued"]


def enqueued(type: object = None, *, backend: str | None = None) -> list[JobInfo]:
    """Every job, oldest first, or only those of one type, typed task or Django task.

    It reads on Django's connection, so in a TestCase it also lists what will never commit.
    """
    name: Any = getattr(type, "module_path", None) or getattr(type, "name", type)
    return jobs.enqueued.sync(get_entry(backend).queue, name)
