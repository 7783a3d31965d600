-- Reading queues, lanes and workers. The shapes of the replies are those of records.py.

CREATE OR REPLACE FUNCTION _rate(_limit int, _per float8) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN _limit IS NOT NULL THEN json_build_object('limit', _limit, 'per', _per) END
$$;

CREATE OR REPLACE FUNCTION _stats(_queue text) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    -- The queues that have been forgotten still count in the whole.
    RETURN (SELECT json_build_object(
        'pending', coalesce(sum(pending), 0), 'processing', coalesce(sum(processing), 0),
        'completed', coalesce(sum(completed), 0) + coalesce((SELECT completed FROM total WHERE queue = '' AND _queue IS NULL), 0),
        'cancelled', coalesce(sum(cancelled), 0) + coalesce((SELECT cancelled FROM total WHERE queue = '' AND _queue IS NULL), 0),
        'failed', coalesce(sum(failed), 0), 'dlq', coalesce(sum(dlq), 0),
        'oldest_wait', coalesce(max(oldest_wait), 0), 'runnable', coalesce(sum(runnable), 0)
    ) FROM stats WHERE _queue IS NULL OR queue = _queue);
END $$;
CALL _entry_point('stats_v1');

CREATE OR REPLACE FUNCTION _get_queues(_after jsonb, _limit int) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN _page(ARRAY(
        SELECT json_build_object('key', json_build_array(s.queue), 'item', json_build_object(
            'name', s.queue, 'stats', to_json(s), 'paused', coalesce(q.paused, false),
            'global_concurrency', (_queue_limits(q)).cap,
            'rate', _rate(q.rate_limit, q.rate_per),
            'require_ordering', coalesce(q.require_ordering, false), 'retention', q.retention))
        FROM stats s LEFT JOIN queue q ON q.name = s.queue
        WHERE s.queue > coalesce(_after ->> 0, '') ORDER BY s.queue LIMIT _limit + 1), _limit);
END $$;
CALL _entry_point('get_queues_v1');

-- Starts, completions and failures for each minute of the last _span seconds that had any.
CREATE OR REPLACE FUNCTION _activity(_queue text, _span float8) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _since timestamptz := date_trunc('minute', clock_timestamp() - _seconds(_span));
BEGIN
    RETURN json_build_object('now', clock_timestamp(), 'minutes', ARRAY(SELECT to_json(minutes) FROM (
        SELECT minute, sum(started) AS started, sum(completed) AS completed,
               sum(failures) AS failures, sum(waited) AS waited
        FROM (
            SELECT minute, queue, started, completed, failures, waited FROM activity WHERE minute >= _since
            UNION ALL
            SELECT date_trunc('minute', at), queue, started, completed, failures, waited
            FROM tally WHERE at >= _since AND started + completed + failures > 0
        ) parts
        WHERE _queue IS NULL OR queue = _queue GROUP BY minute ORDER BY minute
    ) minutes));
END $$;
CALL _entry_point('activity_v1');

