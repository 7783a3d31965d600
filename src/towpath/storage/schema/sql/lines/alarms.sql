-- What moves a line when nobody asks or releases: a time that has come, or a job that has left it.

-- A share's nap is over. If its jobs can start by now, those that were passed over are no longer waited for,
-- since they may never ask again.
CREATE OR REPLACE FUNCTION _end_nap(_share line_share) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _leeway leeway := _leeway(_share);
    _passed int := _share.passed;
    _head bigint;
BEGIN
    _share.nap := least(2 * _share.nap, 60);
    _share.passed := 0;
    SELECT (ticket).job_id, floors INTO _head, _share.floors FROM _next_ticket(_share);
    IF _head IS NOT NULL AND _patience(_leeway, (SELECT position FROM scheduled WHERE id = _head) IS NOT NULL, 0, 0) < 2 THEN
        _share.passed := _passed;
    END IF;
    IF _share.passed = 0 AND _share.floors <> '{}' THEN
        PERFORM _wake_share(_share);
    ELSE
        PERFORM _store_share(_share);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION _ring(_kind text, _name text, _ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _alarm alarm;
    _share line_share;
BEGIN
    FOR _alarm IN DELETE FROM alarm WHERE id = ANY (_ids) RETURNING * LOOP
        IF _alarm.job_id IS NOT NULL THEN
            PERFORM _drop_ticket(wait, _alarm.keeps_position) FROM wait
            WHERE (job_id, kind, name) = (_alarm.job_id, _kind, _name) AND token = _alarm.token;
        ELSIF _alarm.lane IS NOT NULL THEN
            _share := _share_of(_kind, _name, _alarm.priority, _alarm.queue, _alarm.lane);
            PERFORM _end_nap(_share) WHERE _share.alarm_id = _alarm.id;
        END IF;
    END LOOP;
    PERFORM _call_line(_kind, _name);
END $$;

-- Has the sleeping shares of a locked line looked at now, since it may have more room than they expect.
CREATE OR REPLACE FUNCTION _ring_now(_kind text, _name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _ring(_kind, _name, ARRAY(
        SELECT alarm_id FROM line_share WHERE (kind, name) = (_kind, _name) AND alarm_id IS NOT NULL));
END $$;

-- Rings the alarms that are due, folds the notes, and returns when to be called again. `woken` is as for _fold_notes.
CREATE OR REPLACE FUNCTION _attend_waits(
    _note_floor bigint, _alarm_floor timestamptz, OUT again_at timestamptz, OUT woken text[]
) LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ring_at timestamptz;
    _note bigint;
    _due record;
    _folded record;
BEGIN
    SELECT (SELECT min(ring_at) FROM alarm WHERE ring_at >= _alarm_floor), (SELECT min(id) FROM note WHERE id > _note_floor)
    INTO _ring_at, _note;
    IF _note IS NULL AND (_ring_at <= _now) IS NOT TRUE THEN
        again_at := _ring_at;
        RETURN;
    ELSIF _ring_at <= _now THEN
        FOR _due IN
            SELECT kind, name, array_agg(id) AS ids
            FROM (SELECT * FROM alarm WHERE ring_at BETWEEN _ring_at AND _now ORDER BY ring_at LIMIT 500) due
            GROUP BY kind, name ORDER BY min(ring_at) LIMIT 20
        LOOP
            IF pg_try_advisory_xact_lock(_lock_key(_due.kind, _due.name)) THEN
                PERFORM _ring(_due.kind, _due.name, _due.ids);
            END IF;
        END LOOP;
        _ring_at := (SELECT greatest(ring_at, clock_timestamp() + interval '2 ms') FROM alarm
                     WHERE ring_at >= _alarm_floor ORDER BY ring_at LIMIT 1);
    END IF;
    _folded := _fold_notes(_note_floor);
    again_at := least(_ring_at, _folded.again_at);
    woken := _folded.woken;
END $$;

-- Where a worker's scan of the alarms may start; see work/floors.sql. An alarm is numbered before the clock
-- is read for it, and is never set in the past.
CREATE OR REPLACE FUNCTION _alarm_floor(_old timestamptz, _horizon_at timestamptz) RETURNS timestamptz
LANGUAGE plpgsql AS $$
BEGIN
    RETURN least(_horizon_at, (SELECT min(ring_at) FROM alarm WHERE ring_at >= _old));
END $$;
