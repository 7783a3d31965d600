"""A private attribute of the standard library or of Django can change in any of their releases."""

import ast

from tests.support import ROOT

SOURCE = ROOT / "src/towpath"
# Documented, in spite of the underscore. The last is how a view opts out of ATOMIC_REQUESTS.
PUBLIC = {"_exit", "_replace", "_asdict", "_fields", "_meta", "_non_atomic_requests"}
OF_PROMETHEUS = {"_collector_to_names"}  # a registry has no public list of its collectors


def is_private(name):
    return isinstance(name, str) and name.startswith("_") and not name.endswith("__")


def private_names(tree):
    """The attributes that a module uses, and the names that it defines."""
    used, defined = set(), set()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(value=ast.Name("self" | "cls"), attr=name, ctx=ast.Store()):
                defined.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                defined.add(name)
            case ast.Name(name, ast.Store()):
                defined.add(name)
            case ast.Attribute(attr=name):
                used.add(name)
            case ast.Call(ast.Name("getattr" | "hasattr" | "setattr"), [_, ast.Constant(name), *_]):
                used.add(name)
            case ast.ImportFrom(names=names):
                used.update(each.name for each in names)
    return set(filter(is_private, used)), defined


def test_only_the_module_that_sees_what_a_task_awaits_uses_the_private_names_of_others():
    found = {
        str(path.relative_to(SOURCE)): private_names(ast.parse(path.read_text()))
        for path in SOURCE.rglob("*.py")
    }
    ours = PUBLIC.union(OF_PROMETHEUS, *(defined for _, defined in found.values()))
    foreign = {path: used - ours for path, (used, _) in found.items() if used - ours}
    assert list(foreign) == ["handler/awaiting.py"], foreign
