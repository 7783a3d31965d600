-- Reading quotas and spend. The shapes of the replies are those of model/quota.py.

-- Amounts by quota and unit.
CREATE OR REPLACE FUNCTION _spent_by(_ids bigint[]) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(json_object_agg(quota, units), '{}') FROM (
            SELECT quota, json_object_agg(unit, trim_scale(amount)) AS units
            FROM (SELECT quota, unit, sum(amount) AS amount FROM spent WHERE job_id = ANY (_ids) GROUP BY quota, unit) sums
            GROUP BY quota
        ) quotas);
END $$;

-- It counts _most of the jobs in its line.
CREATE OR REPLACE FUNCTION _describe_quota(_name text, _most int) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        WITH known AS (
            SELECT * FROM unnest(_quota_windows(_name))
        ), line AS MATERIALIZED (
            SELECT (ticket).*, 1 + coalesce(cardinality((ticket).party), 0) AS members, place
            FROM _line_order('quota', _name, _most)
            UNION ALL
            (SELECT *, 1 + coalesce(cardinality(party), 0), NULL FROM _set_aside(_name) LIMIT _most)
        )
        SELECT json_build_object(
            'name', _name,
            'limits', coalesce(json_object_agg(unit, json_build_object('limit', rate_limit, 'per', per)), '{}'),
            'used', coalesce(json_object_agg(unit, trim_scale(used)), '{}'),
            'spent', coalesce((SELECT amounts FROM quota_total WHERE quota = _name ORDER BY id DESC LIMIT 1), '{}'),
            'overridden', coalesce(array_agg(unit) FILTER (WHERE overridden), '{}'),
            'cool_until', (SELECT cool_until FROM quota WHERE name = _name AND cool_until > clock_timestamp()),
            'waiting', (SELECT least(coalesce(sum(members), 0), _most) FROM line),
            'waiters', ARRAY(SELECT unnest(job_id || party) FROM (SELECT * FROM line ORDER BY place LIMIT 10) first LIMIT 10),
            'too_large', (SELECT count(*) FROM line WHERE place IS NULL),
            'lanes', ARRAY(
                SELECT json_build_object(
                    'queue', queue, 'key', nullif(lane, ''), 'waiting', sum(members),
                    'weight', CASE WHEN lane = '' THEN 1 ELSE coalesce((_lane_settings(queue, lane)).cap, 1) END,
                    'oldest_wait', _seconds_in(clock_timestamp() - min(began_at)))
                FROM line WHERE place IS NOT NULL GROUP BY queue, lane ORDER BY sum(members) DESC, queue, lane LIMIT 20),
            'oldest_wait', (SELECT coalesce(_seconds_in(clock_timestamp() - min(began_at)), 0) FROM line))
        FROM known);
END $$;

CREATE OR REPLACE FUNCTION _get_quota(_name text) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT _describe_quota(name, 10000) FROM quota WHERE name = _name);
END $$;
CALL _entry_point('get_quota_v1');

CREATE OR REPLACE FUNCTION _get_quotas(_after jsonb, _limit int) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN _page(ARRAY(
        SELECT json_build_object('key', json_build_array(name), 'item', _describe_quota(name, 10000))
        FROM (SELECT name FROM quota WHERE name > coalesce(_after ->> 0, '') ORDER BY name LIMIT _limit + 1) page), _limit);
END $$;
CALL _entry_point('get_quotas_v1');

-- How many of the waiting jobs ask for more than these limits, by unit, whether or not the line has come to them.
CREATE OR REPLACE FUNCTION _asking_for_more(_name text, _limits jsonb) RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT count(*) FROM (
            SELECT wanted FROM wait WHERE (kind, name) = ('quota', _name) AND turn IS NOT NULL AND priority IS NOT NULL
            AND awaited LIMIT 10000
        ) tickets WHERE EXISTS (SELECT FROM jsonb_each(_limits) WHERE wanted -> key > value));
END $$;
CALL _entry_point('asking_for_more_v1');
