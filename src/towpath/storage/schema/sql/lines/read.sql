-- Reading a line. These go through its tickets, up to a bound.

-- The tickets whose jobs are still in line, each with about when its turn will come: by priority, and then
-- by the tag that it would be served at. It reads _most of each share, and three times that in all.
CREATE OR REPLACE FUNCTION _line_order(_kind text, _name text, _most int)
RETURNS TABLE (ticket wait, place bigint) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _shares line_share[] := ARRAY(
        SELECT line_share FROM line_share WHERE (kind, name) = (_kind, _name) AND floors <> '{}'
        ORDER BY priority DESC LIMIT _most);
    _windows quota_window[] := CASE WHEN _kind = 'quota' THEN _quota_windows(_name) END;
BEGIN
    RETURN QUERY
    WITH queued AS MATERIALIZED (
        SELECT whole, share.priority, share.queue, share.lane, share.arrival IS NULL AS sleeps, share.tag, share.arrival,
               coalesce((SELECT max(((whole).wanted -> unit)::float8 * per / rate_limit) FROM unnest(_windows)), 1)
                   / weight AS stride
        FROM unnest(_shares) share
        CROSS JOIN LATERAL (
            SELECT CASE WHEN share.lane = '' THEN 1 ELSE coalesce((_lane_settings(share.queue, share.lane)).cap, 1) END
                AS weight OFFSET 0) weighed
        CROSS JOIN LATERAL jsonb_each(share.floors)
        CROSS JOIN LATERAL (
            SELECT wait AS whole FROM wait
            WHERE (kind, name, priority, queue, lane, turn)
                = (_kind, _name, share.priority, share.queue, share.lane, key COLLATE "C")
              AND position > value::bigint AND awaited AND (SELECT true FROM ended WHERE id = job_id) IS NULL
            ORDER BY position LIMIT _most
        ) tickets LIMIT 3 * _most
    )
    SELECT whole, row_number() OVER (ORDER BY priority DESC, sleeps, tag + before, arrival, (whole).position) FROM (
        SELECT *, sum(stride) OVER (PARTITION BY priority, queue, lane
                                    ORDER BY (whole).turn <> 'continuing', (whole).position) - stride AS before
        FROM queued
    ) tagged;
END $$;

-- How many jobs are ahead of a ticket, as far as _most.
CREATE OR REPLACE FUNCTION _ahead_of(_ticket wait, _most int) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF _is_woken(_ticket.turn) OR _ticket.turn = 'aside' THEN
        RETURN 0;
    END IF;
    RETURN least(_most, (
        SELECT min(place) - 1 FROM _line_order(_ticket.kind, _ticket.name, _most) WHERE (ticket).position = _ticket.position));
END $$;

-- The tickets that ask for more than an operator's override allows.
CREATE OR REPLACE FUNCTION _set_aside(_quota text) RETURNS SETOF wait LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT * FROM wait WHERE (kind, name, priority, queue, lane, turn) = ('quota', _quota, 0, '', '', 'aside')
    AND (SELECT true FROM ended WHERE id = job_id) IS NULL ORDER BY position;
END $$;
