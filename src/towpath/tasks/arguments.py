"""A task's arguments, to and from the payload that names them."""

import inspect
import typing
from collections.abc import Callable, Mapping
from inspect import Parameter
from types import GenericAlias, SimpleNamespace
from typing import Any, Unpack

from towpath.errors import InvalidInput
from towpath.model.checks import show
from towpath.model.conversion import Converter
from towpath.model.signatures import signature_of


def _types(parameter: Parameter, annotation: Any) -> dict[str | None, Any]:
    """By the argument's name for `**kwargs: Unpack[...]`, and else one for all, under None."""
    if isinstance(annotation, typing.ParamSpecArgs | typing.ParamSpecKwargs):
        annotation = Any
    unpacked = typing.get_args(annotation)[0] if typing.get_origin(annotation) is Unpack else None
    if parameter.kind is parameter.VAR_POSITIONAL:
        if unpacked is None:
            return {None: GenericAlias(tuple, (annotation, ...))}
        return {None: tuple if isinstance(unpacked, typing.TypeVarTuple) else unpacked}
    if unpacked is None:
        return {None: annotation}
    marks = (typing.Required, typing.NotRequired)
    return {
        name: typing.get_args(each)[0] if typing.get_origin(each) in marks else each
        for name, each in typing.get_type_hints(unpacked, include_extras=True).items()
    }


class Arguments:
    """`*args` travels as a list under its own name, and each of `**kwargs` under its own."""

    def __init__(self, task: str, function: Callable[..., Any]) -> None:
        self._task = task
        self._globals = getattr(inspect.unwrap(function), "__globals__", {})
        # With `def send[T](item: "T")`, the name is in no module.
        self._locals = {each.__name__: each for each in getattr(function, "__type_params__", ())}
        self._signature = signature_of(function)
        parameters = self._signature.parameters.values()
        self.named = {p.name: p for p in parameters if p.kind is not p.VAR_KEYWORD}
        self.others = next((p for p in parameters if p.kind is p.VAR_KEYWORD), None)
        self.required = [
            name
            for name, p in self.named.items()
            if p.default is p.empty and p.kind is not p.VAR_POSITIONAL
        ]
        self._converters: dict[str, dict[str | None, Converter]] = {}

    def to_payload(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> dict[str, Any]:
        """Holds only what was given, so that a default is the running code's."""
        try:
            given = self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidInput(f"The call does not fit {self._task}: {error}.") from None
        others = given.pop(self.others.name, {}) if self.others else {}
        if clash := others.keys() & self.named.keys():
            raise InvalidInput(f"{self._task} cannot take the keyword {min(clash)!r}: it is taken.")
        return {
            name: self._convert(Converter.to_form, name, value)
            for name, value in {**given, **others}.items()
        }

    def from_payload(self, payload: object) -> dict[str, Any]:
        """Every argument by its name, with the defaults filled in."""
        payload = {} if payload is None else payload
        if not isinstance(payload, dict):
            raise InvalidInput(
                f"The payload of {self._task} must be an object of its named arguments, but it is "
                f"{show(payload)}."
            )
        for name in payload:
            if name not in self.named and not self.others:
                raise InvalidInput(f"{self._task} takes no argument {show(name)}.")
        for name in self.required:
            if name not in payload:
                raise InvalidInput(f"{self._task} needs the argument {name!r}, which is missing.")
        defaults = {
            name: () if p.kind is p.VAR_POSITIONAL else p.default for name, p in self.named.items()
        }
        return defaults | {
            name: self._convert(Converter.from_form, name, form) for name, form in payload.items()
        }

    def as_call(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        args: list[Any] = []
        kwargs = dict(values)
        starred = any(p.kind is p.VAR_POSITIONAL for p in self.named.values())
        for name, p in self.named.items():
            if p.kind is p.VAR_POSITIONAL:
                args.extend(kwargs.pop(name))
            elif p.kind is p.POSITIONAL_ONLY or (starred and p.kind is p.POSITIONAL_OR_KEYWORD):
                args.append(kwargs.pop(name))
        return args, kwargs

    def _convert(self, convert: Callable[[Converter, Any], Any], name: str, value: object) -> Any:
        parameter = self.named.get(name) or self.others
        assert parameter
        if value is None and parameter.default is None:  # as in `limit: int = None`
            return None
        converter = self._converter(parameter, name)
        try:
            return convert(converter, value)
        except Exception as error:  # a validator is the user's code, and may raise anything
            wanted = inspect.formatannotation(converter.annotation)
            if converter.annotation is Any:
                wanted = "plain JSON, as one with no type annotation must be"
            raise InvalidInput(
                f"The argument {show(name)} of {self._task} is {show(value)}, which cannot be "
                f"passed as {wanted}: {error}."
            ) from None

    def _converter(self, parameter: Parameter, name: str) -> Converter:
        converters = self._converters_of(parameter)
        if converter := converters.get(name) or converters.get(None):
            return converter
        raise InvalidInput(f"{self._task} takes no argument {show(name)}.")

    def _converters_of(self, parameter: Parameter) -> dict[str | None, Converter]:
        """Resolved when it is first needed, by when the rest of the module has been defined."""
        if parameter.name not in self._converters:
            written = Any if parameter.annotation is parameter.empty else parameter.annotation
            try:
                holder = SimpleNamespace(__annotations__={"it": written})
                # Locals of its own, or typing reuses what the same text meant in another module.
                found = typing.get_type_hints(
                    holder, self._globals, self._locals, include_extras=True
                )["it"]
                converters = {
                    key: Converter(each) for key, each in _types(parameter, found).items()
                }
            except Exception as error:
                raise InvalidInput(
                    f"The annotation of the argument {parameter.name!r} of {self._task} cannot be "
                    f"resolved: {error}. Define or import the type at the top level of the task's "
                    "module, and not under TYPE_CHECKING."
                ) from None
            self._converters[parameter.name] = converters
        return self._converters[parameter.name]
