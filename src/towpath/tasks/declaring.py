"""Checks a function and its options, and registers them as a task."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from towpath.errors import InvalidInput
from towpath.handler.registry import Batching, Handler, Registry, is_async
from towpath.handler.verdict import check_retry_on
from towpath.model import checks
from towpath.model.options import JOB_OPTIONS, NewJob, given_only
from towpath.model.recurrence import Recurrence
from towpath.model.signatures import signature_of
from towpath.tasks import naming
from towpath.tasks.calls import BatchCall, Call, Computed, Function

_RECURRENCE = ("cron", "every", "timezone", "catch_up", "overlap")


def declare(
    registry: Registry,
    function: Function,
    options: Mapping[str, Any],
    *,
    has_body: bool = True,
    batching: Batching | None = None,
) -> Call:
    """Registers nothing unless all of it is sound."""
    given = given_only(options)
    function = _checked(function, in_process="executor" in given)
    name = checks.name("name", given["name"] if "name" in given else naming.name_of(function))
    call = (BatchCall if batching else Call)(name, function, function if has_body else None)
    defaults = {option: given[option] for option in JOB_OPTIONS if option in given}
    call.queue = defaults.get("queue", "default")
    computed = {
        option: value
        for option, value in defaults.items()
        if callable(value) and not _is_task(value)
    }
    handler = Handler(
        call,
        is_async(function),
        given.get("retry"),
        given.get("executor"),
        {option: value for option, value in defaults.items() if option not in computed},
        Computed(call, computed) if computed else None,
        retry_on=check_retry_on(given.get("retry_on")),
        grace=given.get("grace"),
        batching=batching,
    )
    timing = {option: given[option] for option in _RECURRENCE if option in given}
    recurrence = Recurrence(**timing) if timing else None
    if recurrence and (required := call.arguments.required):
        raise InvalidInput(
            f"A tick has no arguments to give, but {name} needs {required[0]!r}. Give that a "
            "default, or use queue.schedule(name, task.job(...), ...)."
        )
    first = getattr(registry.find(name), "function", None)
    if not (isinstance(first, Call) and naming.is_second_copy(function, first.declaration)):
        registry.add(name, handler, has_body=has_body)
        if recurrence:
            registry.schedules[name] = NewJob(name, {}), recurrence
    return call


def implement(registry: Registry, call: Call, function: Function) -> None:
    declared = registry.declared[call.name]
    function = _checked(function, in_process=bool(declared.executor))
    _check_fit(call, function)
    first = getattr(registry.handlers.get(call.name), "function", None)
    if not (isinstance(first, Call) and naming.is_second_copy(function, first.body())):
        body = call.implemented_by(function)
        registry.implement(call.name, replace(declared, function=body, is_async=is_async(function)))
    call.function = function


def _check_fit(call: Call, function: Function) -> None:
    """A run passes every declared argument, defaults included."""
    declared = call.arguments
    args, kwargs = declared.as_call(dict.fromkeys(declared.named, ()))
    signature = signature_of(function)
    try:
        signature.bind(*args, **kwargs)
        if declared.others and all(
            p.kind is not p.VAR_KEYWORD for p in signature.parameters.values()
        ):
            raise TypeError(f"it has no **{declared.others.name}")
    except TypeError as error:
        raise InvalidInput(
            f"This function cannot implement {call.name}, whose arguments are "
            f"({', '.join(declared.named)}): {error}."
        ) from None


def _is_task(value: object) -> bool:
    return isinstance(getattr(value, "_call", None), Call)


def _checked(function: Function, in_process: bool) -> Function:
    if isinstance(function, staticmethod):
        function = function.__func__
    if isinstance(function, str):
        raise InvalidInput(f"Give the name as a keyword: @queue.task(name={function!r}).")
    scope = getattr(function, "__qualname__", "").rpartition(".")[0]
    in_class = scope and not scope.endswith("<locals>") and inspect.isfunction(function)
    if isinstance(function, classmethod) or (
        in_class and next(iter(signature_of(function).parameters), None) in ("self", "cls")
    ):
        raise InvalidInput(
            f"A method of {scope} cannot be a task, since a worker has no object to call it on. "
            "Use a function that takes an id, a static method, or queue.task(instance.method)."
        )
    if not callable(function) or (_is_task(function) and not inspect.isfunction(function)):
        checks.refuse("A task", "a function", function)
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidInput(f"{function!r} is a generator, so calling it would run none of it.")
    if in_process and "<locals>" in scope:
        raise InvalidInput(
            'A task with executor="process" must be at the top level of a module, so that a child '
            f"can import it, but this one is inside {scope.removesuffix('.<locals>')}."
        )
    return function
