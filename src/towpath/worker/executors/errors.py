"""Carries an exception from a child process, so that the worker can raise one of the same class.

It travels as JSON does, so the worker calls and imports nothing that the child names. No traceback
survives that, so the text goes too.
"""

from dataclasses import dataclass
from typing import NoReturn, Self

from towpath.handler.verdict import ChildError
from towpath.model import exceptions, tracebacks
from towpath.model.exceptions import StoredError


class RaisedInChild(ChildError):
    """The cause of such an exception, with the message and the traceback that it had there."""


@dataclass(frozen=True)
class Packed:
    message: str
    traceback: str
    stored: StoredError

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """In the child."""
        error = exceptions.behind_frozen(error)
        return cls(*tracebacks.describe_error(error), exceptions.capture(error))

    def unpack(self) -> BaseException:
        """In the worker."""
        error = exceptions.rebuild(self.stored, _on_lost, exact=False)
        if isinstance(error, StopIteration):  # which no coroutine may raise
            return ChildError(self.message, self.traceback)
        exceptions.set_cause(error, RaisedInChild(self.message, self.traceback))
        return error


def _on_lost(attribute: str) -> NoReturn:
    raise AttributeError(
        f"The exception's attribute {attribute!r} is not plain data, so it stayed in the child "
        "process. Raise an exception that holds what the worker needs as numbers or text."
    )
