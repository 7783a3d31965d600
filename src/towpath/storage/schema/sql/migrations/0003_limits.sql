-- Fair lines for quotas and named leases (sql/lines), the margin of a quota's windows, and `on_crash`.

-- A wait of the kind 'quota' or 'lease' is a ticket. lines/tickets.sql explains its `turn`.
ALTER TABLE wait
    ADD priority bigint,  -- these three name its share of the line
    ADD queue    text COLLATE "C",
    ADD lane     text COLLATE "C",
    ADD call     bigint,  -- numbers the calls that are out
    ADD party    bigint[];  -- the other jobs of its batch, which are woken with it
DROP INDEX wait_in_line;
-- The jobs that were in a line are woken, and line up again at their old positions.
WITH woken AS (UPDATE wait SET turn = NULL WHERE turn IS NOT NULL RETURNING job_id)
INSERT INTO note (id, waiters)
SELECT nextval('tick'), array_agg(job_id)
FROM (SELECT job_id, row_number() OVER () / 1000 AS part FROM woken) parts GROUP BY part;
-- Every ticket has a priority. Saying so keeps the planner from reading this whole index for one job's tickets.
CREATE INDEX wait_in_line ON wait (kind, name, priority, queue, lane, turn, position)
    WHERE turn IS NOT NULL AND priority IS NOT NULL;
CREATE INDEX wait_called ON wait (kind, name, call) WHERE turn = 'called';
CREATE INDEX wait_with_ticket ON wait (job_id) WHERE turn IS NOT NULL;

-- One line. Like a lane's state, the rows of this table and the next two are replaced, and read newest first.
CREATE TABLE line_state (
    stalled     jsonb,  -- by queue: until when its workers count as too busy to answer a call
    version     bigint,
    priority    bigint,  -- no share of a higher priority is awake; null if none is at all
    call_floor  bigint,  -- no call up to this is still out; null if none is at all
    grant_floor bigint,  -- for a lease: no grant up to this token is left
    alarm_id    bigint,
    idle_since  timestamptz,
    kind        text COLLATE "C",
    name        text COLLATE "C",
    PRIMARY KEY (kind, name, version)
);
CREATE INDEX line_state_idle ON line_state (idle_since) WHERE idle_since IS NOT NULL;

-- The part of a line that has one priority.
CREATE TABLE line_tier (
    version     bigint,
    priority    bigint,
    clock       float8 NOT NULL,  -- the tag of the share that was served last
    arrival     bigint NOT NULL,  -- and its arrival
    unlaned_tag float8 NOT NULL,  -- the next tag for jobs with no lane, of whichever queue
    idle_since  timestamptz,
    kind        text COLLATE "C",
    name        text COLLATE "C",
    PRIMARY KEY (kind, name, priority, version)
);
CREATE INDEX line_tier_idle ON line_tier (idle_since) WHERE idle_since IS NOT NULL;

-- The tickets of one lane in a tier. Shares are served in the order of tag and arrival.
CREATE TABLE line_share (
    version    bigint,
    priority   bigint,
    tag        float8 NOT NULL,
    stride     float8 NOT NULL,  -- what its last call added to its tag
    arrival    bigint,  -- null unless it is awake
    passed     int NOT NULL,  -- its jobs that were woken with no room kept, and have yet to ask again
    nap        float8,  -- while it sleeps: the seconds after which it is looked at again
    alarm_id   bigint,
    idle_since timestamptz,
    floors     jsonb NOT NULL,  -- for each `turn` that it has tickets with: a position before the first
    kind       text COLLATE "C",
    name       text COLLATE "C",
    queue      text COLLATE "C",
    lane       text COLLATE "C",  -- empty for the jobs that have none
    PRIMARY KEY (kind, name, priority, queue, lane, version)
);
CREATE INDEX line_share_in_turn ON line_share (kind, name, priority, tag, arrival) WHERE arrival IS NOT NULL;
CREATE INDEX line_share_idle ON line_share (idle_since) WHERE idle_since IS NOT NULL;

DROP TABLE alarm CASCADE;
-- "Look at this line then." With a share, that is to be woken; with a job, its ticket is to be dropped.
CREATE TABLE alarm (
    id       bigint PRIMARY KEY,
    ring_at  timestamptz NOT NULL,
    priority bigint,
    job_id   bigint,
    token    bigint,  -- of the run that took the ticket
    keeps_position boolean,
    kind     text COLLATE "C" NOT NULL,
    name     text COLLATE "C" NOT NULL,
    queue    text COLLATE "C",
    lane     text COLLATE "C"
);
CREATE INDEX alarm_by_time ON alarm (ring_at);

DO $$
DECLARE
    _table text;
BEGIN
    FOREACH _table IN ARRAY ARRAY['line_state', 'line_tier', 'line_share', 'alarm'] LOOP
        EXECUTE format(
            'ALTER TABLE %I SET (autovacuum_vacuum_scale_factor = 0.01, '
            'autovacuum_vacuum_threshold = 1000, vacuum_index_cleanup = on, vacuum_truncate = false)', _table);
    END LOOP;
END $$;

-- A draw's `at` now includes the margin, so rows no longer leave the window in the order of their ids.
ALTER TABLE draw
    DROP counted_to,
    ADD left_by timestamptz;  -- the rows up to this `at` have left `used`
CREATE INDEX draw_by_time ON draw (quota, unit, at);

-- The defaults are set apart, since adding one with its column would rewrite the table.
ALTER TABLE lane_state ADD stored_at timestamptz;
ALTER TABLE lane_state ALTER stored_at SET DEFAULT clock_timestamp();
ALTER TABLE quota_total ADD stored_at timestamptz DEFAULT now();
ALTER TABLE quota ADD review_at timestamptz DEFAULT now() + interval '1 day';  -- when to ask if it is still in use
CREATE INDEX quota_to_review ON quota (review_at);
ALTER TABLE spent ADD waited float8;  -- the seconds that its requests have stood in line
CREATE INDEX lane_paused ON lane (queue, key) WHERE paused;
ALTER TABLE total ADD changed_at timestamptz DEFAULT now();
-- So that reading it does not pass over the pages that folding has emptied.
CREATE INDEX tally_by_queue ON tally (queue);

ALTER TABLE job
    ADD on_crash text,  -- 'retry' or 'dlq'; null leaves it to the worker's declaration
    ADD sleepers bigint[];  -- later jobs of its dedup key, to wake when it starts or ends

ALTER TABLE scheduled ADD is_behind boolean;  -- a claim has put it off because of its dedup key

-- `enqueue` gains an argument; 0002_jobs_that_wait.sql says why the old form may have to stay.
DO $$
DECLARE
    _old regprocedure := (SELECT oid FROM pg_proc
                          WHERE proname = 'enqueue' AND pronamespace = to_regnamespace('@schema@'));
BEGIN
    IF _old IS NOT NULL THEN
        BEGIN
            EXECUTE format('DROP FUNCTION %s', _old);
        EXCEPTION WHEN dependent_objects_still_exist THEN
            EXECUTE format('ALTER FUNCTION %s RENAME TO enqueue_v2', _old);
        END;
    END IF;
END $$;

-- Their results have changed.
DROP FUNCTION IF EXISTS _fold_notes(bigint), _wake(bigint[]), _queue_room(text, jsonb, int),
                        _choose(text[], jsonb, int, bigint, bigint), _complete_runs(bigint, json);
