"""Reading the values of options. Their ranges are checked by the queue, as for any caller."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import towpath
from towpath.admin import params
from towpath.admin.params import Kind

if TYPE_CHECKING:
    from towpath.model.keys import JobRef

_IDS = click.IntRange(-(2**63) + 1, 2**63 - 1)
_IDS.name = "job id"
JOB_ID = click.types.FuncParamType(_IDS.__call__)  # a range itself would print its bounds in --help
JOB_ID.name = _IDS.name


def _job(text: str) -> "JobRef":
    """An id, or a dedup key as TYPE=KEY or TYPE@QUEUE=KEY."""
    named, equals, key = text.partition("=")
    if not equals:
        id: int = _IDS(text)
        return id
    type, _, queue = named.partition("@")
    return towpath.JobKey(type, key, queue=queue or "default")


JOB = click.types.FuncParamType(_job)
JOB.name = _IDS.name


def _header(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def click_type(kind: Kind) -> Callable[[Any], Any]:
    def convert(value: Any) -> Any:
        try:
            return kind.read(value.strip()) if isinstance(value, str) else value
        except ValueError:
            raise click.BadParameter(f"{value[:80]!r} is not {kind.wanted}.") from None

    convert.__name__ = kind.name  # which --help shows
    return convert


DURATION = click_type(params.DURATION)
INSTANT = click_type(params.INSTANT)
AGO = click_type(params.AGO)
AHEAD = click_type(params.AHEAD)
RATE = click_type(params.RATE)
HEADER = click_type(Kind("name=value", "a header, such as tenant=acme", _header))


def given(**options: Any) -> dict[str, Any]:
    """The options that the user typed, so that the rest keep the queue's own defaults."""
    source = click.get_current_context().get_parameter_source
    default = click.core.ParameterSource.DEFAULT
    return {name: value for name, value in options.items() if source(name) is not default}
