-- What becomes of a job when its run stops without completing.

-- Whether an online worker knows this job type. A declaration without a handler counts too, since the
-- workers that have the handler may be scaled to zero.
CREATE OR REPLACE FUNCTION _is_known(_queue text, _type text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM _online_worker
                   WHERE (_type = ANY (types) OR declared ? _type) AND (queues IS NULL OR _queue = ANY (queues)));
END $$;

-- The ways in which a run can stop. A run that was cut short says nothing about its job, which
-- therefore keeps its count of crashes and goes ahead of others of its priority.
CREATE OR REPLACE FUNCTION _outcome_rule(_outcome text) RETURNS TABLE (
    recorded_as text, uses_attempt boolean, is_crash boolean, cut_short boolean, keeps_slot boolean
) LANGUAGE sql IMMUTABLE AS $$
    SELECT recorded_as, uses_attempt, is_crash, cut_short, keeps_slot FROM (VALUES
    --   outcome      history      attempt crash  cut short  keeps a loose lane's slot
        ('failed',    'failed',    true,   false, false,     false),
        ('timed_out', 'timed_out', true,   false, false,     false),
        ('fatal',     'failed',    true,   false, false,     false),  -- with no further attempt
        ('deferred',  'deferred',  false,  false, false,     false),  -- the handler asked to go on later
        ('parked',    'deferred',  false,  false, false,     false),  -- until one of its waits is over
        ('cancelled', 'cancelled', false,  false, false,     false),
        ('released',  'released',  false,  false, true,      true),   -- the worker gave it back
        ('crashed',   'crashed',   false,  true,  true,      true),   -- its lease expired
        ('crashed_alone', 'crashed', false, true, true,      true),   -- the same, while it ran alone in quarantine
        ('unhandled', 'failed',    false,  false, true,      false)   -- no handler; due_at is when to give up
    ) AS rules (outcome, recorded_as, uses_attempt, is_crash, cut_short, keeps_slot)
    WHERE outcome = _outcome
$$;

-- Step 1: work out each job's counters and status. It writes nothing.
CREATE OR REPLACE FUNCTION _decide(_stopped stopped_run[], _now timestamptz) RETURNS settlement[]
LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT ROW(job.id, job.queue, job.lane, job.type, stopped, status, told.error, told.recorded_as,
                   uses_attempt OR is_crash, job.runs + (told.recorded_as IS NOT NULL)::int,
                   counted.attempts, counted.crashes, counted.crashes_alone, counted.unhandled_since,
                   _rank(job.priority, cut_short OR outcome = 'parked'),
                   status IN ('pending', 'retrying') AND (job.strict OR keeps_slot),
                   counted.max_attempts)::settlement
        FROM unnest(_stopped) stopped
        -- The lock waits for a cancel in progress, so that its request is seen.
        CROSS JOIN LATERAL (SELECT * FROM job WHERE id = (stopped.run).id FOR UPDATE) job
        CROSS JOIN LATERAL (SELECT * FROM _outcome_rule(outcome) LIMIT 1) rule
        CROSS JOIN LATERAL (
            SELECT job.attempts + uses_attempt::int AS attempts,
                   CASE WHEN cut_short THEN job.crashes + is_crash::int ELSE 0 END AS crashes,
                   CASE WHEN cut_short THEN job.crashes_alone + (outcome = 'crashed_alone')::int ELSE 0 END AS crashes_alone,
                   CASE WHEN outcome = 'unhandled' THEN coalesce(job.unhandled_since, _now) END
                       AS unhandled_since,
                   coalesce(job.max_attempts, (SELECT (declared -> job.type ->> 'max_attempts')::int FROM worker
                                               WHERE id = (stopped.run).worker_id), 3) AS max_attempts,
                   CASE WHEN is_crash OR outcome = 'timed_out' THEN coalesce(job.on_crash, (
                       SELECT declared -> job.type ->> 'on_crash' FROM worker WHERE id = (stopped.run).worker_id)) = 'dlq'
                   END AS must_not_rerun
        ) counted
        CROSS JOIN LATERAL (
            SELECT CASE
                WHEN job.cancel_requested OR outcome = 'cancelled' THEN 'cancelled'
                WHEN outcome = 'fatal' OR counted.crashes_alone >= 2 OR must_not_rerun THEN 'dlq'
                WHEN uses_attempt AND counted.attempts >= counted.max_attempts THEN 'dlq'
                WHEN CASE WHEN counted.unhandled_since + (due_at - _now) <= _now
                          THEN NOT _is_known(job.queue, job.type) END THEN 'dlq'
                WHEN uses_attempt OR is_crash OR (outcome = 'unhandled' AND job.retrying) THEN 'retrying'
                ELSE 'pending' END AS status
            OFFSET 0
        ) decided
        CROSS JOIN LATERAL (
            SELECT CASE WHEN status = 'dlq' AND counted.crashes_alone >= 2 THEN format(
                       E'Crashed: this job keeps killing its worker\n%s runs in a row were lost, '
                       'the last two of them while it ran on its own.', counted.crashes)
                   ELSE stopped.error END AS error,
                   -- A job that is only passed on has not run.
                   CASE WHEN outcome <> 'unhandled' OR status = 'dlq' THEN rule.recorded_as END AS recorded_as
        ) told);
