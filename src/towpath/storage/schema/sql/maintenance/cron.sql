-- Firing schedules. A process claims a batch of those that are due, works out their ticks, and fires
-- them. The claim only keeps others from doing the same work. What gives each tick one job is that
-- firing moves a schedule on from the time that was seen.
--
-- A schedule declared in code is fired only by processes whose code declares it (_declared), which
-- is what stops it when it is removed.

CREATE OR REPLACE FUNCTION _missing_schedules(_declared text[]) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT declared FROM unnest(_declared) AS declared
                 WHERE (SELECT name FROM schedule WHERE name = declared) IS NULL);
END $$;
CALL _entry_point('missing_schedules_v1');

-- _passed names the schedules that the caller cannot read. `next_in` is how soon to ask again.
CREATE OR REPLACE FUNCTION _claim_schedules(_declared text[], _passed text[], _limit int) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _claimed json[];
BEGIN
    WITH claimed AS (
        UPDATE schedule SET held_until = _now + interval '2 seconds' WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM schedule
            WHERE next_at IS NOT NULL AND greatest(next_at, held_until) <= _now
              AND (NOT in_code OR name = ANY (_declared)) AND name <> ALL (_passed)
            ORDER BY greatest(next_at, held_until) LIMIT _limit FOR UPDATE SKIP LOCKED
        )) RETURNING next_at, name, _timing(schedule) AS timing
    )
    SELECT coalesce(array_agg(timing ORDER BY next_at, name), '{}') INTO _claimed FROM claimed;
    RETURN json_build_object('now', _now, 'schedules', _claimed, 'next_in', (
        SELECT _seconds_in(greatest(next_at, held_until) - clock_timestamp()) FROM schedule
        WHERE cardinality(_claimed) = 0 AND next_at IS NOT NULL
          AND (NOT in_code OR name = ANY (_declared)) AND name <> ALL (_passed)
        ORDER BY greatest(next_at, held_until) LIMIT 1));
END $$;
CALL _entry_point('claim_schedules_v1');

-- Enqueues a job for each of a locked schedule's _ticks, and moves it on to _next_at. Whatever goes
-- wrong concerns this schedule alone, which stays due and is tried again.
--
--   outcome  | reason
--   fired    | why the queue refused the job, if it did; the tick is then missed
--   locked   |
--   failed   | the error
CREATE OR REPLACE FUNCTION _fire(
    _schedule schedule, _ticks timestamptz[], _next_at timestamptz, OUT outcome text, OUT reason text
) LANGUAGE plpgsql AS $$
DECLARE
    _tick timestamptz;
    _added json;
    _wait interval;
BEGIN
    BEGIN
        FOREACH _tick IN ARRAY _ticks LOOP
            _added := _enqueue_tick(_schedule, _tick);
            reason := _added ->> 'refusal';
            EXIT WHEN reason IS NOT NULL;
            _schedule.last_job_id := _added -> 'ids' ->> 0;
        END LOOP;
    EXCEPTION
        WHEN lock_not_available OR deadlock_detected THEN
            outcome := 'locked';
            _wait := least(greatest((clock_timestamp() - _schedule.next_at) / 4, '0.1 seconds'), '2 seconds');
        WHEN OTHERS THEN
            outcome := 'failed';
            reason := SQLERRM;
            _wait := '5 seconds';
    END;
    IF outcome IS NULL THEN
        outcome := 'fired';
        UPDATE schedule SET next_at = _next_at, held_until = NULL, last_job_id = _schedule.last_job_id
        WHERE name = _schedule.name;
    ELSE
        UPDATE schedule SET held_until = clock_timestamp() + _wait WHERE name = _schedule.name;
    END IF;
END $$;

-- _firings is an array of storage/calls/schedules.py's Firing. The reply leaves out the schedules
-- that have been fired, changed or removed since they were seen.
CREATE OR REPLACE FUNCTION _fire_schedules(_firings json) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    _firing record;
    _schedule schedule;
    _fired record;
    _reply json[] := '{}';
BEGIN
    FOR _firing IN
        SELECT seen ->> 'name' AS name, *
        FROM json_to_recordset(_firings) AS (seen json, ticks timestamptz[], next_at timestamptz)
        ORDER BY (seen ->> 'name') COLLATE "C"
    LOOP
        SELECT * INTO _schedule FROM schedule WHERE name = _firing.name FOR UPDATE;
        CONTINUE WHEN NOT FOUND OR NOT _has_timing(_schedule, _firing.seen);
        _fired := _fire(_schedule, _firing.ticks, _firing.next_at);
        _reply := _reply || json_build_object(
            'name', _firing.name, 'outcome', _fired.outcome, 'reason', _fired.reason);
    END LOOP;
    RETURN to_json(_reply);
END $$;
CALL _entry_point('fire_schedules_v1');
