from datetime import UTC, datetime, timedelta

import pytest

from towpath.dashboard import charts
from towpath.model import words
from towpath.model.records import Activity, Minute


@pytest.mark.parametrize(
    ("seconds", "text"),
    [
        (0, "0 s"),
        (0.0421, "42 ms"),
        (0.9999, "1 s"),
        (9.97, "10 s"),
        (59.6, "1 min"),
        (3725, "1 h 2 min"),
        (86400 * 1200 + 59, "1,200 d"),
    ],
)
def test_a_duration_has_at_most_two_units(seconds, text):
    assert words.duration(seconds) == text


def test_minutes_fall_into_their_bars_and_waits_are_weighted_by_starts():
    now = datetime(2026, 3, 1, 12, 25, 30, tzinfo=UTC)

    def minute(ago, started, waited):
        return Minute(now.replace(second=0) - timedelta(minutes=ago), started, started, 0, waited)

    activity = Activity(
        now, [minute(1500, 999, 0), minute(6, 20, 0), minute(5, 1, 100), minute(0, 39, 20)]
    )
    throughput, failures, wait = charts.draw(activity, charts.SPANS["day"])

    assert (throughput.headline, throughput.top, failures.top) == ("60", "40", None)
    assert [bar.height for bar in throughput.bars[-3:]] == [0, 50, 100]
    assert (wait.headline, wait.bars[-1].at, wait.bars[-1].value) == ("2 s", "12:20", "3 s")
