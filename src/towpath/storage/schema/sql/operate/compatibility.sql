-- COMPATIBILITY: how format 1 counts, replays and purges the DLQ. Today's code uses nothing in this file.

CREATE OR REPLACE FUNCTION _matches(_filter jsonb, _queue text, _type text, _lane text, _cause text)
RETURNS boolean LANGUAGE sql IMMUTABLE AS $$
    SELECT ((_filter ->> 'queue' IS NULL OR _filter ->> 'queue' = _queue)
        AND (_filter ->> 'type' IS NULL OR _filter ->> 'type' = _type)
        AND (_filter ->> 'lane' IS NULL OR _filter ->> 'lane' = _lane)
        AND (_filter ->> 'error' IS NULL
             OR _filter ->> 'error' IN (_cause, split_part(_cause, ':', 1)))) IS TRUE
$$;

-- How many of the newest _window jobs of the DLQ match.
CREATE OR REPLACE FUNCTION _count_dlq(_filter jsonb, _window int) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT count(*)
        FROM (SELECT id, cause FROM ended WHERE status = 'dlq' ORDER BY ended_at DESC LIMIT _window) e
        CROSS JOIN LATERAL (SELECT queue, type, lane FROM job WHERE id = e.id LIMIT 1) j
        WHERE _matches(_filter, queue, type, lane, cause));
END $$;

-- Replays or purges those that match among the next _batch jobs of the DLQ, in enqueue order. Jobs
-- that died after _cutoff are left, so a sweep cannot chase its own replays or a live failure.
CREATE OR REPLACE FUNCTION _sweep_dlq(
    _action text, _filter jsonb, _after bigint, _cutoff timestamptz, _batch int
) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _ids bigint[] := ARRAY(
        SELECT id FROM ended WHERE status = 'dlq' AND id > _after ORDER BY id LIMIT _batch);
    _id bigint;
    _job job;
    _done int := 0;
BEGIN
    _cutoff := coalesce(_cutoff, clock_timestamp());
    FOREACH _id IN ARRAY _ids LOOP
        CONTINUE WHEN NOT _in_dlq(_id, _filter, _cutoff);
        SELECT * INTO _job FROM job WHERE id = _id FOR UPDATE;
        CONTINUE WHEN NOT _in_dlq(_id, _filter, _cutoff);
        IF _action = 'purge' THEN
            _done := _done + _purge(_id)::int;
        ELSE
            _done := _done + (_revive(_job, true) IS NULL)::int;
        END IF;
    END LOOP;
    RETURN json_build_object('done', _done, 'cutoff', _cutoff, 'next', _ids[_batch]);
END $$;

CREATE OR REPLACE FUNCTION _in_dlq(_id bigint, _filter jsonb, _cutoff timestamptz) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM (SELECT * FROM ended WHERE id = _id LIMIT 1) e, (SELECT * FROM job WHERE id = _id LIMIT 1) j
        WHERE status = 'dlq' AND ended_at <= _cutoff AND _matches(_filter, queue, type, lane, cause));
END $$;

CALL _define_entry_point('count_dlq_v1', '_filter jsonb, _window int', '_count_dlq(_filter, _window)');
CALL _define_entry_point('sweep_dlq_v1',
    '_action text, _filter jsonb, _after bigint, _cutoff timestamptz, _batch int',
    '_sweep_dlq(_action, _filter, _after, _cutoff, _batch)');
