-- What an operator does to jobs: cancel, hurry, replay and purge.

-- While a job's row is locked, no run of it can end except by completing. The lock is not the strongest,
-- which would wait for every open transaction that the job stands in for (produce/duplicates.sql).
CREATE OR REPLACE FUNCTION _lock_job(_id bigint) RETURNS job LANGUAGE plpgsql AS $$
DECLARE
    _job job;
BEGIN
    SELECT * INTO _job FROM job WHERE id = _id FOR NO KEY UPDATE;
    IF NOT FOUND THEN
        PERFORM _refuse_unknown(_id);
    END IF;
    RETURN _job;
END $$;

-- Takes locked jobs out of `scheduled`, `waiting` and `ready`, frees their slots, and returns their ids.
-- It skips a row that a worker is moving, since waiting for it while holding others could deadlock.
CREATE OR REPLACE FUNCTION _withdraw_jobs(_ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    _withdrawn bigint[];
    _queues text[];
BEGIN
    WITH from_scheduled AS (
        DELETE FROM scheduled WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM scheduled WHERE id = ANY (_ids) FOR UPDATE SKIP LOCKED
        )) RETURNING id, queue, lane, position IS NOT NULL AS held_slot
    ), from_waiting AS (
        DELETE FROM waiting WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM waiting WHERE id = ANY (_ids) FOR UPDATE SKIP LOCKED
        )) RETURNING id, queue, lane, false
    ), from_ready AS (
        DELETE FROM ready WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM ready WHERE id = ANY (_ids) FOR UPDATE SKIP LOCKED
        )) RETURNING id, queue, lane, true
    ), withdrawn AS (
        TABLE from_scheduled UNION ALL TABLE from_waiting UNION ALL TABLE from_ready
    ), signalled AS (
        INSERT INTO signal (id, queue, lane, freed)
        SELECT nextval('tick'), queue, lane, count(*) FILTER (WHERE held_slot) FROM withdrawn
        WHERE lane IS NOT NULL GROUP BY queue, lane
    ), tallied AS (
        INSERT INTO tally (queue, retrying) SELECT queue, -count(*) FROM withdrawn
        WHERE (SELECT retrying FROM job WHERE id = withdrawn.id) GROUP BY queue
    )
    SELECT coalesce(array_agg(id), '{}'), array_agg(DISTINCT queue) FILTER (WHERE lane IS NOT NULL)
    INTO _withdrawn, _queues FROM withdrawn;
    PERFORM _notify('work', queue) FROM unnest(_queues) AS queue;
    RETURN _withdrawn;
END $$;

