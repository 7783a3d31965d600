-- Debouncing. A key's unfinished jobs stand in line in `debounce`. Duplicates replace the payload of
-- the last, and claims start one at a time from the front.

-- Replaces the payload of a job that has not started, and restarts its window.
CREATE OR REPLACE FUNCTION _debounce(_id bigint, _payload text, _window float8, _max_wait float8)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE job
    SET payload = _payload::json,
        scheduled_for = greatest(scheduled_for, least(
            clock_timestamp() + _seconds(_window), enqueued_at + _seconds(_max_wait)))
    WHERE id = _id AND debouncing;
    -- Asked after the update, which may have waited for another producer or for a claim.
    IF NOT FOUND OR NOT _will_run(_id) OR (SELECT closed FROM debounce WHERE id = _id) THEN
        -- Even an update that missed can keep the row locked. No worker may be kept from it by our
        -- caller, and only a rollback lets go of the lock.
        RAISE no_data_found;
    END IF;
    RETURN true;
EXCEPTION WHEN no_data_found THEN
    RETURN false;
END $$;

-- The last job in a key's line that will still run.
CREATE OR REPLACE FUNCTION _last_debounced(_queue text, _type text, _key text) RETURNS bigint
LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT id FROM debounce WHERE (queue, type, key) = (_queue, _type, _key) AND _will_run(id)
        ORDER BY position DESC LIMIT 1);
END $$;

-- The job that a debounced one must wait for, if any. That is a running job of its key, or an
-- earlier one, even between retries, so that the latest payload runs last. But it never holds a
-- lane's slot while waiting for a job that may be in line for that slot.
CREATE OR REPLACE FUNCTION _follows(_id bigint) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    _own debounce;
BEGIN
    SELECT * INTO _own FROM debounce WHERE id = _id;
    RETURN (
        SELECT id FROM debounce other
        WHERE (queue, type, key) = (_own.queue, _own.type, _own.key) AND id <> _id AND CASE
            WHEN (SELECT true FROM running WHERE id = other.id) THEN true
            WHEN position > _own.position THEN false
            WHEN (SELECT true FROM waiting WHERE id = other.id)
                THEN (SELECT strict IS NOT TRUE FROM job WHERE id = _id)
            -- Not by _place, since a job that the calling claim has just taken is in no table.
            ELSE _is_unfinished(id) END
        ORDER BY position LIMIT 1);
END $$;

-- Returns null if the job is next. It has then locked the line against other claims, and taken the
-- jobs that have ended out of it. Otherwise it returns when to look again.
CREATE OR REPLACE FUNCTION _take_debounce_turn(_own debounce) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    _step constant interval := '0.25 seconds';
    _ahead bigint := _follows(_own.id);
    _locked boolean;
BEGIN
    IF _ahead IS NOT NULL THEN
        RETURN _wait_behind(_own.id, _ahead, clock_timestamp() + _step * (
            SELECT greatest(count(*), 1) FROM (
                SELECT FROM debounce
                WHERE (queue, type, key) = (_own.queue, _own.type, _own.key)
                  AND position < _own.position AND _is_unfinished(id)
                ORDER BY position LIMIT 20) before));
    END IF;
    SELECT count(*) = (SELECT count(*) FROM debounce
                       WHERE (queue, type, key) = (_own.queue, _own.type, _own.key))
    INTO _locked FROM (
        SELECT FROM debounce WHERE (queue, type, key) = (_own.queue, _own.type, _own.key)
        FOR UPDATE SKIP LOCKED) line;
    -- Asked again, since another claim may have committed before the locks were taken.
    IF NOT _locked OR _follows(_own.id) IS NOT NULL THEN
        RETURN clock_timestamp() + _step;
    END IF;
    DELETE FROM debounce
    WHERE (queue, type, key) = (_own.queue, _own.type, _own.key) AND NOT _is_unfinished(id);
    RETURN NULL;
END $$;

