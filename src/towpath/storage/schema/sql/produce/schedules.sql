-- Storing and steering recurring jobs; maintenance/cron.sql fires them. The client works out tick times,
-- from this database's clock.

-- A schedule keeps its next tick unless its timing changes, so a restart loses no tick. It keeps a
-- pause in any case.
CREATE OR REPLACE FUNCTION _set_schedules(_given json) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO schedule AS old (
        name, cron, every, timezone, catch_up, overlap, in_code, by_scheduler, job, next_at)
    SELECT name, cron, every, timezone, catch_up, overlap, in_code, by_scheduler IS TRUE, job, next_at
    FROM json_populate_recordset(NULL::schedule, _given) ORDER BY name COLLATE "C"
    ON CONFLICT (name) DO UPDATE
    SET (cron, every, timezone, catch_up, overlap, in_code, by_scheduler, job) = (
            excluded.cron, excluded.every, excluded.timezone, excluded.catch_up, excluded.overlap,
            excluded.in_code, excluded.by_scheduler, excluded.job),
        next_at = CASE WHEN old.paused OR (old.cron, old.every, old.timezone)
                            IS NOT DISTINCT FROM (excluded.cron, excluded.every, excluded.timezone)
                       THEN old.next_at ELSE excluded.next_at END;
    PERFORM _notify('schedule', '');
    RETURN true;
END $$;
CALL _entry_point('set_schedules_v1', '_given #>> ''{0, job, payload}''');

CREATE OR REPLACE FUNCTION _unschedule(_name text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM schedule WHERE name = _name;
    RETURN FOUND;
END $$;
CALL _entry_point('unschedule_v1');

CREATE OR REPLACE FUNCTION _lock_schedule(_name text) RETURNS schedule LANGUAGE plpgsql AS $$
DECLARE
    _schedule schedule;
BEGIN
    SELECT * INTO _schedule FROM schedule WHERE name = _name FOR UPDATE;
    IF NOT FOUND THEN
        PERFORM _refuse('input', format(
            'There is no schedule named %L. `towpath schedules` lists them.', _name));
    END IF;
    RETURN _schedule;
END $$;

-- What the client needs to work out a schedule's ticks (storage/calls/schedules.py, Timing).
CREATE OR REPLACE FUNCTION _timing(_schedule schedule) RETURNS json LANGUAGE sql STABLE AS $$
    SELECT json_build_object(
        'name', _schedule.name, 'cron', _schedule.cron, 'every', _schedule.every,
        'timezone', _schedule.timezone, 'catch_up', _schedule.catch_up, 'next_at', _schedule.next_at)
$$;

-- Whether ticks that were worked out from _seen, a _timing, still hold.
CREATE OR REPLACE FUNCTION _has_timing(_schedule schedule, _seen json) RETURNS boolean
LANGUAGE sql STABLE AS $$
    SELECT (_schedule.cron, _schedule.every, _schedule.timezone, _schedule.next_at) IS NOT DISTINCT FROM (
        _seen ->> 'cron', (_seen ->> 'every')::float8, _seen ->> 'timezone', (_seen ->> 'next_at')::timestamptz)
$$;

CREATE OR REPLACE FUNCTION _get_timing(_name text) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT _timing(schedule) FROM schedule WHERE name = _name);
END $$;
CALL _entry_point('get_timing_v1');