-- A lane's settings as they stand, whether or not a worker has read its latest signal.
CREATE OR REPLACE FUNCTION _lane_settings(
    _queue text, _key text, OUT cap int, OUT rate_limit int, OUT rate_per float8, OUT paused boolean,
    OUT overridden boolean, OUT paused_by bigint
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT coalesce(l.cap, asked.cap), coalesce(l.rate_limit, asked.rate_limit),
           coalesce(l.rate_per, asked.rate_per), l.paused IS TRUE OR b.job_id IS NOT NULL,
           coalesce(l.cap, l.rate_limit) IS NOT NULL, b.job_id
    INTO cap, rate_limit, rate_per, paused, overridden, paused_by
    FROM (SELECT min(job_id) AS job_id FROM blocker WHERE queue = _queue AND lane = _key) b
    LEFT JOIN lane l ON l.queue = _queue AND l.key = _key
    LEFT JOIN (
        (SELECT set_by, s.cap, s.rate_limit, s.rate_per FROM lane_state s
         WHERE queue = _queue AND key = _key ORDER BY version DESC LIMIT 1)
        UNION ALL
        (SELECT set_by, s.cap, s.rate_limit, s.rate_per FROM signal s
         WHERE queue = _queue AND lane = _key AND set_by IS NOT NULL ORDER BY set_by DESC LIMIT 1)
        ORDER BY set_by DESC LIMIT 1
    ) asked ON true;
END $$;

-- Null for a lane with no job and nothing set. _running holds the ids of its running jobs.
-- A page's lanes share a _budget of jobs to count, or null for all; `more` says that it ran out.
CREATE OR REPLACE FUNCTION _describe_lane(_queue text, _key text, _running bigint[], _budget bigint)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _most bigint := CASE WHEN _budget < 2000 THEN 2000 ELSE _budget END;
BEGIN
    RETURN (
        SELECT json_build_object(
            'queue', _queue, 'key', _key, 'concurrency', s.cap, 'rate', _rate(s.rate_limit, s.rate_per),
            'overridden', s.overridden, 'paused', s.paused, 'paused_by', s.paused_by,
            'cap_overridden', l.cap IS NOT NULL, 'rate_overridden', l.rate_limit IS NOT NULL,
            'queue_paused', (SELECT paused FROM queue WHERE name = _queue) IS TRUE,
            'running', cardinality(_running), 'deferred', later.holders, 'ready', r.jobs,
            'waiting', r.jobs + w.jobs + later.jobs - later.holders, 'more', (w.jobs = _most) IS TRUE,
            'oldest_wait', greatest(_seconds_in(clock_timestamp() - least(r.due_at, head.due_at)), 0),
            'head', coalesce(_running[1], later.holder, r.id, head.id, later.id))
        FROM _lane_settings(_queue, _key) s,
             (SELECT count(*) AS jobs, min(due_at) AS due_at, min(id) AS id FROM (
                  SELECT * FROM ready WHERE queue = _queue AND lane = _key ORDER BY position OFFSET 0
              ) admitted) r,
             (SELECT count(*) AS jobs FROM (
                  SELECT FROM waiting WHERE queue = _queue AND lane = _key ORDER BY position LIMIT _most
              ) line) w,
             (SELECT count(*) AS jobs, count(position) AS holders, min(id) AS id,
                     min(id) FILTER (WHERE position IS NOT NULL) AS holder FROM (
                  SELECT * FROM scheduled WHERE queue = _queue AND lane = _key ORDER BY id OFFSET 0
              ) put_off) later
        LEFT JOIN (SELECT id, due_at FROM waiting WHERE queue = _queue AND lane = _key
                   ORDER BY position LIMIT 1) head ON true
        LEFT JOIN lane l ON l.queue = _queue AND l.key = _key
        WHERE s.paused OR s.overridden OR cardinality(_running) + r.jobs + w.jobs + later.jobs > 0);
END $$;

-- A lane that no worker has seen yet exists only as a signal.
CREATE OR REPLACE FUNCTION _next_lane(INOUT queue text, INOUT key text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _queue text := queue;
    _key text := key;
BEGIN
    SELECT * INTO queue, key FROM (
        (SELECT l.queue, l.key FROM lane l WHERE (l.queue, l.key) > (_queue, _key) ORDER BY 1, 2 LIMIT 1)
        UNION ALL
        (SELECT s.queue, s.lane FROM signal s WHERE (s.queue, s.lane) > (_queue, _key) AND set_by IS NOT NULL
         ORDER BY 1, 2 LIMIT 1)
    ) next ORDER BY 1, 2 LIMIT 1;
END $$;

CREATE OR REPLACE FUNCTION _get_lanes(_only text, _prefix text, _budget bigint, _after jsonb, _limit int)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _queue text := coalesce(_after ->> 0, _only, '');
    _key text := coalesce(_after ->> 1, '');
    _running jsonb := (
        SELECT jsonb_object_agg(lane, ids) FROM (
            SELECT json_build_array(queue, lane)::text AS lane, array_agg(id ORDER BY id) AS ids
            FROM running WHERE lane IS NOT NULL GROUP BY 1
        ) lanes);
    _item json;
    _rows json[] := '{}';
BEGIN
    -- Bounded, since idle lanes that are not swept yet are looked at and left out.
    FOR _step IN 1 .. _limit + 2000 LOOP
        IF _key < _prefix COLLATE "C" AND _queue <> '' THEN
            _key := _prefix;  -- the lane with just that key, if there is one, comes first
        ELSE
            SELECT * INTO _queue, _key FROM _next_lane(_queue, _key);
            IF _queue IS NULL OR _queue <> _only THEN
                RETURN _page(_rows, _limit);
            ELSIF _key < _prefix COLLATE "C" THEN
                CONTINUE;
            ELSIF NOT starts_with(_key, _prefix) THEN
                _key := repeat(chr(1114111), 129);  -- past every key of this queue
                CONTINUE;
            END IF;
        END IF;
        _item := _describe_lane(_queue, _key, ARRAY(
            SELECT jsonb_array_elements(_running -> json_build_array(_queue, _key)::text)::bigint), _budget);
        CONTINUE WHEN _item IS NULL;
        _budget := _budget - (_item ->> 'waiting')::bigint;
        _rows := _rows || json_build_object('key', json_build_array(_queue, _key), 'item', _item);
        IF cardinality(_rows) > _limit THEN
            RETURN _page(_rows, _limit);
        END IF;
    END LOOP;
    RETURN json_build_object(
        'items', _page(_rows, _limit) -> 'items', 'next', json_build_array(_queue, _key)::text);
END $$;
CALL _entry_point('get_lanes_v1');

CREATE OR REPLACE FUNCTION _running_in(_queue text, _key text) RETURNS bigint[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT id FROM running WHERE queue = _queue AND lane = _key ORDER BY id)
$$;

-- As _get_lanes, for those whose key holds some text. No index helps, so it reads the keys in order.
CREATE OR REPLACE FUNCTION _find_lanes(_filter jsonb, _budget bigint, _after jsonb, _limit int)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _only job_filter := _job_filter(_filter);
    _queue text := coalesce(_after ->> 0, _only.queue, '');
    _key text := coalesce(_after ->> 1, '');
    _most int := _limit + 2000;  -- idle lanes that are not swept yet are looked at and left out
    _found record;
    _item json;
    _rows json[] := '{}';
BEGIN
    FOR _found IN
        (SELECT queue, key FROM lane
         WHERE (queue, key) > (_queue, _key) AND queue = coalesce(_only.queue, queue) AND _mentions(key, _only)
         ORDER BY 1, 2 LIMIT _most)
        UNION
        (SELECT DISTINCT queue, lane FROM signal
         WHERE (queue, lane) > (_queue, _key) AND set_by IS NOT NULL
           AND queue = coalesce(_only.queue, queue) AND _mentions(lane, _only)
         ORDER BY 1, 2 LIMIT _most)
        ORDER BY 1, 2 LIMIT _most
    LOOP
        _most := _most - 1;
        _item := _describe_lane(_found.queue, _found.key, _running_in(_found.queue, _found.key), _budget);
        IF _item IS NOT NULL THEN
            _budget := _budget - (_item ->> 'waiting')::bigint;
            _rows := _rows || json_build_object('key', json_build_array(_found.queue, _found.key), 'item', _item);
        END IF;
        EXIT WHEN cardinality(_rows) > _limit;
        IF _most = 0 THEN
            RETURN json_build_object(
                'items', _page(_rows, _limit) -> 'items', 'next', json_build_array(_found.queue, _found.key)::text);
        END IF;
    END LOOP;
    RETURN _page(_rows, _limit);
END $$;
CALL _entry_point('find_lanes_v1');

CREATE OR REPLACE FUNCTION _lanes_named(_key text) RETURNS json[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT item FROM (
            SELECT _describe_lane(name, _key, _running_in(name, _key), 0) AS item
            FROM (SELECT DISTINCT name FROM queue_name ORDER BY name) names OFFSET 0
        ) described WHERE item IS NOT NULL);
END $$;
CALL _entry_point('lanes_named_v1');

-- The jobs that hold a lane's slots.
CREATE OR REPLACE FUNCTION _lane_holders(_queue text, _key text, _limit int) RETURNS json[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN _get_briefly(ARRAY(
        SELECT unnest(_running_in(_queue, _key))
        UNION ALL
        (SELECT id FROM scheduled WHERE queue = _queue AND lane = _key AND position IS NOT NULL
         ORDER BY id LIMIT _limit)
        UNION ALL
        (SELECT id FROM ready WHERE queue = _queue AND lane = _key ORDER BY position LIMIT _limit)
        LIMIT _limit));
END $$;
CALL _entry_point('lane_holders_v1');

-- The share of a table, in percent, that is about a megabyte.
CREATE OR REPLACE FUNCTION _sampled(_table regclass) RETURNS float4 LANGUAGE sql AS $$
    SELECT least(100, 100.0 * 1024 * 1024 / greatest(pg_relation_size(_table), 1))
$$;

-- The lanes with the most jobs that wait, longest first. A job may wait for a slot, or with one for its
-- queue's cap or for a worker, or without one for its time. No index counts by lane, so they are picked
-- from samples, which a long line cannot hide from.
CREATE OR REPLACE FUNCTION _longest_lanes(_only text, _budget bigint, _limit int) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _in_line float4 := _sampled('waiting');
    _ready float4 := _sampled('ready');
    _put_off float4 := _sampled('scheduled');
    _picked record;
    _item json;
    _items json[] := '{}';
BEGIN
    FOR _picked IN
        SELECT queue, lane FROM (
            SELECT queue, lane, 1 / _in_line AS weight FROM waiting TABLESAMPLE SYSTEM (_in_line) REPEATABLE (0)
            UNION ALL
            SELECT queue, lane, 1 / _ready FROM ready TABLESAMPLE SYSTEM (_ready) REPEATABLE (0)
            UNION ALL
            SELECT queue, lane, 1 / _put_off FROM scheduled TABLESAMPLE SYSTEM (_put_off) REPEATABLE (0)
            WHERE position IS NULL
        ) samples
        WHERE lane IS NOT NULL AND (_only IS NULL OR queue = _only)
        GROUP BY queue, lane ORDER BY sum(weight) DESC, queue, lane LIMIT _limit
    LOOP
        _item := _describe_lane(_picked.queue, _picked.lane, _running_in(_picked.queue, _picked.lane), _budget);
        CONTINUE WHEN _item IS NULL;
        _items := _items || _item;
        _budget := _budget - (_item ->> 'waiting')::bigint;
    END LOOP;
    -- Where counting stopped short, the sample's order is the better guess.
    RETURN to_json(ARRAY(
        SELECT item FROM unnest(_items) WITH ORDINALITY AS picked (item, place)
        ORDER BY CASE WHEN (item ->> 'more')::boolean THEN NULL ELSE (item ->> 'waiting')::bigint END DESC,
                 place));
END $$;
CALL _entry_point('longest_lanes_v1');

-- Newest first. With _by_state, those that are online come before those that crashed, and those
-- before the ones that stopped.
CREATE OR REPLACE FUNCTION _get_workers(_by_state boolean, _after jsonb, _limit int) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _after_id bigint := _after ->> 0;
    _running jsonb := (
        SELECT jsonb_object_agg(worker_id, jsonb_build_object('count', jobs, 'ids', ids[:5]))
        FROM (SELECT worker_id, count(*) AS jobs, array_agg(id ORDER BY started_at, id) AS ids
              FROM running GROUP BY 1) counts);
BEGIN
    RETURN _page(ARRAY(
        SELECT json_build_object(
            'key', CASE WHEN _by_state THEN json_build_array(id, state) ELSE json_build_array(id) END,
            'item', json_build_object(
                'id', id, 'host', host, 'pid', pid, 'queues', queues, 'types', types,
                'concurrency', concurrency, 'running', coalesce(_running -> id::text -> 'count', '0'),
                'jobs', coalesce(_running -> id::text -> 'ids', '[]'), 'started_at', started_at,
                'heartbeat_at', heartbeat_at, 'stopped_at', stopped_at, 'online', online))
        FROM (
            SELECT * FROM worker w,
                LATERAL (SELECT (SELECT true FROM _online_worker o WHERE o.id = w.id) IS TRUE AS online OFFSET 0) seen,
                LATERAL (SELECT CASE WHEN _by_state THEN online::int + (stopped_at IS NULL)::int ELSE 0 END AS state) sorted
            WHERE _after IS NULL OR (state, id) < (coalesce((_after ->> 1)::int, 0), _after_id)
            ORDER BY state DESC, id DESC LIMIT _limit + 1
        ) listed), _limit);
END $$;
CALL _entry_point('get_workers_v3');
