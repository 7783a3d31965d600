"""Changing all the jobs that a filter matches.

The page that asks for confirmation holds the ids of the jobs that it counted, and the change takes
no others. So no process has to remember anything between the two.
"""

import base64
import itertools
import operator
import zlib
from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from starlette.responses import Response

from towpath.admin.jobs import PAST, Verb
from towpath.dashboard import filters
from towpath.dashboard.visit import LARGE_FORM, Visit
from towpath.errors import InvalidInput
from towpath.model import words

MOST = 250_000  # jobs at once, whose ids fit a form that any proxy lets through

_WARNINGS = {
    "cancel": "Those that are processing are interrupted. A cancelled job cannot be replayed.",
    "update": "Each keeps its id, its history and its place in its lane. What is left empty stays.",
    "replay": "Each runs again with new attempts, from the back of its lane.",
    "purge": "The jobs and their histories are deleted for good.",
}


async def ask(visit: Visit) -> Response:
    action, given = _action(visit), filters.exact_texts(visit)
    selected = await visit.op.jobs.select(action, filters.read(given, await visit.op.now()))
    assert selected.as_of
    ids = selected.ids[-MOST:] if action == "cancel" else selected.ids[:MOST]
    if not ids:
        statuses = (
            words.series(selected.only["statuses"])
            .replace(" and ", " or ")
            .replace("dlq", "in the DLQ")
        )
        return visit.done(
            "none", f"No job that matches is {statuses}, so there is none to {action}."
        )
    warning = _WARNINGS[action]
    if left := len(selected.ids) - len(ids):
        warning += f" {left:,} more match: do this again for them, or use `towpath {action}`."
    facts = {name.capitalize(): text for name, text in given.items()} or {"Queue": "all queues"}
    return visit.confirm(
        f"{action.capitalize()} {words.counted(len(ids), 'job')}",
        warning,
        danger=action in ("cancel", "purge"),
        facts=facts,
        ids=_pack(ids),
        as_of=selected.as_of.isoformat(),
    )


async def change(visit: Visit) -> Response:
    action, given = _action(visit), filters.exact_texts(visit)
    now = visit.shown_at or await visit.op.now()
    only = filters.read(given, now)
    selected = visit.op.jobs.selected(action, only, [], now)  # refuses a filter that is too wide
    if not await visit.is_confirmed():
        return visit.ask_first()
    form = await visit.form(LARGE_FORM)
    changes = await _changes(visit, form) if action == "update" else None
    # A script sends no ids, since it was shown nothing.
    ids = _unpack(form["ids"]) if "ids" in form else (await visit.op.jobs.select(action, only)).ids
    tally = await visit.op.jobs.change(replace(selected, ids=ids), changes)
    fate = "refused" if tally.refused else PAST[action]
    return visit.done(fate, tally.sentences(), tally.done)


def _action(visit: Visit) -> Verb:
    return cast(Verb, visit.path.rpartition("/")[2])


async def _changes(visit: Visit, form: dict[str, str]) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if text := form.get("priority", "").strip():
        changes["priority"] = filters.integer("The priority", text)
    if text := form.get("queue", "").strip():
        changes["queue"] = text
    if text := form.get("run_at", "").strip():
        changes["run_at"] = filters.moment("Run at", text, await visit.op.now(), ahead=True)
    return changes


def _pack(ids: Sequence[int]) -> str:
    gaps = array("q", map(operator.sub, ids, [0, *ids]))
    return base64.urlsafe_b64encode(zlib.compress(gaps.tobytes())).decode()


def _unpack(text: str) -> Sequence[int]:
    try:
        gaps = zlib.decompressobj().decompress(base64.urlsafe_b64decode(text), 8 * MOST)
        return array("q", itertools.accumulate(array("q", gaps)))
    except (ValueError, OverflowError, zlib.error):
        raise InvalidInput("The form's list of jobs is damaged. Go back and ask again.") from None
