-- The shapes in which steps hand sets of rows to each other. No table uses them, so they are made
-- afresh with the functions. Each has one function that builds it from named fields.

DROP TYPE IF EXISTS new_job, ending, stopped_run, settlement, quota_window CASCADE;

-- A job as a producer describes it (model/options.py). What is left out takes its default.
CREATE TYPE new_job AS (
    type text, queue text, priority int, max_attempts int, delay float8, run_at timestamptz,
    timeout float8, lease_duration float8,
    headers text,  -- JSON in a string, since PostgreSQL cannot take apart a document that holds \u0000
    lane text, cap int, strict boolean, pause_on_dlq boolean, rate_limit int, rate_per float8,
    dedup_key text, dedup_mode text, dedup_window float8, dedup_max_wait float8,
    dependencies bigint[],  -- ids, or if negative the places of jobs in the same call
    allow_failures boolean, on_failure json, expires_in float8, expires_at timestamptz,
    hooks_behind text[], schedule text, on_crash text
);

-- The due time of a job that waits with no timeout. Python's datetime cannot hold 'infinity'.
CREATE OR REPLACE FUNCTION _never() RETURNS timestamptz
LANGUAGE sql IMMUTABLE AS $$ SELECT '9999-12-31 00:00Z'::timestamptz $$;

-- A job that is over. The run's fields and the result are for one that completed. `error` is its
-- last run's, and `reason` is for an ending that no run led to.
CREATE TYPE ending AS (
    id bigint, queue text, status text, error text, result json, token bigint, worker_id bigint,
    started_at timestamptz, reason text
);

CREATE FUNCTION _ending(
    id bigint, queue text, status text, error text = NULL, result json = NULL, token bigint = NULL,
    worker_id bigint = NULL, started_at timestamptz = NULL, reason text = NULL
) RETURNS ending LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(id, queue, status, error, result, token, worker_id, started_at, reason)::ending
$$;

-- A run that is over and did not complete.
CREATE TYPE stopped_run AS (
    run running, outcome text, due_at timestamptz, error text, traceback text, cursor json
);

CREATE FUNCTION _stopped_run(
    run running, outcome text, due_at timestamptz = NULL, error text = NULL, traceback text = NULL,
    cursor json = NULL
) RETURNS stopped_run LANGUAGE sql IMMUTABLE AS $$
    SELECT ROW(run, outcome, due_at, error, traceback, cursor)::stopped_run
$$;

-- What has been decided for the job of such a run; _decide builds it.
CREATE TYPE settlement AS (
    id bigint, queue text, lane text, type text, stopped stopped_run, status text, error text,
    recorded_as text,  -- the outcome in its history, or null for none
    is_failure boolean, runs int, attempts int, crashes int, crashes_alone int, unhandled_since timestamptz,
    rank bigint, keeps_slot boolean, max_attempts int
);

-- One limited unit of a quota, as it stands; _quota_windows builds it. A lease has one too, whose unit
-- is 'holders' and whose limit comes with each ticket.
CREATE TYPE quota_window AS (
    quota text, unit text, rate_limit int, per float8,
    declared int, overridden boolean,  -- the limit that the code gives, and whether an operator's wins
    used numeric, left_by timestamptz,  -- as in `draw`
    promised numeric,  -- to jobs that were called
    has_line boolean,
    frees_at timestamptz  -- for a lease: when the first grant expires
);