-- Returns whether it was not paused already.
CREATE OR REPLACE FUNCTION _pause_schedule(_name text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _lock_schedule(_name);
    UPDATE schedule SET paused = true, next_at = NULL, held_until = NULL WHERE name = _name AND NOT paused;
    RETURN FOUND;
END $$;
CALL _entry_point('pause_schedule_v1');

-- Returns whether it was paused, or null if its timing has changed since _next_at was worked out.
CREATE OR REPLACE FUNCTION _resume_schedule(_name text, _seen json, _next_at timestamptz)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _schedule schedule := _lock_schedule(_name);
BEGIN
    IF NOT _schedule.paused THEN
        RETURN false;
    ELSIF NOT _has_timing(_schedule, _seen) THEN
        RETURN NULL;
    END IF;
    UPDATE schedule SET paused = false, next_at = _next_at WHERE name = _name;
    PERFORM _notify('schedule', '');
    RETURN true;
END $$;
CALL _entry_point('resume_schedule_v1');

-- Its ticks must not overlap, and its last job, or a child that it joins, is unfinished.
CREATE OR REPLACE FUNCTION _is_busy(_schedule schedule) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN NOT _schedule.overlap
       AND (_is_unfinished(_schedule.last_job_id) OR _has_open_children(_schedule.last_job_id));
END $$;

-- Enqueues a locked schedule's job for one tick, and replies as _enqueue does. While it is busy, the
-- tick is a duplicate of its last job.
--
-- An open transaction may have enqueued the job's dedup key. Waiting for that would keep the
-- schedule's row, and the rest of its batch, from other processes. So it raises lock_not_available.
CREATE OR REPLACE FUNCTION _enqueue_tick(_schedule schedule, _tick timestamptz) RETURNS json
LANGUAGE plpgsql SET lock_timeout = '5ms' AS $$
DECLARE
    _job jsonb := _schedule.job::jsonb - 'payload' || jsonb_build_object(
        'run_at', _tick, 'schedule', CASE WHEN NOT _schedule.overlap THEN _schedule.name END);
BEGIN
    IF _is_busy(_schedule) THEN
        RETURN json_build_object('ids', ARRAY[_schedule.last_job_id], 'duplicates', ARRAY[1]);
    END IF;
    IF _job ->> 'expires_in' IS NOT NULL THEN
        _job := _job - 'expires_in'
            || jsonb_build_object('expires_at', _tick + _seconds((_job ->> 'expires_in')::float8));
    END IF;
    RETURN _enqueue(json_build_array(_job), _schedule.job ->> 'payload', _job ? 'dedup_key');
END $$;

-- An extra tick, now. The regular ones stay as they are.
CREATE OR REPLACE FUNCTION _run_schedule(_name text) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _schedule schedule := _lock_schedule(_name);
    _added json := _enqueue_tick(_schedule, clock_timestamp());
BEGIN
    IF _added ->> 'refusal' IS NOT NULL THEN
        PERFORM _refuse('input', _added ->> 'refusal');
    END IF;
    UPDATE schedule SET last_job_id = (_added -> 'ids' ->> 0)::bigint WHERE name = _name;
    RETURN json_build_object(
        'id', _added -> 'ids' -> 0, 'created', json_array_length(_added -> 'duplicates') = 0);
END $$;
CALL _entry_point('run_schedule_v1');

-- Its queue has workers, and none of them declares it any more. With no worker at all it is not,
-- since then the application is merely down and its ticks are to be caught up. Dedicated schedulers
-- are not registered, so one of theirs is known to be gone only once it has missed a tick.
CREATE OR REPLACE FUNCTION _is_retired(_schedule schedule) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN _schedule.in_code
       AND (NOT _schedule.by_scheduler OR _schedule.next_at < clock_timestamp() - interval '30 seconds') IS TRUE
       AND NOT EXISTS (SELECT FROM _online_worker WHERE _schedule.name = ANY (schedules))
       AND EXISTS (SELECT FROM _online_worker WHERE queues IS NULL
                   OR coalesce(_schedule.job ->> 'queue', 'default') = ANY (queues));
END $$;

CREATE OR REPLACE FUNCTION _get_schedules(_after jsonb, _limit int) RETURNS json
LANGUAGE plpgsql AS $$
BEGIN
    RETURN _page(ARRAY(
        SELECT json_build_object('key', json_build_array(name), 'item', json_build_object(
            'name', name, 'type', job ->> 'type', 'queue', coalesce(job ->> 'queue', 'default'),
            'cron', cron, 'every', every, 'timezone', timezone, 'catch_up', catch_up,
            'overlap', overlap, 'in_code', in_code, 'next_at', next_at, 'last_job_id', last_job_id,
            'paused', paused, 'retired', _is_retired(schedule)))
        FROM schedule WHERE name > coalesce(_after ->> 0, '')
        ORDER BY name LIMIT _limit + 1), _limit);
END $$;
CALL _entry_point('get_schedules_v2');
