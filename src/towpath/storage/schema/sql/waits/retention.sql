-- What waiting jobs need kept, and deleting what a job has stored once it is itself let go.

-- Whether it is unfinished or may yet be replayed: it is in the DLQ, or was cut off by a job that is.
CREATE OR REPLACE FUNCTION _may_run_again(_id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    _job record;
BEGIN
    LOOP
        SELECT parent_id, cut_off, (SELECT status FROM ended WHERE id = _id) INTO _job FROM job WHERE id = _id;
        IF NOT FOUND OR _job.status IS DISTINCT FROM 'cancelled' OR _job.cut_off IS NULL THEN
            RETURN FOUND AND coalesce(_job.status, 'dlq') = 'dlq';
        END IF;
        _id := _job.parent_id;
    END LOOP;
END $$;

-- A job that still needs this one's result or status, or null.
CREATE OR REPLACE FUNCTION _needed_by(_id bigint) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN coalesce((SELECT waiter_id FROM edge WHERE job_id = _id AND _may_run_again(waiter_id) LIMIT 1),
                    (SELECT CASE WHEN hook_id IS NOT NULL AND _may_run_again(hook_id) THEN hook_id
                                 -- A rerun takes an undo that is gone for one that has completed.
                                 WHEN undo_of IS NOT NULL AND (SELECT status FROM ended WHERE id = _id) = 'cancelled'
                                 THEN (SELECT id FROM job undone WHERE undone.id = job.undo_of)
                                 -- And only its own rerun shows that an undo which failed has been made up for.
                                 WHEN rerun_of IS NOT NULL THEN (SELECT id FROM job undone WHERE undone.id = (
                                     SELECT undo_of FROM job undo WHERE undo.id = (_lineage(_id))[1])) END
                     FROM job WHERE id = _id));
END $$;

-- A transaction that is adding edges to unfinished jobs says so by these locks, since until it commits
-- pruning cannot see the edges. Jobs share 256 of them, so that they cannot fill the server's table of locks.
CREATE OR REPLACE FUNCTION _keep_for_edges(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(hashtext(current_schema()), share)
    FROM (SELECT DISTINCT (id % 256)::int AS share FROM unnest(_ids) AS id WHERE _is_unfinished(id)) shares;
END $$;

-- Those of the ended jobs that may be about to get an edge. Ask before looking at their edges.
CREATE OR REPLACE FUNCTION _kept_for_edges(_ids bigint[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT id FROM unnest(_ids) AS id WHERE id % 256 = ANY (ARRAY(
        SELECT objid::bigint FROM pg_locks
        WHERE locktype = 'advisory' AND objsubid = 2 AND classid = hashtext(current_schema())::oid
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database()))));
END $$;

-- Whether any job that it has added to a join is unfinished, even if it has itself ended.
CREATE OR REPLACE FUNCTION _has_open_children(_id bigint) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM wait WHERE job_id = _id AND kind = 'join' AND jobs > completed + dlq + cancelled);
END $$;

CREATE OR REPLACE FUNCTION _delete_edges(_waiters bigint[], _limit int) RETURNS int LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[];
BEGIN
    WITH deleted AS (
        DELETE FROM edge WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM edge WHERE waiter_id = ANY (_waiters) LIMIT _limit FOR UPDATE SKIP LOCKED
        )) RETURNING job_id
    )
    SELECT coalesce(array_agg(job_id), '{}') INTO _ids FROM deleted;
    PERFORM _prune_soon(_ids);
    RETURN cardinality(_ids);
END $$;

-- For jobs that will never run again: deletes their journals, waits, events and edges.
CREATE OR REPLACE FUNCTION _forget_waits(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _limit constant int := 5000;
    _waiters bigint[];
BEGIN
    WITH entries AS (
        DELETE FROM journal WHERE job_id = ANY (_ids)
    ), events AS (
        DELETE FROM event WHERE job_id = ANY (_ids)
    ), waits AS (
        DELETE FROM wait WHERE job_id = ANY (_ids) RETURNING job_id, jobs
    )
    SELECT array_agg(DISTINCT job_id) INTO _waiters FROM waits WHERE jobs > 0;
    IF _waiters IS NOT NULL AND _delete_edges(_waiters, _limit) = _limit THEN
        PERFORM _add_sweeps('drop_edges', _waiters);
    END IF;
END $$;
