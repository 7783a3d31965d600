"""Makes a page of each view, and a POST route of each action."""

from asyncio import gather
from collections.abc import Iterable, Sequence

from starlette.responses import Response

from towpath.admin.actions import Action
from towpath.admin.params import Param
from towpath.admin.views import Ask, View
from towpath.dashboard.pages import ROWS, queue_names
from towpath.dashboard.visit import Visit
from towpath.errors import InvalidInput
from towpath.model import checks


async def show(view: View, visit: Visit) -> Response:
    """With the template of the view's name, if it has one of its own."""
    filled = [(name, text) for name, text in visit.request.query_params.items() if text]
    only = _read(view.params, filled)
    ask = Ask(ROWS, visit.get("after"), quick=not visit.get("count"))
    items, now = await gather(view.fetch(visit.op, ask, **only), visit.op.now())
    names = await queue_names(visit) if view.params else []
    templates = [f"{view.name}.html", "listing.html"]
    return visit.page(templates, view=view, items=items, only=only, names=names, now=now)


async def act(action: Action, visit: Visit) -> Response:
    """A button named `clear` sets the field that it names to `none`, whatever has been typed."""
    form = await visit.form()
    typed = {form["clear"]: "none"} if "clear" in form else form
    # An empty value in the address is kept, and refused: it must not widen a change to "any".
    arguments = _read(action.params, [*visit.request.query_params.items(), *typed.items()])
    for param in action.params:
        if param.required and param.name not in arguments:
            raise InvalidInput(f"Give the {param.name}.")
    return visit.report(await action.run(visit.op, **arguments))


def _read(params: Sequence[Param], fields: Iterable[tuple[str, str]]) -> dict[str, object]:
    """A field such as `limits.tokens` gives `tokens=TEXT` to a parameter that takes many."""
    by_name = {param.name: param for param in params}
    values: dict[str, object] = {}
    lists: dict[str, list[object]] = {}
    for field, text in fields:
        name, dot, key = field.partition(".")
        if (param := by_name.get(name)) is None:
            continue
        if param.many:
            lists.setdefault(name, []).append(_value(param, f"{key}={text}" if dot else text))
        else:
            values[name] = _value(param, text)
    return values | lists


def _value(param: Param, text: str) -> object:
    if param.kind is None:
        return text
    try:
        return param.kind.read(text.strip())
    except ValueError:
        checks.refuse(f"The {param.name.replace('_', ' ')}", param.kind.wanted, text)
