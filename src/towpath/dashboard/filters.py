"""The one filter, as it stands in an address, and the other values that are typed into forms."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec

from towpath.admin.params import reading
from towpath.dashboard import formats
from towpath.dashboard.visit import Visit
from towpath.errors import InvalidInput
from towpath.model import checks, filters, typed


def texts(visit: Visit) -> dict[str, str]:
    """The fields that are filled in. A form sends an empty one for "any"."""
    return {name: text for name in filters.FIELDS if (text := visit.get(name))}


def exact_texts(visit: Visit, *others: str) -> dict[str, str]:
    """For a change, which an empty or misspelt field must not widen."""
    given = visit.request.query_params
    own = "back", "as_of", "done", "others", "grown"
    checks.known_options(given, (*filters.FIELDS, *own, *others))
    return {name: given[name] for name in filters.FIELDS if name in given}


def read(given: Mapping[str, str], now: datetime) -> dict[str, Any]:
    """The filter as the Python API takes it."""
    only: dict[str, Any] = dict(given)
    for name, text in given.items():
        with reading(name):
            if name in ("parent", "worker"):
                only[name] = job_id(f"The {name}", text)
            elif name in ("since", "until"):
                only[name] = moment(name.capitalize(), text, now)
            elif name == "payload":
                only[name] = filters.read_fields([text])
            elif name == "headers":
                only[name] = filters.read_headers([text])
            filters.stored({name: only[name]})
    return only


def job_id(what: str, text: str) -> int:
    bare = re.sub(r"(?i)^(job|worker)? *#?", "", text.strip())
    if (number := formats.whole_number(bare)) is None:
        checks.refuse(what, "a number", text)
    return number


def moment(what: str, text: str, now: datetime, *, ahead: bool = False) -> datetime:
    try:
        return typed.moment(text.strip(), now, ahead=ahead, in_utc=True)
    except ValueError:
        span = "from now" if ahead else "ago"
        checks.refuse(
            what, f"a time in UTC, as in 2030-01-31 09:00, or how long {span}, as in 2h", text
        )


def changes(form: Mapping[str, str], now: datetime) -> dict[str, Any]:
    """What a form that updates jobs has been given, but for a payload."""
    given: dict[str, Any] = {
        name: text
        for name in ("priority", "queue", "run_at")
        if (text := form.get(name, "").strip())
    }
    if text := given.get("priority", ""):
        with reading("priority"):
            try:
                given["priority"] = checks.integer("The priority", typed.integer(text))
            except ValueError:
                checks.refuse("The priority", "a whole number within two billion of zero", text)
    if text := given.get("run_at", ""):
        with reading("run_at"):
            given["run_at"] = checks.instant("Run at", moment("Run at", text, now, ahead=True))
    return given


def document(what: str, text: str) -> Any:
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise InvalidInput(f'{what} is not JSON: {error}. Text needs its "quotes".') from None
