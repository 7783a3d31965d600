-- Cancelling the jobs that have not begun their work by their `expires_at`.

-- Whether all that its runs have done is to join the line for a quota or a named lease.
CREATE OR REPLACE FUNCTION _has_only_queued(_job job) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN _job.runs = coalesce(_job.queued_runs, 0) AND _job.cursor IS NULL
       AND (SELECT bool_and(kind IN ('quota', 'lease')) FROM wait WHERE job_id = _job.id AND kind <> 'after') IS TRUE
       AND NOT EXISTS (SELECT FROM journal WHERE job_id = _job.id)
       AND NOT EXISTS (SELECT FROM spent WHERE job_id = _job.id);
END $$;

-- For a run that has stayed in such a line, and not parked. Returns whether it has expired there.
CREATE OR REPLACE FUNCTION _expire_in_line(_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM job WHERE id = _id AND CASE WHEN expires_at <= clock_timestamp() THEN _has_only_queued(job) END
    FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    PERFORM _cancel_jobs(ARRAY[_id]);
    RETURN true;
END $$;

CREATE OR REPLACE FUNCTION _end_expired(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _end_withdrawn(_ids, 'cancelled', 'Expired: it had not started by the time that `expires` gave it');
END $$;

-- Called by a claim that has taken an expired job's ready row, in place of starting it. Returns false.
CREATE OR REPLACE FUNCTION _expire_taken(_taken ready) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM job WHERE id = _taken.id FOR UPDATE SKIP LOCKED;
    IF FOUND THEN
        PERFORM _end_expired(ARRAY[_taken.id]);
    ELSE
        INSERT INTO scheduled (id, rank, due_at, queue, lane)
        VALUES (_taken.id, _taken.rank, clock_timestamp() + interval '0.25 seconds', _taken.queue, _taken.lane);
    END IF;
    IF _taken.lane IS NOT NULL THEN
        PERFORM _signal(_taken.queue, _taken.lane, 1);
    END IF;
    RETURN false;
END $$;

-- Reaches those that no claim is about to meet. Returns whether more are left.
CREATE OR REPLACE FUNCTION _expire(_limit int) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _rows tid[];
    _ids bigint[];
BEGIN
    SELECT array_agg(ctid), array_agg(job_id) INTO _rows, _ids FROM (
        SELECT ctid, job_id FROM expiry WHERE expires_at <= _now ORDER BY expires_at LIMIT _limit
        FOR UPDATE SKIP LOCKED) due;
    IF _rows IS NULL THEN
        RETURN false;
    END IF;
    PERFORM _end_expired(_withdraw_jobs(ARRAY(
        SELECT job.id FROM unnest(_ids) AS given (id) CROSS JOIN LATERAL (
            SELECT id FROM job WHERE id = given.id AND _has_expired(job, _now) FOR UPDATE SKIP LOCKED
        ) job)));
    PERFORM _expire_in_line(id) FROM running WHERE id = ANY (_ids);
    -- One that was busy keeps its row for the next pass.
    DELETE FROM expiry WHERE ctid = ANY (_rows) AND (
        (SELECT _has_expired(job, _now) FROM job WHERE id = job_id) AND (SELECT status IS NULL FROM _place WHERE id = job_id)
    ) IS NOT TRUE;
    RETURN FOUND AND cardinality(_rows) = _limit;
END $$;
CALL _entry_point('expire_v1');
