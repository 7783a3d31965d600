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
from typing import cast

from starlette.responses import Response

from towpath.admin.jobs import PAST, Selection, Verb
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
    """It counts as of when it was first asked, so that Back does not offer newer jobs."""
    action, given = _action(visit), filters.exact_texts(visit)
    now = visit.shown_at or await visit.op.now()
    selected = await visit.op.jobs.select(action, filters.read(given, now), now)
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
    if action == "update" and not given.keys() & {"status", "error"}:
        warning += " Jobs in the DLQ are left out. For those, filter by that status."
    if left := len(selected.ids) - len(ids):
        warning += f" {left:,} more match: do this again for them, or use `towpath {action}`."
    return await _confirm(visit, replace(selected, ids=ids), warning, {})


async def _confirm(
    visit: Visit, selected: Selection, warning: str, form: dict[str, str]
) -> Response:
    assert selected.as_of
    reached = await visit.op.jobs.reach(selected.action, selected.ids)
    facts = {name.capitalize(): text for name, text in filters.exact_texts(visit).items()}
    details, others = visit.counted(reached)
    return visit.confirm(
        reached.question(),
        f"{details} {warning}".strip(),
        danger=selected.action in ("cancel", "purge"),
        facts=facts or {"Queue": "all queues"},
        ids=_pack(selected.ids),
        form=form,
        others=others,
        as_of=selected.as_of.isoformat(),
    )


async def change(visit: Visit) -> Response:
    action, given = _action(visit), filters.exact_texts(visit)
    now = visit.shown_at or await visit.op.now()
    only = filters.read(given, now)
    selected = visit.op.jobs.selected(action, only, [], now)  # refuses a filter that is too wide
    form = await visit.form(LARGE_FORM)
    if "take_stock" in form:
        return await _take_stock(visit, replace(selected, ids=_unpack(form.get("ids", ""))), form)
    if not await visit.is_confirmed():
        return visit.ask_first(as_of=now.isoformat())
    changes = filters.changes(form, await visit.op.now()) if action == "update" else None
    # A script sends no ids, since it was shown nothing.
    ids = _unpack(form["ids"]) if "ids" in form else (await visit.op.jobs.select(action, only)).ids
    outcome = await visit.op.jobs.change(replace(selected, ids=ids), changes, others=visit.others)
    done = cast(dict[str, int], outcome.value)["count"]
    return visit.done("refused" if outcome.refused else PAST[action], outcome.sentence, done)


async def _take_stock(visit: Visit, selected: Selection, form: dict[str, str]) -> Response:
    """The page's script asks for this when no answer has come to its change. It changes nothing."""
    assert selected.as_of
    said, left = await visit.op.jobs.take_stock(selected, filters.changes(form, selected.as_of))
    if not left.ids:
        return visit.done(PAST[selected.action], said)
    return await _confirm(
        visit, left, f"The change was cut off. {said} This is for the rest.", form
    )


def _action(visit: Visit) -> Verb:
    return cast(Verb, visit.path.rpartition("/")[2])


def _pack(ids: Sequence[int]) -> str:
    gaps = array("q", map(operator.sub, ids, [0, *ids]))
    return base64.urlsafe_b64encode(zlib.compress(gaps.tobytes())).decode()


def _unpack(text: str) -> Sequence[int]:
    try:
        gaps = zlib.decompressobj().decompress(base64.urlsafe_b64decode(text), 8 * MOST)
        return array("q", itertools.accumulate(array("q", gaps)))
    except (ValueError, OverflowError, zlib.error):
        raise InvalidInput("The form's list of jobs is damaged. Go back and ask again.") from None
