-- What a cancel, a replay or a deletion does to a job's relatives, a bounded batch at a time.
--
--   action           | for sweep.job_id
--   cancel, replay   | the job itself, which was busy when its turn came
--   cancel_children  | cancels its descendants
--   replay_children  | replays its descendants that are in the DLQ
--   replay_waiters   | it was replayed: brings back the jobs that died of its death
--   give_up          | its join has timed out or failed fast: cancels the children that are left
--   reopen           | it was brought back: brings back the children that were cut off, and counts afresh
--   replay_awaited   | it was replayed: the same, and replays the dead jobs of its wait
--   drop_edges       | it is past its retention: deletes its edges
--
-- These run beside operators and workers, so they wait for no row's lock.

CREATE OR REPLACE FUNCTION _add_sweeps(_action text, _ids bigint[], _name text = NULL) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO sweep (id, job_id, action, name)
    SELECT nextval('tick'), id, _action, _name FROM unnest(_ids) AS id;
    IF FOUND THEN
        PERFORM _notify('sweep', '');
    END IF;
END $$;

-- The waits that bringing an ended job back reopens: those with a failure that its handler has not
-- acted on, and for a job that was cut off, those that had no answer.
CREATE OR REPLACE FUNCTION _fatal_waits(_id bigint) RETURNS SETOF wait LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT * FROM wait WHERE job_id = _id AND kind IN ('after', 'join') AND CASE
        WHEN answered_at IS NULL AND (SELECT status FROM ended WHERE id = _id) = 'cancelled' THEN true
        WHEN kind = 'after' THEN error IS NOT NULL AND NOT allow_failures
        ELSE closed AND (timed_out OR (dlq + cancelled > 0 AND NOT allow_failures)) AND NOT EXISTS (
            SELECT FROM journal WHERE (job_id, kind, name) = (_id, 'join', wait.name) AND final) END;
END $$;

-- For a locked job that is about to be brought back. Returns whether it must wait before it first runs.
CREATE OR REPLACE FUNCTION _reopen_waits(_id bigint, _with_awaited boolean) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    _wait wait;
    _is_dependent boolean := false;
BEGIN
    FOR _wait IN SELECT * FROM _fatal_waits(_id) LOOP
        UPDATE wait SET answered_at = NULL, error = NULL, awaited = (kind = 'after'), timed_out = false,
                        gave_up = false, token = NULL, due_at = NULL
        WHERE (job_id, kind, name) = (_id, _wait.kind, _wait.name);
        DELETE FROM journal WHERE (job_id, kind, name) = (_id, _wait.kind, _wait.name);
        PERFORM _add_sweeps(CASE WHEN _with_awaited THEN 'replay_awaited' ELSE 'reopen' END, ARRAY[_id], _wait.name);
        _is_dependent := _is_dependent OR _wait.kind = 'after';
    END LOOP;
    IF _have_waiters(ARRAY[_id]) THEN
        INSERT INTO note (id, changed) VALUES (nextval('tick'), ARRAY[_id]);
        PERFORM _add_sweeps('replay_waiters', ARRAY[_id]);
    END IF;
    RETURN _is_dependent;
END $$;

-- Whether it was cancelled only because a relative was.
CREATE OR REPLACE FUNCTION _was_cut_off(_id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM ended WHERE id = _id AND status = 'cancelled'
        AND (starts_with(reason, 'DependencyFailed') OR (SELECT cut_off FROM job WHERE id = _id)));
END $$;

-- Replays a job if it is in the DLQ or was cut off. Returns false if another transaction has
-- locked the job or its dedup key.
CREATE OR REPLACE FUNCTION _try_replay(_id bigint, _with_awaited boolean) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '20ms' AS $$
DECLARE
    _job job;
BEGIN
    SELECT * INTO _job FROM job WHERE id = _id FOR UPDATE SKIP LOCKED;
    IF NOT (EXISTS (SELECT FROM ended WHERE id = _id AND status = 'dlq') OR _was_cut_off(_id)) THEN
        RETURN true;
    ELSIF _job.id IS NULL THEN
        RETURN false;
    END IF;
    PERFORM _revive(_job, _with_awaited);
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

