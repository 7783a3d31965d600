"""At ten times the size of any shape, the work costs at most half as much again."""

import pytest

from tests.costs.meter import Meter
from tests.costs.table import rows


@pytest.fixture(scope="module")
def meter(clone, template):
    with clone(template) as (_, url), Meter(url) as meter:
        yield meter


@pytest.mark.parametrize("row", rows(), ids=lambda row: row.name)
def test_cost_stays_flat(meter, row):
    def costs(size):
        row.run(meter.start_afresh(), size)
        assert meter.costs, "the row measured nothing"
        return meter.costs

    small, large = costs(row.size), costs(row.size * 10)
    both = {unit: (round(small[unit], 2), round(large[unit], 2)) for unit in small}
    print(row.name, both)  # for `pytest -s`
    assert meter.check() == []
    assert not {unit: both[unit] for unit in small if large[unit] > small[unit] * 1.5}
