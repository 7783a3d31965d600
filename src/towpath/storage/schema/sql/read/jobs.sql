-- Reading jobs. The shapes of the replies are those of records.py.

-- _rows holds objects with a `key` and an `item`: one more than _limit if more remain.
CREATE OR REPLACE FUNCTION _page(_rows json[], _limit int) RETURNS json LANGUAGE sql IMMUTABLE AS $$
    SELECT json_build_object(
        'items', ARRAY(SELECT entry -> 'item' FROM unnest(_rows[:_limit]) AS entry),
        'next', CASE WHEN cardinality(_rows) > _limit THEN _rows[_limit] ->> 'key' END)
$$;

-- The user's documents go as strings, so that one which Python cannot read spoils no reply.
CREATE OR REPLACE FUNCTION _get_job(_id bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT to_json(shown) FROM (
        SELECT id, queue, type, status, payload::text, result::text, cursor::text, progress::text,
               headers::text, priority, lane, dedup, attempts, max_attempts, deferrals, enqueued_at,
               scheduled_for, due_at, started_at, ended_at, worker_id, last_error, parent_id,
               waiting_for, expires_at, undo_of, rerun_of, rerun_as, _spent_by(ARRAY[id]) AS spent
        FROM jobs WHERE id = _id
    ) shown);
END $$;
CALL _entry_point('get_job_v1');

-- A job for a line of a table. Of its documents it has only the start of a small payload, so a page of
-- huge jobs is as quick as any other.
CREATE OR REPLACE FUNCTION _get_job_briefly(_id bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT to_json(shown) FROM (
        SELECT id, queue, type, status,
               CASE WHEN pg_column_size(payload) < 4000 THEN _preview(payload::text) END AS payload,
               NULL AS result, NULL AS cursor, NULL AS progress, NULL AS headers, priority, lane, dedup,
               attempts, max_attempts, deferrals, enqueued_at, scheduled_for, due_at, started_at,
               ended_at, worker_id, left(split_part(last_error, E'\n', 1), 200) AS last_error,
               parent_id, waiting_for, expires_at, undo_of, rerun_of, rerun_as
        FROM jobs WHERE id = _id
    ) shown);
END $$;

CREATE OR REPLACE FUNCTION _get_briefly(_ids bigint[]) RETURNS json[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT item FROM (SELECT _get_job_briefly(id) AS item FROM unnest(_ids) AS id OFFSET 0) listed
        WHERE item IS NOT NULL);
END $$;
CALL _entry_point('get_briefly_v1');

CREATE OR REPLACE FUNCTION _history(_id bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _runs json;
BEGIN
    SELECT (SELECT coalesce(json_agg(entry ORDER BY number), '[]') FROM (
        SELECT number, worker_id, started_at, ended_at, outcome, error, traceback
        FROM run WHERE job_id = _id
        UNION ALL
        SELECT job.runs + 1, worker_id, started_at, ended_at, nullif(status, 'processing'), NULL, NULL
        FROM _place WHERE id = _id AND token IS NOT NULL
        ORDER BY number DESC LIMIT 100
    ) entry) INTO _runs FROM job WHERE id = _id;
    IF NOT FOUND THEN
        PERFORM _refuse_unknown(_id);
    END IF;
    RETURN _runs;
END $$;
CALL _entry_point('history_v1');

-- Null for an unknown id, since an error would abort a caller's transaction.
CREATE OR REPLACE FUNCTION _job_with_history(_id bigint) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT json_build_array(_get_job(id), _history(id)) FROM job WHERE id = _id);
END $$;
CALL _entry_point('job_with_history_v1');

-- A page of the jobs _ids, whose keys are _keys. It ends early once it is large. _scanned_to is where
-- to go on from if the search gave up before it had filled the page.
CREATE OR REPLACE FUNCTION _job_page(
    _ids bigint[], _keys text[], _limit int, _scanned_to text, _brief boolean
) RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _items json[] := '{}';
    _item json;
    _size bigint := 0;
BEGIN
    FOR _place IN 1 .. cardinality(_ids) LOOP
        IF _place > _limit OR _size > 32 * 1024 * 1024 THEN
            RETURN json_build_object('items', _items, 'next', _keys[_place - 1]);
        END IF;
        _item := CASE WHEN _brief THEN _get_job_briefly(_ids[_place]) ELSE _get_job(_ids[_place]) END;
        CONTINUE WHEN _item IS NULL;
        _items := _items || _item;
        _size := _size + pg_column_size(_item);
    END LOOP;
    RETURN json_build_object('items', _items, 'next', _scanned_to);
