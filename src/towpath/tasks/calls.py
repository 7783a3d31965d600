"""A task's handler, which turns a payload into a call, and its options that are functions."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, Self

from towpath.errors import Fatal, InvalidInput, TowpathError
from towpath.handler.job import Job
from towpath.handler.registry import is_async
from towpath.model.options import NewJob
from towpath.model.signatures import signature_of
from towpath.tasks.arguments import Arguments

Function = Callable[..., Any]


class Call:
    """`declaration` has the signature. `function` is the same, unless it is implemented apart."""

    queue: object = "default"  # that its options name, which may be a function

    def __init__(self, name: str, declaration: Function, function: Function | None) -> None:
        self.name = name
        self.declaration = declaration
        self.function = function
        self.arguments = Arguments(name, declaration)

    @property
    def __wrapped__(self) -> Function:
        return self.function or self.declaration

    def to_payload(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Any:
        return self.arguments.to_payload(args, kwargs)

    def parameter_for_one(self) -> str | None:
        """Where its payload has the argument of a call with just one, as an undo is."""
        try:
            return next(iter(signature_of(self.declaration).bind(None).arguments))
        except TypeError:
            raise InvalidInput(
                f"{self.name} cannot undo a step, since it is called with the step's value alone. "
                "Have the step return all that it needs, and take that as one argument."
            ) from None

    def check(self, payload: object) -> Any:
        """What the payload stands for. Raises InvalidInput if it does not fit."""
        return self.arguments.from_payload(payload)

    def load(self, payload: object) -> Any:
        try:
            return self.check(payload)
        except InvalidInput as error:
            raise Fatal(f"The stored payload does not fit the task. {error}") from None

    def __call__(self, job: Job) -> Any:
        args, kwargs = self.arguments.as_call(self.load(job.payload))
        return self.body()(*args, **kwargs)

    def body(self) -> Function:
        if self.function is None:
            raise TowpathError(
                f"{self.name} is only declared here. Enqueue it, or import the module that "
                "implements it."
            )
        return self.function

    def implemented_by(self, function: Function) -> Self:
        return type(self)(self.name, self.declaration, function)

    def __reduce__(self) -> tuple[object, ...]:
        """For a child process. Pickle cannot find a function whose name now means its task."""
        path, function = _path(self.declaration), self.body()
        if getattr(_call_at(path), "declaration", None) is not self.declaration:
            return type(self), (self.name, self.declaration, function)
        if function is self.declaration or pkgutil.resolve_name(_path(function)) is not function:
            return _call_at, (path, function.__module__)
        return _implemented, (path, function)


class BatchCall(Call):
    """The function takes a list, and a job's payload is one item of it."""

    def __init__(self, name: str, declaration: Function, function: Function | None) -> None:
        super().__init__(name, declaration, function)
        parameters = list(signature_of(declaration).parameters.values())
        first = parameters[0] if parameters else None
        if (
            first is None
            or first.kind not in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
            or set(self.arguments.required) - {first.name}
        ):
            raise InvalidInput(
                f"{name} is a batch task, so it must take one argument, the list of items. To "
                "give each job several values, make the items tuples or dataclasses."
            )
        self._list = first.name

    def to_payload(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Any:
        if len(args) != 1 or kwargs:
            raise InvalidInput(f"{self.name} is a batch task: give it one item, by position.")
        return self.arguments.to_payload(([args[0]],), {})[self._list][0]

    def parameter_for_one(self) -> None:
        return None

    def check(self, payload: object) -> Any:
        (item,) = self.arguments.from_payload({self._list: [payload]})[self._list]
        return item

    def __call__(self, items: Any) -> Any:
        return self.body()(items)


def _path(function: Function) -> str:
    return f"{function.__module__}:{getattr(function, '__qualname__', '')}"


def _call_at(path: str, implemented_in: str | None = None) -> Call | None:
    def call_of(task: object) -> Call | None:
        call = getattr(task, "_call", None)
        return call if isinstance(call, Call) else None

    if implemented_in:
        importlib.import_module(implemented_in)
    return call_of(inspect.unwrap(pkgutil.resolve_name(path), stop=call_of))


def _implemented(path: str, function: Function) -> Call | None:
    return (call := _call_at(path)) and call.implemented_by(function)


class Computed:
    """The defaults that are functions. Each is given the arguments that it asks for, or for a
    batch task the job's item.
    """

    def __init__(self, call: Call, functions: Mapping[str, Function]) -> None:
        self._call = call
        self._functions: dict[str, Callable[[Any], object]] = {}
        for option, function in functions.items():
            if is_async(function):
                raise InvalidInput(f"{option} also serves blocking calls: make it a plain def.")
            is_batch = isinstance(call, BatchCall)
            self._functions[option] = function if is_batch else self._by_name(option, function)

    def _by_name(self, option: str, function: Function) -> Callable[[Any], object]:
        arguments, asked = self._call.arguments, signature_of(function).parameters
        for name, p in asked.items():
            optional = p.default is not p.empty or p.kind in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
            if not (optional or name in arguments.named or arguments.others):
                raise InvalidInput(
                    f"The function for {option} asks for {name!r}, but the arguments of "
                    f"{self._call.name} are: {', '.join(arguments.named) or 'none'}."
                )
        takes_all = any(p.kind is p.VAR_KEYWORD for p in asked.values())
        return lambda values: function(
            **{name: value for name, value in values.items() if takes_all or name in asked}
        )

    def __call__(self, job: NewJob) -> Mapping[str, Any]:
        values = self._call.check(job.payload)
        return {
            option: function(values)
            for option, function in self._functions.items()
            if getattr(job, option) is None
        }
