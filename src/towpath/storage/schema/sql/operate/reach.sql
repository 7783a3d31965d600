-- What an operator is told about a change: what it would touch, what it has touched, and why not to make it.

-- The jobs that cancelling, purging or replaying these would change, as waits/sweeps.sql does it, among the nearest _most.
-- With _family, the jobs' descendants are given too. A child that another job shares is listed, though a cancel
-- will spare it.
CREATE OR REPLACE FUNCTION _reach(_action text, _ids bigint[], _family boolean, _most int) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _found bigint[];
    _is_whole boolean := true;
BEGIN
    IF _action = 'purge' THEN  -- it cancels those that have not ended
        _ids := ARRAY(SELECT id FROM unnest(_ids) AS given (id) WHERE (SELECT true FROM ended WHERE id = given.id) IS NULL);
    END IF;
    IF _action <> 'replay' THEN
        _found := ARRAY(
            WITH RECURSIVE reached (id) AS (
                SELECT unnest(_ids)
                UNION
                SELECT next.id FROM reached CROSS JOIN LATERAL (
                    (SELECT id FROM job WHERE parent_id = reached.id OFFSET 0)
                    UNION ALL
                    SELECT waiter_id FROM edge WHERE job_id = reached.id AND outcome = 'open' AND name = ''
                    AND (SELECT NOT allow_failures FROM wait WHERE (job_id, kind, name) = (waiter_id, 'after', ''))
                ) next
            )
            SELECT id FROM reached LIMIT _most);
        _ids := ARRAY(SELECT id FROM job WHERE id = ANY (_found) AND NOT cancel_requested
                      AND (SELECT true FROM ended WHERE ended.id = job.id) IS NULL);
    ELSE
        IF _family THEN
            _ids := ARRAY(SELECT id FROM unnest(_ids) AS top, _family_of(top) LIMIT _most);
            _is_whole := cardinality(_ids) < _most;
        END IF;
        _found := ARRAY(
            WITH RECURSIVE reached (id, with_awaited) AS (
                SELECT id, true FROM ended WHERE id = ANY (_ids) AND status = 'dlq'
                UNION
                SELECT next.* FROM reached CROSS JOIN LATERAL (
                    SELECT waiter_id, false FROM edge WHERE job_id = reached.id AND outcome = 'dlq'
                    AND (SELECT status FROM ended WHERE id = waiter_id) = 'dlq'
                    AND name IN (SELECT name FROM _fatal_waits(waiter_id))
                    UNION ALL
                    SELECT link.job_id, true FROM _fatal_waits(reached.id) fatal CROSS JOIN LATERAL (
                        SELECT job_id FROM edge
                        WHERE (waiter_id, name) = (reached.id, fatal.name) AND outcome IN ('dlq', 'cancelled') OFFSET 0
                    ) link
                    WHERE CASE WHEN (SELECT status FROM ended WHERE id = link.job_id) = 'dlq' THEN with_awaited ELSE
                        (SELECT parent_id FROM job WHERE id = link.job_id) = reached.id AND _was_cut_off(link.job_id) END
                ) next
            )
            SELECT id FROM reached LIMIT _most);
        _ids := ARRAY(SELECT id FROM job WHERE id = ANY (_found) AND _why_final(job) IS NULL);
    END IF;
    RETURN json_build_object('ids', _ids, 'is_whole', _is_whole AND cardinality(_found) < _most, 'undone', (
        SELECT count(*) FROM unnest(_ids) AS id WHERE _action = 'cancel'
        AND (SELECT true FROM journal WHERE job_id = id AND undo -> 'options' IS NOT NULL LIMIT 1)), 'joining', (
        SELECT count(*) FROM (
            SELECT waiter_id FROM unnest(_ids) AS id, LATERAL (
                SELECT waiter_id FROM edge WHERE job_id = id AND outcome = 'open' AND name <> '' OFFSET 0) joined
            WHERE _action <> 'replay' EXCEPT SELECT unnest(_ids)
        ) waiters WHERE (SELECT true FROM ended WHERE id = waiter_id) IS NULL));
END $$;
CALL _entry_point('reach_v1');

-- Those of the jobs that are as the change would leave them, if it was asked for at _as_of or later. A due time in
-- _changes may have been counted from any moment since.
CREATE OR REPLACE FUNCTION _changed_among(_action text, _ids bigint[], _changes jsonb, _as_of timestamptz) RETURNS json
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _run_at timestamptz := _changes ->> 'run_at';
BEGIN
    RETURN json_build_object('is_spreading', (SELECT true FROM sweep ORDER BY id LIMIT 1) IS TRUE, 'ids', ARRAY(
        SELECT given.id FROM unnest(_ids) AS given (id)
        LEFT JOIN LATERAL (SELECT id, cancel_requested, priority, queue, scheduled_for FROM job WHERE id = given.id LIMIT 1) job ON true
        LEFT JOIN LATERAL (SELECT status, ended_at FROM ended WHERE id = given.id LIMIT 1) ended ON true
        WHERE CASE _action
            WHEN 'cancel' THEN coalesce(status = 'cancelled', cancel_requested)
            WHEN 'replay' THEN coalesce(ended_at > _as_of, job.id IS NOT NULL)
            WHEN 'update' THEN
                priority = coalesce((_changes -> 'priority')::int, priority) AND queue = coalesce(_changes ->> 'queue', queue)
                AND (_run_at IS NULL OR scheduled_for BETWEEN _run_at AND _run_at + (clock_timestamp() - _as_of))
            ELSE job.id IS NULL END));
END $$;
CALL _entry_point('changed_among_v1');

-- For those of the jobs in the DLQ that a replay would not help: why it would be `refused`, or the wait whose
-- stored timeout the job has died of, and would meet again.
CREATE OR REPLACE FUNCTION _dead_ends(_ids bigint[]) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT coalesce(json_object_agg(id, json_build_object('refused', refused, 'timed_out', timed_out)), '{}') FROM (
        SELECT id, (SELECT _why_final(job) FROM job WHERE id = ended.id) AS refused,
               CASE WHEN starts_with(cause, 'TimeoutError') THEN (
                   SELECT CASE WHEN (kind, status) = ('event', 'timed_out') THEN name END FROM journal
                   WHERE job_id = id AND turn IS NOT NULL
                   ORDER BY strpos(cause, quote_literal(name)) > 0 AND status = 'timed_out' DESC, turn DESC LIMIT 1) END AS timed_out
        FROM ended WHERE id = ANY (_ids) AND status = 'dlq' OFFSET 0
    ) judged WHERE coalesce(refused, timed_out) IS NOT NULL);
END $$;
CALL _entry_point('dead_ends_v1');
