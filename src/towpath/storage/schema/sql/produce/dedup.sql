-- Deduplication: who holds a key.

-- Gives the key to job _id unless another job still holds it. Returns the job that has it, and
-- any that has had to give it up before its end.
CREATE OR REPLACE FUNCTION _take_dedup_key(
    _queue text, _type text, _key text, _id bigint, _mode text, _window float8 = NULL,
    _max_wait float8 = NULL, _payload text = NULL, OUT holder bigint, OUT follows bigint
) LANGUAGE plpgsql AS $$
DECLARE
    _held dedup;
    _held_as text;
    _expires_at timestamptz;
    _stands boolean;
BEGIN
    LOOP
        _expires_at := CASE WHEN _mode = 'throttle' THEN clock_timestamp() + _seconds(_window) END;
        INSERT INTO dedup (queue, type, key, job_id, version, expires_at)
        VALUES (_queue, _type, _key, _id, 1, _expires_at) ON CONFLICT DO NOTHING;
        EXIT WHEN FOUND;
        SELECT * INTO _held FROM dedup WHERE (queue, type, key) = (_queue, _type, _key);
        CONTINUE WHEN NOT FOUND;
        -- The holder's dedup mode decides, not the new job's, so that a producer with another mode cannot
        -- break what the holder was promised.
        -- Only a throttle's
        -- key outlives its job.
        _held_as := coalesce((SELECT dedup_mode FROM job WHERE id = _held.job_id), 'throttle');
        IF _held_as IN ('retained', 'throttle') THEN
            _stands := _held_as = 'retained' OR _held.expires_at > clock_timestamp();
            PERFORM _absorb(_held.job_id) WHERE _stands;
        ELSIF (_held_as, _mode) = ('debounce', 'debounce') THEN
            _stands := _debounce(_held.job_id, _payload, _window, _max_wait);
        ELSE
            _stands := _absorb(_held.job_id);
            follows := CASE WHEN NOT _stands THEN _unfinished_holder(_held.job_id, _id) END;
        END IF;
        IF _stands THEN
            holder := _held.job_id;
            RETURN;
        END IF;
        UPDATE dedup SET job_id = _id, version = version + 1, expires_at = _expires_at, completed = NULL
        WHERE (queue, type, key, job_id, version) = (_queue, _type, _key, _held.job_id, _held.version);
        EXIT WHEN FOUND;
    END LOOP;

    IF _mode = 'debounce' THEN
        -- Not placed by its id, which was drawn before any wait for the key.
        INSERT INTO debounce (id, position, span, queue, type, key)
        VALUES (_id, nextval('tick'), _window, _queue, _type, _key);
    ELSE
        -- The last job of a debounce key may have been cancelled while an earlier one goes on.
        holder := _last_debounced(_queue, _type, _key);
        IF holder IS NOT NULL THEN
            UPDATE dedup SET job_id = holder, expires_at = NULL
            WHERE (queue, type, key) = (_queue, _type, _key);
        END IF;
    END IF;
    holder := coalesce(holder, _id);
END $$;

