"""For an application's own tests. The pytest fixtures are in plugin.py."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from towpath.testing.jobs import drain, eager, enqueued
    from towpath.testing.stand_in import StandInJob
else:
    # pytest loads the plugin in every project that has towpath installed, so nothing loads here.
    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'towpath.testing' has no attribute {name!r}")
        module = "stand_in" if name == "StandInJob" else "jobs"
        return getattr(import_module(f"towpath.testing.{module}"), name)


__all__ = ["StandInJob", "drain", "eager", "enqueued"]
