"""What the migration makes of format 1's debounce keys and ended jobs."""

import gzip
from pathlib import Path

import psycopg

from towpath import Queue
from towpath.storage.calls import maintenance

from tests.proofs.driver import Session


def test_its_debounced_jobs_are_lined_up_and_no_default_prunes_its_ended_ones(empty_url):
    with psycopg.connect(empty_url) as connection:
        connection.execute(
            gzip.decompress(Path(__file__).with_name("version_1.sql.gz").read_bytes())
        )
    with Queue(empty_url) as queue, Session(empty_url) as session:
        session.sql("UPDATE towpath.ended SET ended_at = '2000-01-01Z'")
        stored = session.sql("SELECT id FROM towpath.job ORDER BY id")
        queue.sync.migrate()
        assert session.sql("SELECT type FROM towpath.debounce") == [("debounced",)]
        assert not session.run(maintenance.prune_jobs(None, 100, given=False))
        assert session.sql("SELECT id FROM towpath.job ORDER BY id") == stored