CREATE OR REPLACE FUNCTION _replay_or_leave(_ids bigint[]) RETURNS void LANGUAGE sql AS $$
    SELECT _add_sweeps('replay', ARRAY(SELECT id FROM unnest(_ids) AS id WHERE NOT _try_replay(id, true)))
$$;

-- Whether a surviving job waits for this child, directly or through others. A job does not survive if it is
-- _parent, a descendant of _parent, or a descendant of a cancelled job. At most 100 waiters are looked at.
-- Once an ancestor has been undone, only a join keeps the child alive: a job that comes after it does not.
CREATE OR REPLACE FUNCTION _is_shared(_child bigint, _parent bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (
        WITH RECURSIVE above AS (
            SELECT _child AS id
            UNION
            SELECT waiter_id FROM above CROSS JOIN LATERAL (
                SELECT waiter_id FROM edge WHERE job_id = above.id AND outcome = 'open' AND waiter_id <> _parent
                  AND (name <> '' OR NOT EXISTS (SELECT FROM job WHERE id = ANY (_ancestry(_parent)) AND undo_ids IS NOT NULL))
                LIMIT 100
            ) waiter WHERE _is_unfinished(waiter_id)
        )
        SELECT FROM (SELECT id FROM above OFFSET 1 LIMIT 100) waiter WHERE NOT EXISTS (
            WITH RECURSIVE line AS (
                SELECT id, parent_id, cancel_requested FROM job WHERE id = waiter.id
                UNION ALL
                SELECT elder.* FROM line CROSS JOIN LATERAL (
                    SELECT id, parent_id, cancel_requested FROM job WHERE id = line.parent_id LIMIT 1) elder
            )
            SELECT FROM line WHERE parent_id = _parent OR cancel_requested
                                OR (SELECT status FROM ended WHERE ended.id = line.id) = 'cancelled'));
END $$;

-- Cancels children of _parent, but none that it shares. Returns those that were busy.
CREATE OR REPLACE FUNCTION _try_cancel(_ids bigint[], _parent bigint) RETURNS bigint[] LANGUAGE plpgsql AS $$
DECLARE
    _locked bigint[];
    _busy bigint[];
BEGIN
    SELECT array_agg(id) FILTER (WHERE is_locked), array_agg(id) FILTER (WHERE NOT is_locked) INTO _locked, _busy
    FROM (SELECT id, (SELECT true FROM job WHERE id = given.id FOR UPDATE SKIP LOCKED) IS NOT NULL AS is_locked
          FROM unnest(_ids) AS given (id)
          WHERE CASE WHEN (SELECT true FROM ended WHERE id = given.id) IS NULL THEN NOT _is_shared(id, _parent) END
          OFFSET 0) unfinished;
    UPDATE job SET cut_off = true WHERE id = ANY (_locked) AND NOT cancel_requested;
    RETURN ARRAY(SELECT id FROM unnest(_busy) AS id WHERE _is_unfinished(id))
        || _cancel_jobs(_locked, format(
            CASE WHEN (SELECT NOT cancel_requested FROM job WHERE id = _parent) AND _is_unfinished(_parent)
                 THEN 'Cancelled: its parent, job %s, has given up on the join'
                 ELSE 'Cancelled: with its parent, job %s' END, _parent));
END $$;

-- Each of the next functions does one batch of a sweep. It returns how far it got, which is null at the
-- end, and how many rows it looked at, which is null if it found its way blocked.

CREATE OR REPLACE FUNCTION _sweep_children(_sweep sweep, _limit int, OUT done bigint, OUT rows int)
LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[] := ARRAY(
        SELECT id FROM job WHERE parent_id = _sweep.job_id AND id > _sweep.done ORDER BY parent_id, id LIMIT _limit);
    _cancels boolean := _sweep.action = 'cancel_children';
BEGIN
    -- A child that is cancelled now starts a sweep of its own.
    PERFORM _add_sweeps(_sweep.action, ARRAY(
        SELECT id FROM unnest(_ids) AS given (id)
        WHERE (NOT _cancels OR (SELECT true FROM ended WHERE id = given.id)) AND _has_children(id)));
    IF _cancels THEN
        PERFORM _add_sweeps('cancel', _try_cancel(_ids, _sweep.job_id));
    ELSE
        PERFORM _replay_or_leave(ARRAY(SELECT id FROM ended WHERE id = ANY (_ids) AND status = 'dlq'));
    END IF;
    done := _ids[_limit];
    rows := cardinality(_ids);
END $$;

CREATE OR REPLACE FUNCTION _sweep_waiters(_sweep sweep, _limit int, OUT done bigint, OUT rows int)
LANGUAGE plpgsql AS $$
DECLARE
    _edge edge;
BEGIN
    done := _sweep.done;
    rows := 0;
    FOR _edge IN
        SELECT * FROM edge WHERE job_id = _sweep.job_id AND outcome = 'dlq' AND waiter_id > _sweep.done
        ORDER BY waiter_id LIMIT _limit
    LOOP
        IF EXISTS (SELECT FROM ended WHERE id = _edge.waiter_id AND status = 'dlq')
           AND _edge.name IN (SELECT name FROM _fatal_waits(_edge.waiter_id)) THEN
            IF NOT _try_replay(_edge.waiter_id, false) THEN
                rows := NULL;
                RETURN;
            END IF;
        END IF;
        done := _edge.waiter_id;
        rows := rows + 1;
    END LOOP;
    done := CASE WHEN rows = _limit THEN done END;
END $$;

CREATE OR REPLACE FUNCTION _sweep_awaited(_sweep sweep, _limit int, OUT done bigint, OUT rows int)
LANGUAGE plpgsql AS $$
DECLARE
    _batch edge[];
    _rows tid[];
    _outcome text := 'open';  -- opened, edges are noted, and get whatever outcome is true by then
BEGIN
    PERFORM FROM job WHERE id = _sweep.job_id FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        done := (SELECT _sweep.done FROM job WHERE id = _sweep.job_id);
        RETURN;
    END IF;
    _batch := ARRAY(SELECT edge FROM edge WHERE waiter_id = _sweep.job_id AND name = _sweep.name AND position > _sweep.done
                    ORDER BY position LIMIT _limit);
    done := (_batch[_limit]).position;
    rows := cardinality(_batch);
    IF _sweep.action <> 'give_up' THEN
        _batch := ARRAY(SELECT link FROM unnest(_batch) link WHERE outcome IN ('dlq', 'cancelled'));
        PERFORM _replay_or_leave(ARRAY(
            SELECT job_id FROM unnest(_batch) WHERE CASE
                WHEN (SELECT status FROM ended WHERE id = job_id) = 'dlq' THEN _sweep.action = 'replay_awaited'
                ELSE (SELECT parent_id FROM job WHERE id = job_id) = _sweep.job_id AND _was_cut_off(job_id) END));
    ELSIF (SELECT gave_up FROM wait WHERE (job_id, kind, name) = (_sweep.job_id, 'join', _sweep.name)) THEN
        _batch := ARRAY(SELECT link FROM unnest(_batch) link WHERE outcome = 'open' AND _is_unfinished(job_id));
        PERFORM _add_sweeps('cancel', _try_cancel(ARRAY(
            SELECT id FROM job WHERE id = ANY (ARRAY(SELECT job_id FROM unnest(_batch))) AND parent_id = _sweep.job_id
        ), _sweep.job_id));
        -- A job that the join only shares goes on, and is no longer waited for.
        _outcome := 'cancelled';
        _batch := ARRAY(
            SELECT link FROM unnest(_batch) link
            WHERE (SELECT parent_id FROM job WHERE id = job_id) IS DISTINCT FROM _sweep.job_id OR _is_shared(job_id, _sweep.job_id));
    ELSE
        _batch := '{}';  -- a replay has reopened the join since
    END IF;
    _rows := ARRAY(SELECT (SELECT ctid FROM edge WHERE (waiter_id, name, position) = (link.waiter_id, link.name, link.position))
                   FROM unnest(_batch) link);
    PERFORM _set_outcomes(_rows, ARRAY(SELECT _outcome FROM unnest(_rows)));
    IF done IS NULL THEN
        INSERT INTO note (id, waiters) VALUES (nextval('tick'), ARRAY[_sweep.job_id]);
    END IF;
END $$;

-- Does up to about _limit rows' worth of the sweeps past _floor. Returns how many rows that was.
CREATE OR REPLACE FUNCTION _sweep(_floor bigint, _limit int) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    _sweep sweep;
    _done bigint;
    _rows int;
    _total int := 0;
BEGIN
    FOR _sweep IN SELECT * FROM sweep WHERE id > _floor ORDER BY id LIMIT _limit / 10 + 1 FOR UPDATE SKIP LOCKED LOOP
        CASE _sweep.action
            WHEN 'cancel_children', 'replay_children' THEN
                SELECT * INTO _done, _rows FROM _sweep_children(_sweep, _limit);
            WHEN 'replay_waiters' THEN
                SELECT * INTO _done, _rows FROM _sweep_waiters(_sweep, _limit);
            WHEN 'give_up', 'reopen', 'replay_awaited' THEN
                SELECT * INTO _done, _rows FROM _sweep_awaited(_sweep, _limit);
            WHEN 'drop_edges' THEN
                _rows := _delete_edges(ARRAY[_sweep.job_id], _limit);
                _done := CASE WHEN _rows = _limit THEN 0 END;
            WHEN 'cancel', 'replay' THEN
                _rows := CASE WHEN CASE _sweep.action WHEN 'replay' THEN _try_replay(_sweep.job_id, true) ELSE
                    _try_cancel(ARRAY[_sweep.job_id], (SELECT parent_id FROM job WHERE id = _sweep.job_id)) = '{}'
                END THEN 1 END;
                _done := CASE WHEN _rows IS NULL THEN 0 END;
        END CASE;
        DELETE FROM sweep WHERE id = _sweep.id;
        IF _done IS NOT NULL THEN  -- to the back, so that a large one holds up no other
            INSERT INTO sweep (id, job_id, done, action, name)
            VALUES (nextval('tick'), _sweep.job_id, _done, _sweep.action, _sweep.name);
        END IF;
        _total := _total + coalesce(_rows + 10, 0);
        EXIT WHEN _total >= _limit;
    END LOOP;
    RETURN _total;
END $$;

-- Folds the notes and does the sweeps past _floor, and those that they lead to, until about _limit
-- rows are done. Returns whether it stopped with work left that is not blocked.
CREATE OR REPLACE FUNCTION _follow_up(_limit int = 1000, _floor bigint = 0) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _total int := 0;
    _rows int;
    _folded record;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RETURN false;  -- a caller's older snapshot would mislead it, so this is left to the workers
    END IF;
    LOOP
        _rows := _sweep(_floor, _limit);
        IF _rows = 0 AND (SELECT id FROM note WHERE id > _floor ORDER BY id LIMIT 1) IS NULL THEN
            RETURN false;
        END IF;
        _folded := _fold_notes(_floor, greatest(_limit, 100));
        PERFORM _notify_work(_folded.woken);
        IF _rows = 0 AND (_folded.again_at <= clock_timestamp()) IS NOT TRUE THEN
            RETURN false;
        END IF;
        _total := _total + _rows + _folded.jobs + 10;
        IF _total >= _limit THEN
            RETURN true;
        END IF;
    END LOOP;
END $$;
CALL _entry_point('follow_up_v1');

-- An operator's cancel or replay of a job and all of its descendants, whatever the job's own status.
CREATE OR REPLACE FUNCTION _on_family(_action text, _id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _floor bigint := nextval('tick');
    _job job := _lock_job(_id);
BEGIN
    IF _action = 'replay' THEN
        PERFORM _lock_dedup_keys(ARRAY[_id]), _revive(_job, true) FROM ended WHERE id = _id AND status = 'dlq';
    ELSIF _cancel(_id) THEN
        RETURN true;
    END IF;
    PERFORM _add_sweeps(_action || '_children', ARRAY[_id]);
    PERFORM _follow_up(_floor => _floor);
    RETURN true;
END $$;
CALL _entry_point('on_family_v1');
