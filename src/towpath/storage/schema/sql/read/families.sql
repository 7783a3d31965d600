-- Reading a job's family and its steps. The shapes of the replies are those of model/family.py.

-- A job and its descendants, nearest first.
CREATE OR REPLACE FUNCTION _family_of(_id bigint) RETURNS TABLE (id bigint) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE family AS (
        SELECT id FROM job WHERE id = _id
        UNION ALL
        SELECT child.id FROM family CROSS JOIN LATERAL (SELECT id FROM job WHERE parent_id = family.id OFFSET 0) child
    )
    SELECT id FROM family
$$;

-- Counts at most _most jobs, or with null all of them.
CREATE OR REPLACE FUNCTION _get_family(_id bigint, _most int) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM job WHERE id = _id) THEN
        PERFORM _refuse_unknown(_id);
    END IF;
    RETURN (
        WITH members AS MATERIALIZED (
            SELECT id, coalesce(
                (SELECT status FROM ended WHERE id = family.id), (SELECT 'processing' FROM running WHERE id = family.id),
                (SELECT 'retrying' FROM job WHERE id = family.id AND retrying), 'pending') AS status
            FROM _family_of(_id) family LIMIT _most
        )
        SELECT json_build_object(
            'pending', count(*) FILTER (WHERE status = 'pending'),
            'processing', count(*) FILTER (WHERE status = 'processing'),
            'completed', count(*) FILTER (WHERE status = 'completed'),
            'failed', count(*) FILTER (WHERE status = 'retrying'),
            'dlq', count(*) FILTER (WHERE status = 'dlq'),
            'cancelled', count(*) FILTER (WHERE status = 'cancelled'),
            'spent', _spent_by(array_agg(id)))
        FROM members);
END $$;
CALL _entry_point('get_family_v1');

-- The latest _most of a job's steps, waits and unread events, oldest first, with the start of each value.
-- With null it has all of them, whole.
CREATE OR REPLACE FUNCTION _get_steps(_id bigint, _most int) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _is_open boolean := _is_unfinished(_id);
BEGIN
    IF _most IS NULL AND NOT EXISTS (SELECT FROM job WHERE id = _id) THEN
        PERFORM _refuse_unknown(_id);
    END IF;
    RETURN (
        WITH entries AS MATERIALIZED (
            SELECT kind, name, occurrence, stored_at - _seconds(coalesce(took, 0)) AS began_at,
                   CASE WHEN status IN ('ok', 'failed') OR cancelled_after IS NOT NULL THEN stored_at END AS ended_at,
                   NULL::timestamptz AS due_at, false AS awaited,
                   CASE WHEN cancelled_after IS NULL OR status = 'unknown' THEN status ELSE 'cancelled' END AS status,
                   0 AS jobs, 0 AS completed, 0 AS dlq, 0 AS cancelled, NULL AS error, (undo ->> 'id')::bigint AS undo_id, turn
            FROM journal WHERE job_id = _id AND kind = 'step'
            UNION ALL
            SELECT kind, name, occurrence, began_at, coalesce(answered_at, (SELECT ended_at FROM ended WHERE id = _id)),
                   due_at, awaited AND _is_open,
                   CASE WHEN timed_out AND kind <> 'sleep' THEN 'timed_out' WHEN answered_at IS NOT NULL THEN 'ok'
                        WHEN _is_open THEN 'open' ELSE 'cancelled' END,
                   jobs, completed, dlq, cancelled, error, NULL, NULL
            FROM wait WHERE job_id = _id AND (position IS NULL OR awaited)
            UNION ALL
            SELECT 'event', name, 1, sent_at, NULL, NULL, false, 'open', 0, 0, 0, 0, NULL, NULL, NULL FROM event
            WHERE job_id = _id
              AND (SELECT true FROM wait WHERE (job_id, kind, name) = (_id, 'event', event.name)) IS NULL
        )
        SELECT json_build_object('total', (SELECT count(*) FROM entries), 'steps', coalesce(json_agg(shown ORDER BY began_at, turn), '[]'))
        FROM (
            SELECT *, CASE kind
                WHEN 'step' THEN (
                    SELECT CASE WHEN _most IS NULL THEN value ELSE _preview(value) END FROM journal
                    WHERE (job_id, kind, name, occurrence) = (_id, 'step', latest.name, latest.occurrence))
                WHEN 'event' THEN (
                    SELECT CASE WHEN _most IS NULL THEN value ELSE _preview(value) END FROM event
                    WHERE job_id = _id AND name = latest.name)
            END AS value
            FROM (SELECT * FROM entries ORDER BY began_at DESC LIMIT _most) latest
        ) shown);
END $$;
CALL _entry_point('get_steps_v1');
