"""The page that shows the tables is true to the migrations."""

import re

from tests.promises import tables


def test_the_columns_and_indexes_are_up_to_date(url):
    assert tables.PAGE.read_text() == tables.page(url), "run: python -m tests.promises.tables"


def test_the_overview_names_each_table_once(url):
    rows = re.findall(r"^\| (`.*?) \|", tables.PAGE.read_text(), re.MULTILINE)
    assert sorted(re.findall(r"`(\w+)`", " ".join(rows))) == sorted(tables.columns_of(url))
