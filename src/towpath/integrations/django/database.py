"""Finding the queue's database in Django's settings."""

from dataclasses import dataclass, replace

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from psycopg import pq
from psycopg.conninfo import make_conninfo

from towpath.errors import ConfigurationError
from towpath.integrations.django import sandbox
from towpath.storage.locate.settings import Address, Settings


def require_postgresql(alias: str) -> None:
    if alias not in connections:
        raise ImproperlyConfigured(
            f"towpath is set to use the database {alias!r}, which is not in DATABASES. "
            'Correct "database" in TOWPATH, or in the OPTIONS of TASKS.'
        )
    if (vendor := connections[alias].vendor) != "postgresql":
        raise ImproperlyConfigured(
            f"towpath runs only on PostgreSQL, but DATABASES[{alias!r}] is {vendor}. Change its "
            'ENGINE, or name another database with "database" in TOWPATH.'
        )


def conninfo(alias: str) -> str:
    """What Django itself would connect with just now. An ENGINE may make a password each time."""
    require_postgresql(alias)
    connection = connections[alias]
    known = {option.keyword.decode() for option in pq.Conninfo.parse(b"")}
    given = connection.get_connection_params()
    parameters = {name: str(given[name]) for name in known if given.get(name) is not None}
    return make_conninfo("", **parameters)


@dataclass(frozen=True)
class _DjangosUrl:
    """Read for each new connection, so a mistake in the settings is raised on first use."""

    alias: str
    # A change in either of these makes the queue drop its connections.
    address: sandbox.Address
    refusal: str | None

    def __call__(self) -> str:
        if self.refusal:
            raise ConfigurationError(self.refusal)
        return conninfo(self.alias)


class FollowSettings:
    """Connects wherever DATABASES points. A test runner renames the database after tasks have
    been imported, and a queue that kept the old name would put tests' jobs in the real one.
    """

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self._named_at: dict[object, sandbox.Address] = {}

    def __call__(self, settings: Settings) -> Settings:
        sandbox.note_use(self._alias)
        current, refusal = sandbox.address(self._alias), sandbox.refusal(self._alias)
        # A database that is named outright holds until Django's next moves.
        named = (
            settings.address.url and self._named_at.setdefault(settings.address, current) == current
        )
        if named and not refusal:
            return settings
        role = connections.settings.get(self._alias, {}).get("OPTIONS", {}).get("assume_role")
        address = Address(_DjangosUrl(self._alias, current, refusal))
        return replace(settings, address=address, role=role or None)