-- For a locked job that is stored already. Whatever its mode, it replaces nobody's payload. Returns null, or
-- else the job that has its key in _queue.
CREATE OR REPLACE FUNCTION _take_key_for(_job job, _queue text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _taken record := _take_dedup_key(_queue, _job.type, _job.dedup_key, _job.id, 'unfinished');
BEGIN
    IF _taken.holder <> _job.id THEN
        RETURN _taken.holder;
    END IF;
    UPDATE job SET follows = _taken.follows WHERE id = _job.id AND follows IS DISTINCT FROM _taken.follows;
    RETURN NULL;
END $$;

-- Locks the keys that these dead jobs are about to take, in the order in which producers take theirs. A
-- caller's transaction may have an order of its own, so this gives way long before a deadlock could fail that.
CREATE OR REPLACE FUNCTION _lock_dedup_keys(_ids bigint[]) RETURNS void
LANGUAGE plpgsql SET lock_timeout = '100ms' AS $$
BEGIN
    INSERT INTO dedup AS held (queue, type, key, job_id, version)
    SELECT queue, type, dedup_key, min(id), 1 FROM job WHERE id = ANY (_ids) AND dedup_mode IN ('unfinished', 'debounce')
    GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
    ON CONFLICT (queue, type, key) DO UPDATE SET version = held.version + 1;
END $$;

-- For a locked job that is about to leave the DLQ. Returns null if it may, or else the unfinished
-- job that has its key.
CREATE OR REPLACE FUNCTION _retake_dedup_key(_job job) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _holder bigint;
BEGIN
    IF _job.dedup_mode = 'unfinished' THEN
        RETURN _take_key_for(_job, _job.queue);
    ELSIF _job.dedup_mode IS DISTINCT FROM 'debounce' THEN
        RETURN NULL;
    END IF;

    -- The new version makes a producer that is about to take the key look again.
    INSERT INTO dedup AS held (queue, type, key, job_id, version)
    VALUES (_job.queue, _job.type, _job.dedup_key, _job.id, 1)
    ON CONFLICT (queue, type, key) DO UPDATE SET version = held.version + 1
    RETURNING job_id INTO _holder;
    IF _is_unfinished(_holder) AND (SELECT dedup_mode FROM job WHERE id = _holder) <> 'debounce' THEN
        RETURN _holder;
    END IF;
    INSERT INTO debounce (id, position, closed, queue, type, key)
    VALUES (_job.id, _job.id, true, _job.queue, _job.type, _job.dedup_key)
    ON CONFLICT (id) DO UPDATE SET closed = true, queue = excluded.queue;
    RETURN NULL;
END $$;

-- For a locked job, not running, that is about to move to _queue, where its key is another key.
-- Returns null if it may, or else the job that has the key there.
CREATE OR REPLACE FUNCTION _move_dedup_key(_job job, _queue text) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _old dedup;
    _holder bigint;
BEGIN
    IF _job.dedup_key IS NULL OR _job.queue = _queue THEN
        RETURN NULL;
    END IF;
    SELECT * INTO _old FROM dedup
    WHERE (queue, type, key, job_id) = (_job.queue, _job.type, _job.dedup_key, _job.id) FOR UPDATE;
    -- A job that has let go of its key takes none with it.
    IF (CASE _job.dedup_mode WHEN 'retained' THEN true
                             WHEN 'throttle' THEN _old.expires_at > clock_timestamp()
                             ELSE _is_unfinished(_job.id) END) THEN
        _holder := _take_key_for(_job, _queue);
        IF _holder IS NOT NULL THEN
            RETURN _holder;
        END IF;
        UPDATE dedup SET expires_at = _old.expires_at
        WHERE (queue, type, key) = (_queue, _job.type, _job.dedup_key);
    END IF;
    DELETE FROM dedup WHERE (queue, type, key, job_id) = (_job.queue, _job.type, _job.dedup_key, _job.id);
    UPDATE debounce SET queue = _queue WHERE id = _job.id;
    RETURN NULL;
END $$;

-- Decides each key of a batch once, in one order, so that two batches cannot deadlock. The first
-- job with a key asks for it, and the last in debounce mode has the payload that counts.
-- `notes` has an entry for each place whose job is to be created.
CREATE OR REPLACE FUNCTION _deduplicate(
    _jobs json, _payloads text[], INOUT ids bigint[], OUT duplicates int[], OUT notes jsonb
) LANGUAGE plpgsql AS $$
DECLARE
    _same record;
    _payload text;
    _holder bigint;
    _follows bigint;
    _place int;
    _places text[] := '{}';
    _notes jsonb[] := '{}';
BEGIN
    duplicates := '{}';
    FOR _same IN
        SELECT coalesce(queue, 'default') COLLATE "C" AS queue, type COLLATE "C" AS type,
               dedup_key COLLATE "C" AS key, array_agg(ordinality::int ORDER BY ordinality) AS places,
               (array_agg(dedup_mode ORDER BY ordinality))[1] AS mode,
               -- Arrays compare by their first elements, so these are from the first and the last job.
               (min(ARRAY[ordinality, dedup_window]))[2] AS first_window,
               max(ARRAY[ordinality, dedup_window, dedup_max_wait])
                   FILTER (WHERE dedup_mode = 'debounce') AS latest
        FROM json_populate_recordset(NULL::new_job, _jobs) WITH ORDINALITY
        WHERE dedup_key IS NOT NULL GROUP BY 1, 2, 3 ORDER BY 1, 2, 3
    LOOP
        _payload := CASE WHEN _same.mode = 'debounce' THEN _payloads[_same.latest[1]] END;
        SELECT * INTO _holder, _follows FROM _take_dedup_key(
            _same.queue, _same.type, _same.key, ids[_same.places[1]], _same.mode,
            CASE WHEN _same.mode = 'debounce' THEN _same.latest[2] ELSE _same.first_window END,
            _same.latest[3], _payload);
        IF _same.mode <> 'debounce' AND _same.latest IS NOT NULL THEN
            PERFORM _debounce(_holder, _payloads[_same.latest[1]], _same.latest[2], _same.latest[3]);
        END IF;
        FOREACH _place IN ARRAY _same.places LOOP
            IF ids[_place] = _holder THEN
                _places := _places || _place::text;
                _notes := _notes || jsonb_build_object('payload', _payload, 'follows', _follows);
            ELSE
                ids[_place] := _holder;
                duplicates := duplicates || _place;
            END IF;
        END LOOP;
    END LOOP;
    SELECT jsonb_object_agg(place, note) INTO notes FROM unnest(_places, _notes) AS n (place, note);
END $$;
