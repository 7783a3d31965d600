"""Sets a child process up like its worker: the same modules, and queues that connect alike.

A child imports the application afresh, and so makes its own Queue objects. They know nothing of a
flag, or of a call to `configure`, that has sent the worker's elsewhere.
"""

import contextlib
import hashlib
import importlib
import json
import logging
import os
import pickle
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypedDict

from towpath.errors import ConfigurationError
from towpath.storage.transport.database import Settings

log = logging.getLogger("towpath")

_VARIABLE = "TOWPATH_REDIRECTED"


class Inherited(TypedDict):
    """One of a parent's queues."""

    number: int  # among those of its origin
    configured: list[str]  # the URLs that `configure` has given it
    changes: dict[str, Any]  # to its Settings


Redirects = dict[str, list[Inherited]]  # by origin, of which a factory makes many queues

_made: dict[str, int] = {}  # by origin

inherited: Redirects = json.loads(os.environ.get(_VARIABLE) or "{}")


class Origin:
    """Where a Queue was made and how, which is the same for its copy in another process."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._line = ""
        self.file: str | None = None
        self.module: str | None = None  # the one whose import made it
        for frame, line in traceback.walk_stack(sys._getframe()):
            name = str(frame.f_globals.get("__name__"))
            if name.startswith("towpath."):
                continue
            if not self._line:
                self.file = os.path.abspath(frame.f_code.co_filename)
                self._line = f"{os.path.basename(self.file)}:{line}"
            if frame.f_code.co_name == "<module>":
                is_imported = name in sys.modules and name not in ("__main__", "__mp_main__")
                self.module = name if is_imported else None
                break
        url = b""
        with contextlib.suppress(Exception):  # a function may have no name to go by
            url = pickle.dumps(settings.url)
        self.key = hashlib.sha256(f"{self._line} {settings.schema} ".encode() + url).hexdigest()
        self.number = _made[self.key] = _made.get(self.key, 0) + 1

    def inherit(self, settings: Settings, configured: list[str]) -> Settings:
        """With the changes of the parent's queue that this one stands for: the one that was
        configured alike, or else was made at the same turn.
        """
        found = inherited.get(self.key, [])
        if configured:
            found = [each for each in found if configured[-1] in each["configured"]]
        found = [each for each in found if each["number"] == self.number] or found
        if any(each["changes"] != found[0]["changes"] for each in found):
            raise ConfigurationError(
                f"The worker has made several queues at {self._line}, for different databases, and "
                "this process cannot tell which of them this one is. Give it its URL."
            )
        return replace(settings, **found[0]["changes"]) if found else settings

    def changes(self, now: Settings) -> dict[str, Any]:
        values = {name: getattr(now, name) for name in ("url", "schema", "migrate")}
        return {
            name: value
            for name, value in values.items()
            if value != getattr(self._settings, name) and not callable(value)
        }


def export(redirects: Redirects) -> None:
    """For any Python process that this one starts, such as one that a handler spawns itself."""
    os.environ[_VARIABLE] = json.dumps({**inherited, **redirects})


@dataclass(frozen=True)
class ChildSetup:
    """Made in a worker, and called in each of its children before the first job."""

    redirect: Callable[[], None]
    find: Callable[[], object] | None
    app_modules: list[str]
    imports: tuple[str, ...]

    def __call__(self) -> None:
        self.redirect()
        if self.find:
            self.find()
        for name in self.app_modules:
            try:
                importlib.import_module(name)
            except Exception as error:  # as when it binds a port; the handler may not need it
                message = "A child process could not import %s, and goes on without it: %r"
                log.warning(message, name, error)
        for name in self.imports:
            importlib.import_module(name)
