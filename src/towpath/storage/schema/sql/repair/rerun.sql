-- Running an ended job again, as a new job that begins with a part of its journal.

-- The entries that a rerun keeps: those that were answered before the step or wait _from began, and before the
-- earliest step that was undone.
CREATE OR REPLACE FUNCTION _entries_before(_id bigint, _from text) RETURNS SETOF journal LANGUAGE sql STABLE AS $$
    WITH RECURSIVE entries AS MATERIALIZED (
        SELECT * FROM journal WHERE job_id = _id
    ), again AS (
        SELECT kind, name, occurrence, turn, stored_at FROM entries
        WHERE (name = _from AND kind <> 'spend') OR undo -> 'id' IS NOT NULL
        UNION
        SELECT inside.kind, inside.name, inside.occurrence, inside.turn, inside.stored_at
        FROM again JOIN entries inside ON again.kind = 'step' AND inside.within = again.occurrence || ' ' || again.name
    ), cut AS (
        -- Format 2 gave all of its entries one turn.
        SELECT turn, stored_at FROM again WHERE turn IS NOT NULL
        UNION ALL SELECT 2147483647, 'infinity' ORDER BY turn, stored_at LIMIT 1
    )
    SELECT entries.* FROM entries, cut
    WHERE (kind, name, occurrence) NOT IN (SELECT kind, name, occurrence FROM again)
      AND (cancelled_after IS NULL OR (final AND cancelled_after < cut.turn))
      AND coalesce((entries.turn, entries.stored_at) < (cut.turn, cut.stored_at), cancelled_after IS NOT NULL)
$$;

