"""Makes a page of each view, and a POST route of each action."""

from asyncio import gather
from collections.abc import Iterable, Sequence

from jinja2 import Template
from starlette.responses import Response

from towpath.admin.actions import Action
from towpath.admin.params import Param, reading
from towpath.admin.views import Ask, View
from towpath.dashboard.pages import ROWS, queue_names
from towpath.dashboard.visit import Visit
from towpath.errors import InvalidInput
from towpath.model import checks


async def show(view: View, visit: Visit) -> Response:
    """Renders listing.html, unless there is a template named after the view."""
    filled = [(name, text) for name, text in visit.request.query_params.items() if text]
    ask = Ask(ROWS, visit.get("after"), quick=not visit.get("count"))
    values = {"view": view, "names": await queue_names(visit) if view.params else []}
    templates: list[str | Template] = [f"{view.name}.html", "listing.html"]
    try:
        only = _read(view.params, filled)
        items, now = await gather(view.fetch(visit.op, ask, **only), visit.op.now())
    except InvalidInput as error:
        if not view.params:
            raise
        return visit.page(templates, 400, problem=error, only=dict(filled), **values)
    return visit.page(templates, 200, items=items, only=only, now=now, **values)


async def act(action: Action, visit: Visit) -> Response:
    """An empty or misspelt field is refused, so that it cannot widen the change."""
    by_name = {param.name: param for param in action.params}
    form = await visit.form(keep_empty=True)
    cleared = form.pop("clear", None)  # a button, which sets the field that it names to `none`
    query = visit.request.query_params
    names = [field.partition(".")[0] for field in (*query, *form)]
    checks.known_options(names, [*by_name, "back", "as_of", "shown"])
    if cleared is not None:
        settings = [name for name, param in by_name.items() if param.kind]
        checks.choice("clear", cleared.partition(".")[0], settings)
        # What was typed for a setting is dropped. The fields that say what to change stay.
        form = {key: text for key, text in form.items() if key.partition(".")[0] not in settings}
        form[cleared] = "none"
    fields = [*query.items(), *form.items()]
    arguments = _read(action.params, fields)
    # A command may leave out its queue. An address that does so is more likely a mistake.
    for name, param in by_name.items():
        if param.positional and name not in arguments:
            raise InvalidInput(f"Give the {name}.")
    return visit.report(await action.run_as_shown(visit.op, visit.get("shown"), **arguments))


def _read(params: Sequence[Param], fields: Iterable[tuple[str, str]]) -> dict[str, object]:
    """A field such as `limits.tokens` gives `tokens=TEXT` to a parameter that takes many."""
    by_name = {param.name: param for param in params}
    values: dict[str, object] = {}
    lists: dict[str, list[object]] = {}
    for field, text in fields:
        name, dot, key = field.partition(".")
        if (param := by_name.get(name)) is None:
            continue
        with reading(field):
            if param.many:
                lists.setdefault(name, []).append(_value(param, f"{key}={text}" if dot else text))
            else:
                values[name] = _value(param, text)
    return values | lists


def _value(param: Param, text: str) -> object:
    if param.choices:
        checks.choice(param.name.capitalize(), text, param.choices)
    if param.kind is None:
        return text
    try:
        return param.kind.read(text.strip())
    except ValueError:
        checks.refuse(f"The {param.name.replace('_', ' ')}", param.kind.wanted, text)
