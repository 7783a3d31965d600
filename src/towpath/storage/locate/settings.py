"""Where a queue connects, and how. `Target.resolve` is the one place that decides."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from towpath.model.sealed import Cipher
from towpath.storage.locate.location import Location, locate
from towpath.storage.locate.secrecy import HidingFrames


@dataclass(frozen=True, slots=True)
class Address:
    """Wraps a URL, whose password an error tracker would report if it were in a plain variable.

    None means that the database is to be found. A function is called for each new connection.
    """

    url: str | Callable[[], str] | None = field(repr=False)


@dataclass(frozen=True, slots=True)
class Settings:
    address: Address
    schema: str
    migrate: bool
    pool_size: int
    timeout: float
    password: Callable[[], str] | None = field(default=None, repr=False)
    cipher: Cipher | None = field(default=None, repr=False)
    role: str | None = None  # to act as, in place of the one that logs in
    made_in: str | None = None  # the file that made the Queue, from which its project is found

    def locate(self) -> Location:
        with HidingFrames():
            return locate(self._url(), self.made_in)

    def _url(self) -> str | None:
        return self.address.url() if callable(self.address.url) else self.address.url


Adjustment = Callable[[Settings], Settings]


class Target:
    """Everything that has a say in one queue's settings."""

    tests: ClassVar[Adjustment | None] = None  # the fixture `towpath_db`, for every queue

    def __init__(self, declared: Settings) -> None:
        self.declared = declared  # the arguments of Queue
        self.configured: dict[str, Any] = {}  # by Queue.configure
        self.flags: dict[str, Any] = {}  # from the command line
        # In a child process: `configured` and `flags` of the parent's copy of the queue.
        self.inherited: Callable[[], dict[str, Any]] | None = None
        self.framework: Adjustment | None = None  # Django's DATABASES

    def resolve(self) -> Settings:
        """Each source wins over those before it. This is asked before every call, since a test
        runner renames the database after the Queue has been made.
        """
        settings = self.declared
        for changes in (self.configured, self.inherited and self.inherited(), self.flags):
            if changes:
                settings = replace(settings, **changes)
        for adjust in (self.framework, Target.tests):
            if adjust:
                settings = adjust(settings)
        return settings