-- Waits until no worker is moving a locked job, and keeps it so. Returns where the job is.
CREATE OR REPLACE FUNCTION _lock_place(_id bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _state text;
BEGIN
    LOOP  -- it can move between the look and the lock
        SELECT state INTO STRICT _state FROM _place WHERE id = _id LIMIT 1;
        CASE _state
            WHEN 'scheduled' THEN PERFORM FROM scheduled WHERE id = _id FOR UPDATE;
            WHEN 'waiting' THEN PERFORM FROM waiting WHERE id = _id FOR UPDATE;
            WHEN 'ready' THEN PERFORM FROM ready WHERE id = _id FOR UPDATE;
            ELSE NULL;
        END CASE;
        IF FOUND THEN
            RETURN _state;
        END IF;
    END LOOP;
END $$;

-- Withdraws one locked job that is neither running nor ended. Returns 'withdrawn', or else where it is.
CREATE OR REPLACE FUNCTION _withdraw(_job job) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _state text := _lock_place(_job.id);
BEGIN
    RETURN CASE WHEN _withdraw_jobs(ARRAY[_job.id]) = '{}' THEN _state ELSE 'withdrawn' END;
END $$;

CREATE OR REPLACE FUNCTION _end_withdrawn(_ids bigint[], _status text, _reason text = NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF _ids <> '{}' THEN
        UPDATE job SET retrying = false, debouncing = false WHERE id = ANY (_ids) AND (retrying OR debouncing);
        PERFORM _end_jobs(ARRAY(
            SELECT _ending(id, (SELECT queue FROM job WHERE id = given.id), _status, reason => _reason)
            FROM unnest(_ids) AS given (id)));
    END IF;
END $$;

-- Ends locked jobs that wait, and interrupts those that run. Returns those that a worker was moving,
-- which are for another transaction to try.
CREATE OR REPLACE FUNCTION _cancel_jobs(_ids bigint[], _reason text = NULL) RETURNS bigint[]
LANGUAGE plpgsql AS $$
DECLARE
    _withdrawn bigint[] := _withdraw_jobs(_ids);
    _running bigint[];
    _workers bigint[];
    _busy bigint[];
BEGIN
    PERFORM _end_withdrawn(_withdrawn, 'cancelled', _reason);
    SELECT array_agg(id) FILTER (WHERE state = 'running'), array_agg(DISTINCT worker_id) FILTER (WHERE state = 'running'),
           coalesce(array_agg(id) FILTER (WHERE status IS NULL), '{}')
    INTO _running, _workers, _busy
    FROM (SELECT unnest(_ids) EXCEPT SELECT unnest(_withdrawn)) rest (job_id)
    CROSS JOIN LATERAL (SELECT * FROM _place WHERE id = job_id LIMIT 1) place;
    IF _running IS NOT NULL THEN
        UPDATE job SET cancel_requested = true WHERE id = ANY (_running);
        PERFORM _notify('cancel', worker::text) FROM unnest(_workers) AS worker;
        -- Now, since a handler in a thread can take long to stop.
        PERFORM _add_sweeps('cancel_children', ARRAY(SELECT id FROM unnest(_running) AS id WHERE _has_children(id)));
    END IF;
    RETURN _busy;
END $$;

CREATE OR REPLACE FUNCTION _cancel(_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _floor bigint := nextval('tick');
BEGIN
    PERFORM _lock_job(_id);
    IF _lock_place(_id) = 'ended' THEN
        RETURN false;
    END IF;
    PERFORM _cancel_jobs(ARRAY[_id]);
    PERFORM _follow_up(_floor => _floor);
    RETURN true;
END $$;
CALL _entry_point('cancel_v1');

CREATE OR REPLACE FUNCTION _run_now(_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _job job := _lock_job(_id);
    _status text := (SELECT status FROM jobs WHERE id = _id);
    _now timestamptz;
BEGIN
    IF _status NOT IN ('pending', 'retrying') THEN
        PERFORM _refuse('status', format(
            'Job %s is %s. Only a pending or retrying job can be made due now.', _id, _status));
    END IF;
    PERFORM nextval('tick');  -- the floor on due times counts on this coming before the clock is read
    _now := clock_timestamp();
    IF (SELECT awaiting FROM scheduled WHERE id = _id) THEN
        UPDATE wait SET due_at = least(due_at, _now) WHERE ctid = (
            SELECT ctid FROM wait WHERE job_id = _id AND awaited AND kind IN ('sleep', 'quota', 'lease') ORDER BY due_at LIMIT 1);
        IF NOT FOUND THEN
            PERFORM _refuse('status', format(
                'Job %s waits for %s, and not for a time.', _id, (SELECT waiting_for FROM jobs WHERE id = _id)));
        END IF;
    END IF;
    UPDATE job SET scheduled_for = _now WHERE id = _id AND debouncing;
    IF _job.lane IS NOT NULL THEN
        -- Admission must not see a waiting row change under it.
        PERFORM _lock_lanes(_job.queue, ARRAY[_job.lane]);
        UPDATE waiting SET due_at = _now WHERE id = _id AND due_at > _now;
    END IF;
    -- A locked row is being promoted already.
    UPDATE scheduled SET due_at = least(due_at, _now)
    WHERE ctid = (SELECT ctid FROM scheduled WHERE id = _id FOR UPDATE SKIP LOCKED);
    PERFORM _signal(_job.queue, _job.lane, 0);
    RETURN true;
END $$;
CALL _entry_point('run_now_v1');

-- Brings back a locked job that is in the DLQ or was cut off. Returns null, or else why it cannot be.
-- _with_awaited: the dead jobs that it died of are replayed too.
CREATE OR REPLACE FUNCTION _revive(_job job, _with_awaited boolean) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    _tick bigint := nextval('tick');
    _schedule schedule;
    _holder bigint;
    _awaiting boolean;
    _was_blocking boolean;
BEGIN
    PERFORM _lock_ancestors(_job);
    IF _why_final(_job) IS NOT NULL THEN
        RETURN _why_final(_job);
    ELSIF _job.schedule IS NOT NULL THEN
        SELECT * INTO _schedule FROM schedule WHERE name = _job.schedule FOR UPDATE;
        IF _schedule.last_job_id <> _job.id AND _is_busy(_schedule) THEN
            RETURN format('job %s is unfinished, and the ticks of the schedule %L must not overlap',
                          _schedule.last_job_id, _job.schedule);
        END IF;
    END IF;
    _holder := _retake_dedup_key(_job);
    IF _holder IS NOT NULL THEN
        RETURN format('job %s is unfinished and has its dedup key', _holder);
    ELSIF _job.schedule IS NOT NULL THEN
        UPDATE schedule SET last_job_id = _job.id WHERE name = _job.schedule;
    END IF;
    _awaiting := _reopen_waits(_job.id, _with_awaited);
    PERFORM _restart_output(ARRAY[_job.id]);
    WITH revived AS (
        DELETE FROM ended WHERE id = _job.id RETURNING status
    ), let_go AS (
        DELETE FROM kept WHERE id = _job.id
    )
    INSERT INTO tally (queue, unfinished, dlq) SELECT _job.queue, 1, -(status = 'dlq')::int FROM revived;
    UPDATE job SET attempts = 0, crashes = 0, crashes_alone = 0, unhandled_since = NULL, cancel_requested = false, cut_off = NULL,
                   setback = NULL
    WHERE id = _job.id;
    DELETE FROM blocker WHERE (queue, lane, job_id) = (_job.queue, _job.lane, _job.id);
    _was_blocking := FOUND;
    IF _awaiting THEN
        INSERT INTO scheduled (id, rank, due_at, queue, lane, awaiting)
        VALUES (_job.id, _rank(_job.priority), _never(), _job.queue, _job.lane, true);
        INSERT INTO expiry (expires_at, job_id) SELECT _job.expires_at, _job.id WHERE _job.expires_at IS NOT NULL
        ON CONFLICT DO NOTHING;
    ELSIF _job.lane IS NULL THEN
        INSERT INTO ready (id, rank, turn, due_at, queue)
        VALUES (_job.id, _rank(_job.priority), _tick, clock_timestamp(), _job.queue);
    ELSE
        INSERT INTO waiting (id, rank, due_at, position, queue, lane)
        VALUES (_job.id, _rank(_job.priority), clock_timestamp(),
                CASE WHEN _was_blocking THEN _front(_job.id) ELSE _tick END, _job.queue, _job.lane);
    END IF;
    IF _job.lane IS NOT NULL THEN
        -- Its own settings count only if the lane has none from a later enqueue.
        INSERT INTO signal (id, queue, lane, freed, reorder, set_by, cap, rate_limit, rate_per) VALUES (
            _tick, _job.queue, _job.lane, 0, coalesce(_job.pause_on_dlq, false), _job.id, _job.cap,
            _job.rate_limit, _job.rate_per);
    END IF;
    PERFORM _notify('work', _job.queue);
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION _replay(_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _job job := _lock_job(_id);
    _status text := (SELECT status FROM jobs WHERE id = _id);
    _floor bigint := nextval('tick');
    _reason text;
BEGIN
    IF _status <> 'dlq' THEN
        PERFORM _refuse('status', format(
            'Job %s is %s. Only a job in the DLQ can be replayed.', _id, _status));
    END IF;
    PERFORM _lock_dedup_keys(ARRAY[_id]);
    _reason := _revive(_job, true);
    IF _reason IS NOT NULL THEN
        PERFORM _refuse('status', format(
            'Job %s stays in the DLQ, because %s.%s', _id, _reason,
            CASE WHEN _why_final(_job) IS NULL THEN ' Replay it once that job has ended.' END));
    END IF;
    PERFORM _follow_up(_floor => _floor);
    RETURN true;
END $$;
CALL _entry_point('replay_v1');

-- Deletes every trace of locked jobs that hold no slot.
CREATE OR REPLACE FUNCTION _forget(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _hand_down_bars(_ids);
    PERFORM _forget_waits(_ids);
    WITH forgotten AS (
        DELETE FROM job WHERE id = ANY (_ids) RETURNING id, queue, type, dedup_key, dedup_mode, expires_at
    ), expiries AS (
        DELETE FROM expiry WHERE ctid = ANY (ARRAY(
            SELECT listed.ctid FROM forgotten f CROSS JOIN LATERAL (
                SELECT ctid FROM expiry WHERE (expires_at, job_id) = (f.expires_at, f.id) FOR UPDATE SKIP LOCKED
            ) listed WHERE f.expires_at IS NOT NULL))
    ), runs AS (
        DELETE FROM run WHERE job_id = ANY (_ids)
    ), undone AS (
        DELETE FROM undone_below WHERE job_id = ANY (_ids)
    ), erased AS (
        DELETE FROM erasure WHERE job_id = ANY (_ids)
    ), emitted AS (
        DELETE FROM output WHERE job_id = ANY (_ids)
    ), debounced AS (
        DELETE FROM debounce WHERE id = ANY (ARRAY(SELECT id FROM forgotten WHERE dedup_key IS NOT NULL))
    ), spending AS (
        DELETE FROM spent WHERE job_id = ANY (_ids)
    ), let_go AS (
        DELETE FROM kept WHERE id = ANY (_ids)
    ), endings AS (
        DELETE FROM ended WHERE id = ANY (_ids)
    ), remembered AS (
        -- For a job that comes after a duplicate of it, or joins one.
        UPDATE dedup SET completed = true WHERE ctid = ANY (ARRAY(
            SELECT held.ctid FROM forgotten f CROSS JOIN LATERAL (
                SELECT ctid FROM dedup
                WHERE (queue, type, key, job_id) = (f.queue, f.type, f.dedup_key, f.id) AND expires_at IS NOT NULL
                FOR UPDATE SKIP LOCKED
            ) held WHERE f.dedup_mode = 'throttle' AND (SELECT status FROM ended WHERE id = f.id) = 'completed'))
    )
    -- A locked key is passing to another job, and a throttle's window outlives its job.
    DELETE FROM dedup WHERE ctid = ANY (ARRAY(
        SELECT held.ctid FROM forgotten f CROSS JOIN LATERAL (
            SELECT ctid FROM dedup
            WHERE (queue, type, key, job_id) = (f.queue, f.type, f.dedup_key, f.id) AND expires_at IS NULL
            FOR UPDATE SKIP LOCKED
        ) held WHERE f.dedup_key IS NOT NULL));
END $$;

-- For locked jobs that have ended.
CREATE OR REPLACE FUNCTION _purge_ended(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _job record;
BEGIN
    FOR _job IN
        SELECT id, queue, lane FROM ended CROSS JOIN LATERAL (SELECT queue, lane FROM job WHERE id = ended.id LIMIT 1) job
        WHERE id = ANY (_ids) AND status = 'dlq'
    LOOP
        INSERT INTO tally (queue, dlq) VALUES (_job.queue, -1);
        DELETE FROM blocker WHERE (queue, lane, job_id) = (_job.queue, _job.lane, _job.id);
        PERFORM _signal(_job.queue, _job.lane, 0) WHERE FOUND;
    END LOOP;
    PERFORM _forget(_ids);
END $$;

CREATE OR REPLACE FUNCTION _purge(_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _job job := _lock_job(_id);
    _state text := _withdraw(_job);
    _reader bigint := (SELECT _needed_by(id) FROM ended WHERE id = _id AND status = 'completed');
BEGIN
    IF _reader IS NOT NULL THEN
        PERFORM _refuse('status', format(
            'Job %s has a result that job %s has yet to read. Purge it once that job has completed or '
            'been cancelled, or purge that job first.', _id, _reader));
    END IF;
    IF _state = 'running' THEN
        PERFORM _refuse('status', format('Job %s is processing. Cancel it, and purge it once it has ended.', _id));
    ELSIF _state = 'withdrawn' THEN
        PERFORM _end_withdrawn(ARRAY[_id], 'purged');
    END IF;
    PERFORM _purge_ended(ARRAY[_id]);
    RETURN true;
END $$;
CALL _entry_point('purge_v1');
