-- When a job may stand in for a duplicate. An application changes a row and enqueues the job that will
-- see the change, so that job must not start before the application's transaction has committed.
--
-- The producer locks the job's row in the weakest way, and a claim that finds it locked puts the job off.
-- Producers who take turns could keep it locked for ever. So once it has been held back for a while,
-- the next of them makes a new job, which `follows` it.

CREATE OR REPLACE FUNCTION _will_run(_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN _id <> ALL (_noted('cancelling')) AND EXISTS (
        SELECT FROM job CROSS JOIN LATERAL (SELECT state FROM _place WHERE id = _id LIMIT 1) place
        WHERE id = _id AND state <> 'ended' AND NOT cancel_requested
          AND (state = 'running' OR _has_expired(job, clock_timestamp()) IS NOT TRUE));
END $$;

-- Under repeatable read or serializable, raises a serialization failure if the job has changed state since
-- this transaction's snapshot was taken.
CREATE OR REPLACE FUNCTION _require_unchanged(_id bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM ready WHERE id = _id FOR KEY SHARE;
    PERFORM FROM waiting WHERE id = _id FOR KEY SHARE;
    PERFORM FROM scheduled WHERE id = _id FOR KEY SHARE;
    PERFORM FROM running JOIN job USING (id) WHERE id = _id FOR SHARE;
    RAISE no_data_found;  -- only a rollback lets go of the locks
EXCEPTION WHEN no_data_found THEN
    RETURN;
END $$;

-- Keeps a job from starting until this transaction ends, unless it is under way already. Returns whether
-- it may stand in for a duplicate.
CREATE OR REPLACE FUNCTION _absorb(_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _job record;
    _absorbs boolean := _will_run(_id);
BEGIN
    IF NOT _absorbs OR _is_own_transaction() THEN
        RETURN _absorbs;
    ELSIF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM _require_unchanged(_id);
    END IF;
    BEGIN
        SELECT runs, held_since INTO _job FROM job WHERE id = _id FOR KEY SHARE;
        _absorbs := _will_run(_id);  -- the lock may have waited for a claim or a cancel
        IF NOT _absorbs OR EXISTS (SELECT FROM running WHERE id = _id)
           OR (_job.runs > 0 AND (SELECT awaiting FROM scheduled WHERE id = _id)) THEN
            RAISE no_data_found;  -- no worker may be kept from the row, and only a rollback lets go of it
        ELSIF _job.held_since < clock_timestamp() - interval '5 seconds' OR (SELECT closed FROM debounce WHERE id = _id) THEN
            _absorbs := false;
            RAISE no_data_found;
        END IF;
    EXCEPTION WHEN no_data_found THEN
        NULL;
    END;
    RETURN _absorbs;
END $$;

-- The unfinished job that is at or before _holder among those that have had a dedup key. One that ended
-- without a run may itself have been waiting for another.
CREATE OR REPLACE FUNCTION _unfinished_holder(_holder bigint, _besides bigint) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    FOR _hop IN 1..100 LOOP
        EXIT WHEN _holder IS NULL OR _holder = _besides;
        -- Not by _place, since a job that the calling claim has just taken is in no table.
        IF _is_unfinished(_holder) THEN
            RETURN _holder;
        END IF;
        _holder := (SELECT follows FROM job WHERE id = _holder AND runs = 0);
    END LOOP;
    RETURN NULL;
END $$;

-- The job with its dedup key that this one has to wait for, if any. It never holds a lane's slot while
-- waiting for a job that may be in line for that slot.
CREATE OR REPLACE FUNCTION _must_follow(_id bigint, _follows bigint, _strict boolean) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    _earlier bigint := _unfinished_holder(_follows, _id);
BEGIN
    RETURN CASE WHEN NOT (_strict IS TRUE AND EXISTS (SELECT FROM waiting WHERE id = _earlier)) THEN _earlier END;
END $$;

-- When a job that has to wait for _ahead should look again, if not at _soon. While _ahead is parked or put
-- off, there is no need to look at all: it wakes its sleepers when it starts or ends.
CREATE OR REPLACE FUNCTION _wait_behind(_id bigint, _ahead bigint, _soon timestamptz) RETURNS timestamptz
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM job WHERE id = _ahead AND EXISTS (SELECT FROM scheduled WHERE id = _ahead AND due_at > _soon)
    FOR NO KEY UPDATE SKIP LOCKED;
    -- Asked again under the lock. A job that holds a lane's slot does not sleep, since _ahead may come to need it.
    IF NOT FOUND OR NOT EXISTS (
        SELECT FROM scheduled WHERE id = _ahead
        AND (lane IS NULL OR position IS NOT NULL OR (SELECT strict IS NOT TRUE FROM job WHERE id = _id))
    ) THEN
        RETURN _soon;
    END IF;
    UPDATE job SET sleepers = sleepers || _id WHERE id = _ahead AND _id <> ALL (coalesce(sleepers, '{}'));
    RETURN least((SELECT due_at FROM scheduled WHERE id = _ahead), clock_timestamp() + interval '1 hour');
END $$;

CREATE OR REPLACE FUNCTION _wake_sleepers(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _queues text[];
BEGIN
    IF _ids <> '{}' THEN
        PERFORM nextval('tick');  -- the floor on due times counts on this coming before the clock is read
        WITH woken AS (
            UPDATE scheduled SET due_at = least(due_at, clock_timestamp() + interval '0.1 seconds') WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM scheduled
                WHERE id = ANY (_ids) AND is_behind
                FOR UPDATE SKIP LOCKED)) RETURNING queue
        )
        SELECT array_agg(DISTINCT queue) INTO _queues FROM woken;
        PERFORM _notify('work', queue) FROM unnest(_queues) AS queue;
    END IF;
END $$;

-- Called by every claim of a job that has a dedup key. Returns whether it may start, or else puts it off.
-- _seen is the job's row as the claim read it.
CREATE OR REPLACE FUNCTION _admit_keyed(_taken ready, _seen tid) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _job record;
    _due_at timestamptz;
    _sleepers bigint[];
BEGIN
    SELECT strict, follows, dedup_mode, held_since INTO _job FROM job WHERE id = _taken.id;
    IF _job.follows IS NOT NULL THEN
        _job.follows := _must_follow(_taken.id, _job.follows, _job."strict");
    END IF;
    IF _job.follows IS NOT NULL THEN
        _due_at := _wait_behind(_taken.id, _job.follows, clock_timestamp() + interval '0.25 seconds');
    ELSIF _job.dedup_mode = 'debounce' THEN
        _due_at := _end_debounce(_taken, _seen);
    ELSE
        PERFORM FROM job WHERE id = _taken.id FOR UPDATE SKIP LOCKED;
        _due_at := CASE WHEN NOT FOUND THEN clock_timestamp() + interval '0.1 seconds' END;
        IF (_due_at IS NULL) <> (_job.held_since IS NULL) THEN
            UPDATE job SET held_since = CASE WHEN _due_at IS NOT NULL THEN clock_timestamp() END
            WHERE ctid = (SELECT ctid FROM job WHERE id = _taken.id FOR NO KEY UPDATE SKIP LOCKED);
        END IF;
    END IF;
    IF _due_at IS NULL THEN
        SELECT sleepers INTO _sleepers FROM job WHERE id = _taken.id FOR NO KEY UPDATE SKIP LOCKED;
        IF NOT FOUND THEN  -- one may be going to sleep just now
            _due_at := clock_timestamp() + interval '0.05 seconds';
        ELSIF _sleepers IS NULL THEN
            RETURN true;
        ELSE
            UPDATE job SET sleepers = NULL WHERE id = _taken.id;
            PERFORM _wake_sleepers(_sleepers);
            RETURN true;
        END IF;
    END IF;
    INSERT INTO scheduled (id, rank, due_at, position, queue, lane, is_behind)
    VALUES (_taken.id, _taken.rank, _due_at, CASE WHEN _job."strict" THEN _taken.position END,
            _taken.queue, _taken.lane, true);
    PERFORM _signal(_taken.queue, _taken.lane, (NOT _job."strict")::int);
    RETURN false;
END $$;
