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
    RETURN (SELECT waiter_id FROM edge WHERE job_id = _id AND _may_run_again(waiter_id) LIMIT 1);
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
