"""Every exception that towpath raises or gives a meaning to."""


class TowpathError(Exception):
    """The base of every error that towpath raises."""


class InvalidInput(TowpathError, ValueError):
    """An argument was refused, and nothing was stored."""


class ConfigurationError(TowpathError):
    """The database cannot be found or used as configured. Trying again will not help."""


class SchemaError(ConfigurationError):
    """The schema is missing, or of a version that this release cannot use."""


class DatabaseUnavailable(TowpathError, ConnectionError):
    """The database did not answer, or could not serve the call just now."""


class JobNotFound(TowpathError, LookupError):
    """No job has this id."""


class WrongStatus(TowpathError):
    """The job exists, but its status does not allow the operation."""


class LeaseLost(TowpathError):
    """This run or block no longer owns its lease, so someone else may be doing its work."""


class LeaseHeld(TowpathError):
    """A named lease is taken or cooling down."""


class Fatal(Exception):
    """Raise this in a handler to send the job to the dead letter queue with no further attempt."""


class ChildFailed(Fatal):
    """Raised by `job.join` when a child did not complete. The message names the first few."""


class QuotaExhausted(TowpathError):
    """A quota has no room just now. `retry_after` is about how many seconds until it will."""

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


def no_such_job(job_id: int) -> JobNotFound:
    return JobNotFound(f"There is no job {job_id}. Check the id and the database.")
