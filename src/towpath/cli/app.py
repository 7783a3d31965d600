"""Loading the user's Queue from `module:attribute` or `path/to/file.py:attribute`."""

import functools
import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import click

import towpath
from towpath.errors import TowpathError

if TYPE_CHECKING:
    from towpath.api.queue import Queue


def load(app: str) -> "Queue":
    where, _, attribute = app.partition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    if path := _file_of(app):
        module = _import_file(path)
    elif all(part.isidentifier() for part in where.replace("-", "_").split(".")):
        if attribute.startswith("//"):
            raise click.ClickException("APP names a Queue. Give a URL with --database-url.")
        module = _import(where)
    else:
        raise click.ClickException(
            f"{app!r} does not name a Queue. Write module:attribute, as in app:queue, or the path "
            "of a Python file."
        )
    from towpath.api.core import core_of

    queue, attribute = _find(module, where, attribute)
    core_of(queue).app_name = f"{module.__name__}:{attribute}"
    return queue


def source_folders(app: str | None) -> list[Path]:
    file = _file_of(app or "")
    return [Path.cwd(), *([file.absolute().parent] if file else [])]


def _file_of(app: str) -> Path | None:
    where = app.partition(":")[0]
    return Path(where) if where.endswith(".py") or os.sep in where else None


def _import_file(path: Path) -> ModuleType:
    """Under the name that `import` would give it, which a child process can import too."""
    if path.suffix != ".py" or not os.path.isfile(path):
        raise click.ClickException(f"There is no Python file {str(path)!r} in {os.getcwd()}.")
    path = Path(os.path.abspath(path))
    folder, names = path.parent, [] if path.stem == "__init__" else [path.stem]
    while (folder / "__init__.py").is_file() and folder.name:
        folder, names = folder.parent, [folder.name, *names]
    sys.path.insert(0, str(folder))
    module = None if "." in path.stem else _import(".".join(names))
    if module is None or not path.samefile(getattr(module, "__file__", None) or folder):
        raise click.ClickException(
            f"Python cannot import {path.name} by its name, which has a dot in it or belongs to "
            "another module. Rename the file."
        )
    return module


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except TowpathError as error:
        frames = traceback.extract_tb(error.__traceback__)
        line = [frame for frame in frames if frame.name == "<module>"][-1]
        raise click.ClickException(f"{line.filename}, line {line.lineno}: {error}") from None
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise click.ClickException(
                f"There is no module {name!r} in {os.getcwd()} or among the installed packages. "
                "Run this from your project's folder, or give the path of the file."
            ) from None
        # The fault is in the user's code, so its traceback is what they need.
        trace = error.__traceback__
        while trace and trace.tb_frame.f_code.co_name != "<module>":
            trace = trace.tb_next
        details = "".join(traceback.format_exception(type(error), error, trace)).rstrip()
        raise click.ClickException(f"Importing {name!r} failed.\n{details}") from None


def _find(module: ModuleType, where: str, attribute: str) -> "tuple[Queue, str]":
    """The Queue, and the attribute that has it."""
    queues = {
        name: value for name, value in vars(module).items() if isinstance(value, towpath.Queue)
    }
    choices = " or ".join(f"{where}:{name}" for name in queues)
    advice = f"Use {choices}." if queues else "Add `queue = towpath.Queue()` to it."
    if not attribute:
        if len(set(queues.values())) == 1:
            return next((queue, name) for name, queue in queues.items())
        raise click.ClickException(
            f"{where} has {'more than one' if queues else 'no'} Queue. {advice}"
        )
    try:
        found: object = functools.reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise click.ClickException(f"{where} has no attribute {attribute!r}. {advice}") from None
    if not isinstance(found, towpath.Queue):
        raise click.ClickException(
            f"{where}:{attribute} is of type {type(found).__name__}, not a towpath Queue. {advice}"
        )
    return found, attribute