END $$;

-- Step 2: write the history, the job's counters and the queue's counts.
CREATE OR REPLACE FUNCTION _record_runs(_settled settlement[], _now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH recorded AS (
        INSERT INTO run (job_id, number, token, worker_id, started_at, ended_at, outcome, error, traceback)
        SELECT id, runs, (stopped).run.token, (stopped).run.worker_id, (stopped).run.started_at, _now,
               recorded_as, error, (stopped).traceback
        FROM unnest(_settled) WHERE recorded_as IS NOT NULL
    ), trimmed AS (
        DELETE FROM run WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM run WHERE job_id = id AND number = runs - 100)
            FROM unnest(_settled) WHERE runs > 100))
    ), counted AS (
        UPDATE job
        SET runs = new.runs, attempts = new.attempts, crashes = new.crashes, crashes_alone = new.crashes_alone,
            deferrals = deferrals + (recorded_as IS NOT DISTINCT FROM 'deferred')::int,
            retrying = status = 'retrying',
            unhandled_since = new.unhandled_since, cursor = coalesce((stopped).cursor, cursor),
            output_kept = CASE WHEN (stopped).cursor IS NULL THEN output_kept ELSE _last_output(job.id) END,
            max_attempts = CASE WHEN is_failure THEN new.max_attempts ELSE job.max_attempts END,
            setback = CASE WHEN NOT is_failure THEN setback WHEN cursor IS NOT NULL THEN
                ARRAY[_cursor_mark(cursor::text), new.attempts, new.crashes, new.crashes_alone] END,
            queued_runs = CASE WHEN (stopped).outcome <> 'parked' OR expires_at IS NULL THEN queued_runs
                               WHEN _has_only_queued(job) THEN new.runs ELSE queued_runs END
        FROM (SELECT *, (SELECT ctid FROM job WHERE id = settled.id) AS job_row
              FROM unnest(_settled) settled OFFSET 0) new
        WHERE job.ctid = job_row RETURNING job.id, expires_at, queued_runs = job.runs AS may_expire
    ), expiring AS (
        INSERT INTO expiry (expires_at, job_id) SELECT expires_at, id FROM counted WHERE may_expire
        ON CONFLICT DO NOTHING
    )
    INSERT INTO tally (queue, retrying, failures)
    SELECT queue, count(*) FILTER (WHERE status = 'retrying'), count(*) FILTER (WHERE is_failure)
    FROM unnest(_settled) WHERE is_failure OR status = 'retrying' GROUP BY queue;
    PERFORM _forget_failures(
        array_agg(id) FILTER (WHERE recorded_as IN ('failed', 'timed_out') OR (stopped).outcome = 'deferred'),
        array_agg(id) FILTER (WHERE recorded_as IN ('released', 'cancelled')))
    FROM unnest(_settled) WHERE (stopped).outcome <> 'parked' AND (SELECT true FROM journal WHERE job_id = id LIMIT 1)
    HAVING count(*) > 0;
    PERFORM _restart_output(array_agg(id)) FROM unnest(_settled)
    WHERE status IN ('pending', 'retrying') AND (stopped).outcome NOT IN ('parked', 'unhandled')
      AND (SELECT true FROM output WHERE job_id = id LIMIT 1) HAVING count(*) > 0;
    -- A run that was cut short is about to ask again, and keeps its place.
    PERFORM _give_up_tickets(array_agg(id)) FROM unnest(_settled)
    WHERE status IN ('pending', 'retrying') AND (stopped).outcome IN ('failed', 'timed_out', 'deferred') HAVING count(*) > 0;
END $$;

