"""How long a failed job waits for its next attempt."""

import contextlib
import inspect
import random
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Any

from towpath.errors import InvalidInput
from towpath.model import checks
from towpath.model.checks import Duration
from towpath.model.signatures import signature_of

Retry = Duration | Callable[..., Duration | datetime | str | None]

_ERROR_NAMES = ("error", "err", "exception", "exc", "ex", "e", "failure", "cause")
_LONGEST = 100 * 365 * 86400


def default_backoff(attempt: int) -> float:
    """10 s, 20 s, 40 s and so on up to an hour, less up to a tenth so that retries spread out."""
    return min(10 * 2.0 ** min(attempt - 1, 20), 3600) * random.uniform(0.9, 1)


def check_retry(retry: object) -> None:
    if callable(retry):
        if inspect.iscoroutinefunction(retry):
            raise InvalidInput("retry cannot be awaited: make it a plain def.")
        _arguments_for(retry, 1, None)
    elif retry is not None:
        checks.duration("retry", retry)


def retry_delay(retry: Retry, attempt: int, error: BaseException) -> float:
    """A function may answer as a Retry-After header does. A time that has passed means at once."""
    if not callable(retry):
        return checks.duration("retry", retry)
    if retry is default_backoff:
        return default_backoff(attempt)
    args, kwargs = _arguments_for(retry, attempt, error)
    wait: Any = retry(*args, **kwargs)
    if wait is None:
        return default_backoff(attempt)
    if isinstance(wait, str):
        try:
            wait = float(wait)
        except ValueError:
            wait = parsedate_to_datetime(wait)
    if isinstance(wait, datetime):
        wait = checks.instant("retry", wait) - datetime.now(UTC)
    with contextlib.suppress(TypeError):  # which the check puts into words
        wait = min(max(wait.total_seconds() if isinstance(wait, timedelta) else wait, 0), _LONGEST)
    return checks.duration("retry", wait)


def _arguments_for(
    function: Callable[..., Any], attempt: int, error: BaseException | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A second parameter gets the error. One with a default, as in `base=2`, is the function's own
    business, unless its name says otherwise.
    """
    try:
        signature = signature_of(function)
    except ValueError:  # some built-in functions have none
        return (attempt,), {}
    args: tuple[Any, ...] = (attempt,)
    kwargs = {}
    others = list(signature.parameters.values())[1:]
    named = [each for each in others if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    taker = next((p for p in named if p.default is p.empty or p.name in _ERROR_NAMES), None)
    if taker and taker.kind is taker.POSITIONAL_ONLY:
        args += (error,)
    elif taker:
        kwargs[taker.name] = error
    elif named and named[0].default is None:
        raise InvalidInput(
            f"It is not clear whether retry's parameter {named[0].name!r} is for the exception. If "
            "it is, call it `error`. If not, give it a default other than None."
        )
    try:
        signature.bind(*args, **kwargs)
    except TypeError as problem:
        raise InvalidInput(
            f"retry must take the attempt, or the attempt and the exception, but: {problem}."
        ) from None
    return args, kwargs
