"""The public surface, as one fact a line. `python -m tests.promises.surface` prints it.

A line says one thing that a program may rely on, so adding an optional argument or a field adds a
line and changes none.
"""

import importlib
import importlib.util
import inspect
import typing

import click
import psycopg

import towpath
from towpath.cli import main
from towpath.dashboard import app as dashboard
from towpath.embedded import throwaway

MODULES = [
    "towpath",
    "towpath.dashboard",
    "towpath.integrations.opentelemetry",
    "towpath.integrations.probes",
    "towpath.integrations.prometheus",
    "towpath.logs",
    "towpath.testing",
]
DJANGO = "towpath.integrations.django"
# Users are handed these, and never make one.
NOT_CONSTRUCTED = {
    *("Batch", "DeclaredTask", "Job", "Joined", "Lease", "Page", "Spending", "Task"),
    *("Family", "QuotaInfo", "TypeInfo"),
}


def python():
    for name in [*MODULES, DJANGO] if importlib.util.find_spec("django") else MODULES:
        module = importlib.import_module(name)
        for export in module.__all__:
            yield from _describe(f"{name}.{export}", getattr(module, export))


def _describe(path, value):
    yield path
    if not inspect.isclass(value):
        yield from _parameters(path, value)
        return
    if issubclass(value, BaseException):
        yield from (f"{path} is a {base.__name__}" for base in value.__mro__[1:-2])
        return
    is_record = value.__module__ == "towpath.model.records"
    if not is_record and value.__name__ not in NOT_CONSTRUCTED and "__init__" in vars(value):
        yield from _parameters(path, value)
    ours = [base for base in value.__mro__ if base.__module__.startswith("towpath")]
    members = {name for base in ours for name in vars(base) if not name.startswith("_")}
    for name in sorted(members | set(getattr(value, "__dataclass_fields__", ()))):
        yield f"{path}.{name}"
        if inspect.isfunction(member := inspect.getattr_static(value, name, None)):
            yield from _parameters(f"{path}.{name}", member)


def _parameters(path, function):
    if inspect.iscoroutinefunction(inspect.unwrap(function)):
        yield f"{path} is awaited"
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, parameter in enumerate(parameters, 1):
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            [options] = typing.get_args(parameter.annotation)
            yield from (f"{path}({option}=...)" for option in options.__annotations__)
        elif parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            yield f"{path}({'*' * (1 + (parameter.kind is parameter.VAR_KEYWORD))}{parameter.name})"
        else:
            position = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{place}: "
            default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
            default = "=..." if " at 0x" in default else default
            yield f"{path}({position}{parameter.name}{default})"


def commands():
    for name, command in main.commands.items():
        yield f"$ towpath {name}"
        for parameter in command.params:
            if isinstance(parameter, click.Argument):
                yield f"$ towpath {name} {parameter.name.upper()}"
            elif not parameter.hidden:
                flags = parameter.opts + parameter.secondary_opts
                yield from (f"$ towpath {name} {flag}" for flag in flags)


def routes():
    yield from (f"GET {path}" for path in dashboard.PAGES | dashboard.FORMS)
    yield from (f"POST {path}" for path in dashboard.ACTIONS)


def sql(url):
    with psycopg.connect(url) as connection:
        for (line,) in connection.execute(r"""
            SELECT format('view %s: %s %s', relname, attname, format_type(atttypid, NULL))
            FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
            WHERE relnamespace = 'towpath'::regnamespace AND relkind = 'v' AND relname !~ '^_'
            UNION ALL
            SELECT format('function %s: %s: %s %s', proname, place, name, format_type(type, NULL))
            FROM pg_proc,
                 unnest(proargnames, proargtypes::oid[]) WITH ORDINALITY a (name, type, place)
            WHERE pronamespace = 'towpath'::regnamespace AND proname !~ '^_'
        """):
            yield line


def everything(url):
    return {*python(), *commands(), *routes(), *sql(url)}


if __name__ == "__main__":
    with throwaway() as url, towpath.Queue(url) as queue:
        queue.sync.migrate()
        print(*sorted(everything(url)), sep="\n")
