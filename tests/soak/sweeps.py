"""The checks that span jobs, over rows that are sorted on disk."""

from itertools import groupby, tee
from operator import itemgetter

from tests.ledger_checks import occupancy, overtakes


def check_caps(spans, findings):
    """`spans` is sorted by scope and start. A scope is a lane, a queue or a named lease."""
    for (scope, cap), group in groupby(spans, itemgetter(0, 1)):
        rows, copy = tee(group)
        entries = occupancy(row[2:5] for row in copy)
        peak = last_token = 0
        for (*_, token), (start, job_id, others) in zip(rows, entries, strict=True):
            if len(others) >= cap:
                some = sorted(others)[:10]
                message = f"job {job_id} joined {some} in {scope}, whose cap is {cap}"
                findings.breach("overshoot", f"{message}, at {start:.3f}")
            peak = max(peak, len(others) + 1)
            if token is not None and cap == 1:
                if token <= last_token:
                    message = f"job {job_id} held {scope} with token {token}, after {last_token}"
                    findings.breach("disorder", message)
                last_token = token
        findings.counts["caps"] += 1
        findings.counts["caps reached"] += peak >= cap


def check_order(turns, findings):
    """`turns` is sorted by lane, the time that each enqueue began, and the place in its batch."""
    for (lane, cap), rows in groupby(turns, itemgetter(0, 1)):
        for job_id, start, others in overtakes((row[2:] for row in rows), cap):
            message = f"job {job_id} started in {lane} while {others} were ahead of it"
            findings.breach("disorder", f"{message}, at {start:.3f}")
