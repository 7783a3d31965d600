"""Every Python block in the README and the docs runs, in order, as one program for each page."""

import re

import pytest

from tests.support import PATIENCE, ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

# Allows `await` at the top level, as in `python -m asyncio`.
RUNNER = """
import ast, asyncio, inspect, pathlib, sys
_source = pathlib.Path(sys.argv[1]).read_text()
_code = compile(_source, sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if inspect.iscoroutine(_running := eval(_code, globals())):
    asyncio.run(_running)
"""


# The tutorial is several files and a shell session, so it has a test of its own.
PROGRAMS = [page for page in PAGES if BLOCK.search(page.read_text()) and page.stem != "tutorial"]


@pytest.mark.parametrize("page", PROGRAMS, ids=lambda page: page.name)
def test_a_pages_examples_run(page, url, processes, tmp_path):
    program = "\n".join(BLOCK.findall(page.read_text()))
    if "django" in program:
        pytest.importorskip("django", reason="Django 6 needs Python 3.12")
    (tmp_path / "page.py").write_text(program)
    process = processes.start(
        "-c", RUNNER, "page.py", env={"TOWPATH_DATABASE_URL": url}, cwd=tmp_path
    )
    assert process.wait(PATIENCE) == 0
    assert "never awaited" not in process.output()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?://|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_sql_pages_examples_run(sql):
    page = (ROOT / "docs/reference/sql.md").read_text()
    for block in re.findall(r"^```sql\n(.*?)^```", page, re.MULTILINE | re.DOTALL):
        sql(block)
    assert sql("SELECT type, lane FROM towpath.jobs ORDER BY id") == [
        ("confirm-order", "orders:acme"),
        ("send-email", None),
    ]