-- Called by every claim of a job in debounce mode. Returns null if it may start, or else when to look
-- again. Producers change only the job's own row, so it is here that a restarted window takes effect.
-- _seen is that row as the claim read it.
CREATE OR REPLACE FUNCTION _end_debounce(_taken ready, _seen tid) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    _job record;
    _own debounce;
    _due_at timestamptz;
BEGIN
    SELECT queue, type, dedup_key, debouncing, scheduled_for INTO _job FROM job WHERE id = _taken.id;
    SELECT * INTO _own FROM debounce WHERE id = _taken.id;
    IF NOT FOUND THEN  -- it was enqueued by a call that began before this table was made
        INSERT INTO debounce (id, position, queue, type, key)
        VALUES (_taken.id, _taken.id, _job.queue, _job.type, _job.dedup_key) RETURNING * INTO _own;
    END IF;

    IF _job.debouncing AND _job.scheduled_for > greatest(clock_timestamp(), _taken.due_at, _own.found_due_at) THEN
        _due_at := _job.scheduled_for;
    ELSE
        IF _job.debouncing AND _job.scheduled_for > clock_timestamp() THEN
            UPDATE debounce SET found_due_at = _job.scheduled_for
            WHERE ctid = (SELECT ctid FROM debounce WHERE id = _taken.id FOR UPDATE SKIP LOCKED);
        END IF;
        _due_at := _take_debounce_turn(_own);
    END IF;

    IF _due_at IS NULL AND _job.debouncing THEN
        UPDATE job SET debouncing = false
        WHERE ctid = (SELECT ctid FROM job WHERE ctid = _seen FOR UPDATE SKIP LOCKED);
        IF NOT FOUND THEN
            -- A producer has locked the job to replace its payload. Close the job to further replacements,
            -- or a steady stream of producers could keep it from ever starting. They make a new job instead.
            UPDATE debounce SET closed = true WHERE id = _taken.id AND NOT closed;
            _due_at := clock_timestamp() + _seconds(CASE WHEN FOUND THEN 0.05 ELSE 0.25 END);
        END IF;
    END IF;
    RETURN _due_at;
END $$;

-- Called once when the clock has stepped back from about _read_at. A window is a length of time, so
-- a job that waited for one, or for its turn, starts within one window from now. It is closed, as
-- its max_wait would count from a time that now lies ahead. A longer delay goes on by the clock.
CREATE OR REPLACE FUNCTION _pull_debounces_back(_read_at timestamptz) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _latest timestamptz := _read_at + interval '1 minute';  -- the last reading is some seconds old
    _now timestamptz;
    _queues text[];
BEGIN
    PERFORM nextval('tick');  -- the floor on due times counts on this coming before the clock is read
    _now := clock_timestamp();
    WITH ahead AS MATERIALIZED (
        SELECT line.ctid AS line_row, line.id, span, scheduled_for FROM debounce line
        CROSS JOIN LATERAL (SELECT debouncing, scheduled_for FROM job WHERE id = line.id LIMIT 1) job
        WHERE CASE WHEN debouncing THEN scheduled_for <= _latest + _seconds(span)
                   WHEN _is_unfinished(line.id) THEN _follows(line.id) IS NOT NULL END
        FOR UPDATE OF line SKIP LOCKED
    ), marked AS (
        UPDATE debounce SET closed = true, found_due_at = scheduled_for FROM ahead
        WHERE ctid = line_row AND scheduled_for > _now + _seconds(ahead.span)
    ), pulled AS (
        UPDATE scheduled SET due_at = _now + _seconds(span) FROM (
            SELECT put_off.ctid AS put_off_row, span FROM ahead CROSS JOIN LATERAL (
                SELECT ctid FROM scheduled
                WHERE id = ahead.id AND NOT awaiting
                  AND due_at BETWEEN _now + _seconds(span) AND _latest + _seconds(span)
                FOR UPDATE SKIP LOCKED
            ) put_off OFFSET 0
        ) chosen WHERE ctid = put_off_row RETURNING queue
    )
    SELECT array_agg(DISTINCT queue) INTO _queues FROM pulled;
    PERFORM _notify('work', queue) FROM unnest(_queues) AS queue;
END $$;
