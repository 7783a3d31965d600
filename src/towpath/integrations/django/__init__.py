"""A Django app, and a backend for django.tasks and for its backport, django-tasks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

import django

from towpath.errors import ConfigurationError

if django.VERSION < (5, 2):
    raise ConfigurationError(
        f"towpath's Django app needs Django 5.2 or newer, but this is {django.__version__}. Until "
        "you upgrade, use a plain towpath.Queue, which takes Django's connection too."
    )

from towpath.integrations.django.queues import get_queue

if TYPE_CHECKING:
    from towpath.integrations.django.backend import TowpathBackend
    from towpath.integrations.django.dashboard import dashboard_urls
    from towpath.integrations.django.following import afollow_response, follow_response
    from towpath.integrations.django.options import defaults, new_job, using

__all__ = [
    "TowpathBackend",
    "afollow_response",
    "dashboard_urls",
    "defaults",
    "follow_response",
    "get_queue",
    "new_job",
    "using",
]

# These need what a project may not have: a tasks framework, or the admin and the dashboard.
_ON_DEMAND = {
    "TowpathBackend": "backend",
    "dashboard_urls": "dashboard",
    "defaults": "options",
    "afollow_response": "following",
    "follow_response": "following",
    "new_job": "options",
    "using": "options",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_ON_DEMAND[name]}"), name)
