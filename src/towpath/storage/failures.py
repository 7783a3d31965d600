"""What PostgreSQL's errors mean to a caller."""

import re

from towpath.errors import (
    ConfigurationError,
    DatabaseUnavailable,
    InvalidInput,
    JobNotFound,
    LeaseLost,
    SchemaError,
    TowpathError,
    WrongStatus,
)


class ConnectionLost(DatabaseUnavailable):
    """The call was sent and no reply came, so it may or may not have committed."""


class NotSent(DatabaseUnavailable):
    """The call never left this process."""


class Unreachable(NotSent):
    """No connection could be made."""


class NoPassword(Unreachable):
    """The application's function for a password, or for all of the address, failed."""


class NotAdmitted(Unreachable):
    """The server is there, but takes no connection just now."""


class NoRoom(NotAdmitted):
    """It takes no more connections, but those that it has taken may well work."""


class ReadOnly(DatabaseUnavailable):
    """The server is no longer the primary."""


class TooSlow(DatabaseUnavailable):
    """The server cancelled the call, which it can do even just after the commit."""


class Contended(DatabaseUnavailable):
    """The call met other transactions' locks and was rolled back. Trying again is safe."""


class TooNew(SchemaError):
    """A later release has upgraded the schema, and this one cannot work on it."""


_OURS: dict[str, type[TowpathError]] = {
    "TP001": InvalidInput,
    "TP002": JobNotFound,
    "TP003": WrongStatus,
    "TP004": LeaseLost,
    "TP005": SchemaError,
    "TP006": ConfigurationError,
}
_MISSING = ("3F000", "42883", "42P01")  # no such schema, function or table
# What a server or a pooler says of a login that no waiting will mend.
_MISCONFIGURED = re.compile(
    r"authentication failed|does not exist|pg_hba\.conf|no such (database|user)|user not found"
    r"|permission denied|not permitted to log in|startup parameter|configuration parameter"
    r"|invalid value for parameter|invalid command-line|SSL required|connection is insecure"
    r"|requires a valid client certificate"
    # This word, in each language that the server speaks.
    r"|passwor|contraseña|mot de passe|senha|lösenord|hasł|parola"
    r"|парол|პაროლ|パスワード|암호|口令|密码",
    re.IGNORECASE,
)
_UNTRUSTED = re.compile(
    r"certificate verify failed|does not match host name|certificate file|private key file"
    r"|server does not support SSL"
)
# libpq passes a server's message on after its severity, in any language, a colon and two spaces.
_ANSWERED = re.compile(r"(^|failed: )[^\s:]+ ?:  |server sent an error response|could not fork")
_NOT_YET = re.compile(
    r"session is read-only|server is in hot standby|the database system is"
    # PgBouncer's, while its server is down. It goes on to quote an older error.
    r"|server login has been failing"
)
_UNSURE = "A change that was under way may or may not have been committed."


def of_ours(sqlstate: str | None, message: str, schema: str) -> TowpathError | None:
    """The errors that are about towpath, whichever connection they came on."""
    if sqlstate in _OURS:
        return _OURS[sqlstate](message)
    if sqlstate in _MISSING:
        return missing_schema(schema)
    return None


def missing_schema(schema: str) -> SchemaError:
    return SchemaError(
        f'This database has no up-to-date towpath schema "{schema}". Run `towpath migrate` (in '
        "Django, `manage.py migrate`) or call queue.migrate(), or check that this is the right "
        "database. If a restore is under way, wait for it. If a later release has upgraded the "
        "schema, upgrade towpath here too."
    )


def too_new(schema: str, installed: int, known: int) -> TooNew:
    return TooNew(
        f'The schema "{schema}" is at version {installed}, too new for this release of towpath, '
        f"which knows version {known}. Upgrade towpath."
    )


def from_reply(sqlstate: str | None, message: str, schema: str) -> TowpathError:
    if error := of_ours(sqlstate, message, schema):
        return error
    if (
        sqlstate is None
        or sqlstate.startswith(("08", "57P"))
        or sqlstate in ("25P03", "25P04", "40003")
    ):
        return connection_lost(message)
    if sqlstate in ("40001", "40P01", "55P03"):
        return Contended(f"Nothing was changed: another transaction is in the way ({message}).")
    # A standby refuses an unlogged table, and some functions, before it gets to any write.
    if sqlstate == "25006" or (sqlstate in ("0A000", "55000") and "recovery" in message):
        return ReadOnly(f"Nothing was changed: the server is read-only ({message}).")
    if sqlstate == "57014":
        return TooSlow(f"The database cut the call short ({message}). {_UNSURE}")
    # These two limits are the server's trouble, and no fault of the input.
    is_full = sqlstate == "54000" and ("NOTIFY queue" in message or "wraparound" in message)
    if is_full or sqlstate.startswith(("53", "57", "58")):
        return DatabaseUnavailable(f"The database could not finish the call: {message}.")
    if sqlstate == "42501":
        return ConfigurationError(
            f'The database role lacks a right: {message}. Grant it, or use the owner of "{schema}".'
        )
    if sqlstate.startswith(("22", "54")):
        return InvalidInput(f"The database refused a value: {message}.")
    return TowpathError(f"The database reported an error: {message} (SQLSTATE {sqlstate}).")


def connection_lost(reason: str) -> ConnectionLost:
    reason = reason.strip().partition("\n")[0]
    return ConnectionLost(f"The connection to the database was lost ({reason}). {_UNSURE}")


def from_connecting(message: str, where: str) -> TowpathError:
    """libpq gives no SQLSTATE for a failure to connect, so this goes by its words. A server that
    answers is at the right address: unless it names a mistake, it is worth waiting for.
    """
    # A line for each try. One from a server that answered says more than any from one that did not.
    reasons = [line.rpartition("connection failed: ")[2] for line in message.strip().split("\n")]
    for reason in reasons:
        if _NOT_YET.search(reason):
            return NotAdmitted(f"Cannot connect to {where}: {reason}.")
        if _ANSWERED.search(reason) and not _is_mistake(reason):
            return NoRoom(f"Cannot connect to {where}: {reason}.")
    if untrusted := next(filter(_UNTRUSTED.search, reasons), None):
        return ConfigurationError(
            f"Cannot connect to {where}: {untrusted}. Check sslmode, the certificate files, and "
            "that the host is the name on the server's certificate."
        )
    if mistake := next(filter(_is_mistake, reasons), None):
        return ConfigurationError(
            f"Cannot connect to {where}: {mistake}. Check the user, the password and the "
            "database's name."
        )
    return Unreachable(
        f"Cannot connect to {where}: {reasons[0]}. Check that the server is running and that the "
        "address is right."
    )


def _is_mistake(reason: str) -> bool:
    # Without the quoted names, since a host or a role may be called anything.
    said = re.sub(r'"[^"]*"|»[^«]*«|«[^»]*»', "", reason)
    if _ANSWERED.search(reason):
        return bool(_MISCONFIGURED.search(said))
    return "no password supplied" in said or "does not exist" in said