-- Gives the job _new those entries, with the waits, events and children that have their values.
CREATE OR REPLACE FUNCTION _keep_entries(_id bigint, _from text, _new bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _entry journal;
    _wait wait;
    _lost bigint;
BEGIN
    FOR _entry IN SELECT * FROM _entries_before(_id, _from) LOOP
        _entry.job_id := _new;
        _entry.undo := NULL;
        INSERT INTO journal SELECT (_entry).*;
        CONTINUE WHEN _entry.kind IN ('step', 'spend') OR _entry.turn IS NULL;
        SELECT * INTO _wait FROM wait WHERE (job_id, kind, name, occurrence) = (_id, _entry.kind, _entry.name, _entry.occurrence);
        CONTINUE WHEN NOT FOUND;
        _wait.job_id := _new;
        INSERT INTO wait SELECT (_wait).*;
        IF _entry.kind = 'event' AND _entry.status = 'ok' THEN
            INSERT INTO event (job_id, name, sent_at, value, type, late)
            SELECT _new, name, sent_at, value, type, late FROM event WHERE (job_id, name) = (_id, _entry.name);
        ELSIF _entry.kind = 'join' THEN
            -- The locks keep pruning off the children until it can see their new edges.
            WITH copied AS (
                INSERT INTO edge (waiter_id, name, position, job_id, outcome)
                SELECT _new, name, position, job_id, outcome FROM edge WHERE (waiter_id, name) = (_id, _entry.name)
                RETURNING job_id, outcome
            )
            SELECT min(job_id) INTO _lost FROM copied
            WHERE outcome = 'completed' AND (SELECT id FROM job WHERE id = job_id FOR KEY SHARE) IS NULL;
            IF _lost IS NOT NULL THEN
                PERFORM _refuse('status', format(
                    'Job %s was not rerun: job %s of its join %s has been deleted, with its result. Rerun it from that join.',
                    _id, _lost, to_json(_entry.name)));
            END IF;
        END IF;
    END LOOP;
END $$;

-- A job with all the reruns that it is related to, oldest first. Only one of them may be alive.
CREATE OR REPLACE FUNCTION _lineage(_id bigint) RETURNS bigint[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE related (id) AS (
            SELECT _id
            UNION SELECT unnest((SELECT rerun_ids || rerun_of FROM job WHERE id = related.id)) FROM related
        )
        SELECT id FROM job WHERE id = ANY (ARRAY(TABLE related)) ORDER BY id);
END $$;

-- These jobs with their descendants, the reruns of those, and so on.
CREATE OR REPLACE FUNCTION _came_of(_ids bigint[]) RETURNS SETOF job LANGUAGE sql STABLE AS $$
    WITH RECURSIVE found (id, is_given) AS (
        SELECT unnest(_ids), true
        UNION
        SELECT next.id, false FROM found CROSS JOIN LATERAL (
            (SELECT id FROM job WHERE parent_id = found.id OFFSET 0)
            UNION ALL SELECT unnest(rerun_ids) FROM job WHERE id = found.id AND NOT is_given
        ) next
    )
    SELECT job.* FROM found CROSS JOIN LATERAL (SELECT * FROM job WHERE id = found.id LIMIT 1) job
$$;

-- Refuses a rerun that could repeat work which still stands.
CREATE OR REPLACE FUNCTION _check_rerun(_job job, _from text, _related bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _undo record;
    _member record;
    _names text[] := ARRAY(
        SELECT name FROM journal WHERE job_id = _job.id AND kind <> 'spend'
        UNION SELECT name FROM wait WHERE job_id = _job.id AND kind IN ('join', 'event', 'sleep') ORDER BY name);
BEGIN
    IF _is_erased(_job.id) THEN
        PERFORM _refuse_unknown(_job.id);
    ELSIF _is_unfinished(_job.id) THEN
        PERFORM _refuse('status', format(
            'Job %s is %s. Only a job that has ended can be rerun.', _job.id, (SELECT status FROM jobs WHERE id = _job.id)));
    ELSIF _why_barred(_job) IS NOT NULL THEN
        PERFORM _refuse('status', format('Job %s cannot be rerun, because %s.', _job.id, _why_barred(_job)));
    ELSIF _from <> ALL (_names) AND _from IS NOT NULL THEN
        PERFORM _refuse('input', format('Job %s has no step or wait named %s. It has %s.', _job.id, to_json(_from), coalesce(
            (SELECT string_agg(to_json(name)::text, ', ') FROM unnest(_names[:20]) AS name)
            || CASE WHEN cardinality(_names) > 20 THEN ' and more' ELSE '' END, 'none')));
    END IF;
    FOR _member IN
        SELECT id, undo_ids FROM _came_of(ARRAY(SELECT id FROM unnest(_related) AS id WHERE NOT _is_unfinished(id)))
        WHERE undo_ids IS NOT NULL OR _is_unfinished(id)
    LOOP
        IF _member.undo_ids IS NULL THEN
            PERFORM _refuse('status', format(
                'Job %s cannot be rerun while job %s, which came of it, is unfinished. Wait for that, or cancel it.',
                _job.id, _member.id));
        END IF;
        SELECT id, status INTO _undo FROM jobs WHERE id = ANY (_member.undo_ids) AND status <> 'completed'
        AND (SELECT status FROM ended WHERE id = rerun_as) IS DISTINCT FROM 'completed' ORDER BY id LIMIT 1;
        IF FOUND THEN
            PERFORM _refuse('status', format(
                'Job %s cannot be rerun until the undos of job %s have completed, and job %s is %s. If you have undone '
                'that step in another way, purge that job.', _job.id, _member.id, _undo.id, _undo.status));
        END IF;
    END LOOP;
END $$;

-- Replies as _enqueue does. While an earlier rerun is unfinished, another is its duplicate.
CREATE OR REPLACE FUNCTION _rerun(_id bigint, _from text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _job job;
    _related bigint[];
    _standing bigint;
    _window float8;
    _reply json;
    _new bigint;
BEGIN
    PERFORM FROM job WHERE id = ANY (_lineage(_id)) ORDER BY id FOR NO KEY UPDATE;
    _job := _lock_job(_id);
    PERFORM _lock_ancestors(_job);
    _related := _lineage(_id);  -- again, since another rerun may have held the locks
    _standing := (SELECT min(id) FROM unnest(_related) AS id WHERE _is_unfinished(id));
    PERFORM _check_rerun(_job, _from, _related);
    IF _standing IS NULL AND _job.dedup_key IS NOT NULL THEN
        INSERT INTO dedup AS held (queue, type, key, job_id, version) VALUES (_job.queue, _job.type, _job.dedup_key, _id, 1)
        ON CONFLICT (queue, type, key) DO UPDATE SET version = held.version + 1
        RETURNING greatest(_seconds_in(expires_at - clock_timestamp()), 0) INTO _window;
        _standing := _job_with_key(_job.type, _job.dedup_key, _job.queue);
        IF NOT _is_unfinished(_standing) THEN
            _standing := NULL;
            DELETE FROM dedup WHERE (queue, type, key) = (_job.queue, _job.type, _job.dedup_key);
        END IF;
    END IF;
    IF _standing IS NOT NULL THEN
        RETURN json_build_object('ids', ARRAY[_standing], 'duplicates', ARRAY[1]);
    END IF;

    _reply := _enqueue(json_build_array(json_strip_nulls(json_build_object(
        'type', _job.type, 'queue', _job.queue, 'priority', _job.priority, 'max_attempts', _job.max_attempts,
        'timeout', _job.timeout, 'lease_duration', _job.lease_duration, 'headers', _job.headers::text,
        'lane', _job.lane, 'cap', _job.cap, 'strict', _job."strict", 'pause_on_dlq', _job.pause_on_dlq,
        'rate_limit', _job.rate_limit, 'rate_per', _job.rate_per, 'dedup_key', _job.dedup_key,
        'dedup_mode', _job.dedup_mode, 'dedup_window', CASE _job.dedup_mode WHEN 'throttle' THEN _window WHEN 'debounce' THEN 0 END,
        'on_failure', _job.on_failure, 'hooks_behind', _job.hooks_behind, 'on_crash', _job.on_crash
    ))), _job.payload::text, _job.dedup_key IS NOT NULL);
    IF _reply ->> 'refusal' IS NOT NULL THEN
        PERFORM _refuse('input', _reply ->> 'refusal');
    END IF;
    _new := _reply -> 'ids' ->> 0;
    UPDATE job SET rerun_ids = rerun_ids || _new WHERE id = ANY (_related);
    -- No later duplicate may replace the payload that the kept answers belong to.
    UPDATE job SET rerun_of = _id, debouncing = false WHERE id = _new;
    UPDATE debounce SET closed = true WHERE id = _new;
    PERFORM _keep_entries(_id, _from, _new) WHERE _from IS NOT NULL;

    -- It takes the place of a dead job that pauses its lane, as a replay would.
    DELETE FROM blocker WHERE (queue, lane) = (_job.queue, _job.lane) AND job_id = ANY (_related);
    IF FOUND THEN
        UPDATE waiting SET position = _front(_id) WHERE id = _new;
        INSERT INTO signal (id, queue, lane, freed, reorder) VALUES (nextval('tick'), _job.queue, _job.lane, 0, true);
    END IF;
    -- Its old descendants can no longer be replayed either, and its new ones would wait behind them.
    FOR _job IN SELECT * FROM _came_of(_related) WHERE pause_on_dlq AND parent_id IS NOT NULL LOOP
        DELETE FROM blocker WHERE (queue, lane, job_id) = (_job.queue, _job.lane, _job.id);
        PERFORM _signal(_job.queue, _job.lane, 0) WHERE FOUND;
    END LOOP;
    RETURN _reply;
END $$;
CALL _entry_point('rerun_v1');