-- Step 3: put each job where it goes next, and free the slots that are not kept.
CREATE OR REPLACE FUNCTION _place_jobs(_settled settlement[], _now timestamptz) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    _endings ending[];
BEGIN
    WITH put_off AS (
        INSERT INTO scheduled (id, rank, due_at, position, queue, lane, unhandled, awaiting)
        SELECT id, rank, greatest(CASE WHEN (stopped).outcome = 'parked' THEN _park(id, (stopped).run.token)
                                       ELSE (stopped).due_at END, _now),
               CASE WHEN keeps_slot THEN (stopped).run.position END, queue, lane,
               CASE WHEN (stopped).outcome = 'unhandled' THEN type END, (stopped).outcome = 'parked'
        FROM unnest(_settled) WHERE status IN ('pending', 'retrying')
    ), noted AS (
        -- What they wait for may have come while they ran.
        INSERT INTO note (id, waiters) SELECT nextval('tick'), array_agg(id) FROM unnest(_settled)
        WHERE (stopped).outcome = 'parked' HAVING count(*) > 0
    ), signalled AS (
        INSERT INTO signal (id, queue, lane, freed)
        SELECT nextval('tick'), queue, lane, count(*) FROM unnest(_settled)
        WHERE lane IS NOT NULL AND NOT keeps_slot GROUP BY queue, lane
    )
    SELECT array_agg(_ending(id, queue, status, error)) INTO _endings
    FROM unnest(_settled) WHERE status NOT IN ('pending', 'retrying');
    IF _endings IS NOT NULL THEN
        PERFORM _end_jobs(_endings);
    END IF;
    PERFORM _notify('work', queue) FROM unnest(_settled) GROUP BY queue;
END $$;

-- Settles runs whose rows the caller has deleted. Returns a settlement for each, in the same order.
CREATE OR REPLACE FUNCTION _settle_runs(_stopped stopped_run[]) RETURNS settlement[]
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _settled settlement[] := _decide(_stopped, _now);
BEGIN
    PERFORM _record_runs(_settled, _now);
    PERFORM _place_jobs(_settled, _now);
    RETURN _settled;
END $$;

-- The job's status if this very run was recorded before: its reply was lost, or it completed in its
-- handler's transaction. Null if the run was fenced.
CREATE OR REPLACE FUNCTION _recorded_status(_id bigint, _token bigint, _worker bigint) RETURNS text
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT status FROM _place WHERE id = _id AND (
            (status, token, worker_id) = ('completed', _token, _worker)
            OR EXISTS (SELECT FROM run WHERE (job_id, token, worker_id) = (_id, _token, _worker)
                                         AND outcome <> 'crashed')));
END $$;

-- Returns a fate for each outcome: the job's status, 'refused', or 'busy' to try again.
CREATE OR REPLACE FUNCTION _finish_runs(_worker bigint, _outcomes json) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz;
    _stopped stopped_run[];
    _places bigint[];
    _given bigint;
    _settled settlement[];
    _statuses jsonb;  -- by place
BEGIN
    PERFORM nextval('tick');  -- the floor on due times counts on this coming before the clock is read
    _now := clock_timestamp();
    WITH given AS (
        SELECT * FROM ROWS FROM (json_to_recordset(_outcomes) AS (
            id bigint, token bigint, outcome text, delay float8, until timestamptz, error text,
            traceback text, cursor text)) WITH ORDINALITY
    ), owned AS MATERIALIZED (
        SELECT given.*, held.ctid AS held_row FROM given CROSS JOIN LATERAL (
            SELECT ctid FROM running WHERE id = given.id AND token = given.token AND worker_id = _worker
            FOR UPDATE SKIP LOCKED
        ) held
    ), taken AS (
        DELETE FROM running USING owned WHERE ctid = held_row
        RETURNING running.id, ordinality AS place, _stopped_run(
            running, outcome, due_at => coalesce(until, _now + _seconds(coalesce(delay, 0))),
            error => error, traceback => traceback, cursor => cursor::json) AS stopped
    )
    SELECT array_agg(stopped ORDER BY id), array_agg(place ORDER BY id), (SELECT count(*) FROM given)
    INTO _stopped, _places, _given FROM taken;
    _settled := _settle_runs(_stopped);
    IF cardinality(_places) = _given THEN
        RETURN ARRAY(SELECT status FROM unnest(_places, _settled) ORDER BY unnest);
    END IF;
    SELECT jsonb_object_agg(unnest, status) INTO _statuses FROM unnest(_places, _settled);
    RETURN ARRAY(
        SELECT coalesce(_statuses ->> ordinality::text, CASE WHEN _owns(id, token, _worker) THEN 'busy' END,
                        _recorded_status(id, token, _worker), 'refused')
        FROM ROWS FROM (json_to_recordset(_outcomes) AS (id bigint, token bigint)) WITH ORDINALITY);
END $$;
