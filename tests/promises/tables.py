"""Writes the second part of docs/explanation/tables.md: `python -m tests.promises.tables`."""

import re

import psycopg

import towpath
from towpath.embedded import throwaway

from tests.support import ROOT

PAGE = ROOT / "docs/explanation/tables.md"
_START = "<!-- generated -->"
_COLUMNS = """
    SELECT relname, attname,
           format_type(atttypid, NULL) || CASE WHEN attnotnull THEN '' ELSE '?' END
    FROM pg_class c JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    WHERE relnamespace = 'towpath'::regnamespace AND relkind = 'r' ORDER BY relname, attnum
"""
_INDEXES = (
    "SELECT tablename, indexdef FROM pg_indexes WHERE schemaname = 'towpath' ORDER BY indexname"
)


def comments():
    """By table and column: the comment at the end of the line that made the column."""
    found, table = {}, None
    for path in sorted((ROOT / "src/towpath/storage/schema/sql/migrations").iterdir()):
        for line in path.read_text().splitlines():
            if named := re.match(r"(?:CREATE (?:UNLOGGED )?|ALTER )TABLE (\w+) ?", line):
                table, line = named[1], line[named.end() :]
            if column := re.match(r"\s*(?:ADD |ALTER |RENAME \w+ TO )?(\w+)\b.*  -- (.*)", line):
                found[table, column[1]] = column[2]
    return found


def columns_of(url):
    tables = {}
    with psycopg.connect(url) as connection:
        for table, column, type in connection.execute(_COLUMNS):
            type = type.replace("timestamp with time zone", "timestamptz")
            tables.setdefault(table, []).append(
                (column, type.replace("double precision", "float8"))
            )
    return tables


def page(url):
    with psycopg.connect(url) as connection:
        indexes = connection.execute(_INDEXES).fetchall()
    said, lines = comments(), []
    for table, columns in columns_of(url).items():
        lines.append(f"\n{table}")
        for column, type in columns:
            lines.append(f"    {column:18}{type:14}{said.get((table, column), '')}".rstrip())
        for definition in (definition for owner, definition in indexes if owner == table):
            kind = "UNIQUE" if "UNIQUE" in definition else "INDEX"
            lines.append(f"    {kind} {definition.partition(' USING btree ')[2]}")
    body = "\n".join(lines).strip()
    return f"{PAGE.read_text().partition(_START)[0]}{_START}\n\n```text\n{body}\n```\n"


if __name__ == "__main__":
    with throwaway() as url, towpath.Queue(url) as queue:
        queue.sync.migrate()
        PAGE.write_text(page(url))