END $$;

-- Looks at a bounded number of jobs, so a rare match can give a short page with more to come.
CREATE OR REPLACE FUNCTION _get_jobs(_filter jsonb, _brief boolean, _after jsonb, _limit int)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _found record := _search_jobs(_job_filter(_filter), (_after ->> 0)::bigint, _limit + 1, 100000);
BEGIN
    RETURN _job_page(_found.ids, ARRAY(SELECT '[' || id || ']' FROM unnest(_found.ids) AS id), _limit,
                     '[' || _found.next || ']', _brief);
END $$;
CALL _entry_point('get_jobs_v1');

-- Stable, so that the matches and the end of the window come from one snapshot.
CREATE OR REPLACE FUNCTION _get_dlq(_filter jsonb, _brief boolean, _after jsonb, _limit int)
RETURNS json LANGUAGE plpgsql STABLE AS $$
DECLARE
    _window constant int := 15000;
    _only job_filter := _job_filter(_filter || CASE WHEN _filter ? 'error' THEN '{"statuses": ["dlq"]}' ELSE '{}' END::jsonb);
    _at timestamptz := coalesce((_after ->> 0)::timestamptz, 'infinity');
    _id bigint := coalesce((_after ->> 1)::bigint, 0);
    _ids bigint[];
    _keys text[];
    _resume text;
BEGIN
    PERFORM _refuse_sealed(_only);
    SELECT coalesce(array_agg(id), '{}'), array_agg(json_build_array(ended_at, id)::text) INTO _ids, _keys
    FROM (
        SELECT id, ended_at FROM (
            SELECT id, ended_at FROM ended WHERE status = 'dlq' AND (ended_at, id) < (_at, _id)
            ORDER BY ended_at DESC, id DESC LIMIT _window
        ) e
        WHERE (SELECT true FROM _matching(_only, e.id, e.id))
        LIMIT _limit + 1
    ) matches;
    IF cardinality(_ids) <= _limit THEN
        SELECT json_build_array(ended_at, id) INTO _resume FROM (
            SELECT ended_at, id FROM ended WHERE status = 'dlq' AND (ended_at, id) < (_at, _id)
            ORDER BY ended_at DESC, id DESC OFFSET _window - 1 LIMIT 1
        ) last;
    END IF;
    RETURN _job_page(_ids, _keys, _limit, _resume, _brief);
END $$;
CALL _entry_point('get_dlq_v1');

-- The largest groups among the newest _window jobs of the DLQ. Each is what the filter of its queue, type
-- and error picks. So an error goes by its class alone if one of that class has no message, and also if
-- the messages are many, as when each names an order. `commonest` then has those that recur most.
CREATE OR REPLACE FUNCTION _dlq_groups(_queue text, _window int, _limit int) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(ARRAY(
        WITH lines AS (
            SELECT queue, type, cause, split_part(cause, ':', 1) AS class, count(*) AS jobs,
                   max(ended_at) AS last_at
            FROM (SELECT id, coalesce(cause, '') AS cause, ended_at FROM ended WHERE status = 'dlq'
                  ORDER BY ended_at DESC LIMIT _window) e
            CROSS JOIN LATERAL (SELECT queue, type FROM job WHERE id = e.id LIMIT 1) j
            WHERE _queue IS NULL OR queue = _queue
            GROUP BY queue, type, cause
        ), named AS (
            SELECT *, CASE WHEN count(*) OVER kin > 5 OR bool_or(cause = class) OVER kin
                           THEN class ELSE cause END AS error,
                   rank() OVER (kin ORDER BY jobs DESC, cause) AS place
            FROM lines WINDOW kin AS (PARTITION BY queue, type, class)
        )
        SELECT to_json(groups) FROM (
            SELECT queue, type, error, sum(jobs)::bigint AS jobs, max(last_at) AS last_at,
                   coalesce(json_agg(json_build_object('error', cause, 'jobs', jobs, 'last_at', last_at) ORDER BY place)
                            FILTER (WHERE cause <> error AND jobs > 1 AND place <= 3), '[]') AS commonest
            FROM named
            GROUP BY queue, type, error ORDER BY jobs DESC, last_at DESC LIMIT _limit
        ) groups));
END $$;
CALL _entry_point('dlq_groups_v1');
