-- Serving a line: whenever there is room, the jobs whose turn it is are woken, and the room is kept for them.
-- One that does not fit stops the line, so that small requests cannot starve it. But a job that cannot start
-- must not stop it, or keep room that others could use. Its share sleeps until that job is back.

CREATE OR REPLACE FUNCTION _leeway(_share line_share) RETURNS leeway LANGUAGE plpgsql AS $$
DECLARE
    _queue text := _share.queue;
    _lane text := _share.lane;
    _leeway leeway;
    _settings queue;
    _lane_limits record;
BEGIN
    SELECT * INTO _settings FROM queue WHERE name = _queue;
    _leeway.is_served := EXISTS (SELECT FROM _online_worker WHERE queues IS NULL OR _queue = ANY (queues))
        AND (((_line_of(_share.kind, _share.name)).stalled ->> _queue)::timestamptz > clock_timestamp()) IS NOT TRUE;
    _leeway.is_paused := _settings.paused IS TRUE;
    _leeway.starts := (_room_under(_settings, NULL, 1000)).room;
    _leeway.weight := 1;
    IF _lane <> '' THEN
        _lane_limits := _lane_settings(_queue, _lane);
        _leeway.is_paused := _leeway.is_paused OR _lane_limits.paused;
        _leeway.weight := coalesce(_lane_limits.cap, 1);
        SELECT _leeway.weight - held, stored_at > clock_timestamp() - interval '0.25 seconds'
        INTO _leeway.slots, _leeway.is_moving
        FROM lane_state WHERE queue = _queue AND key = _lane ORDER BY version DESC LIMIT 1;
        IF _lane_limits.rate_limit IS NOT NULL THEN
            _leeway.starts := least(_leeway.starts, (
                _rate_room(_queue, _lane, _limits(NULL, _lane_limits.rate_limit, _lane_limits.rate_per))).room);
        END IF;
    END IF;
    RETURN _leeway;
END $$;

-- For how many seconds room is kept for a parked job, when _out jobs of its share have been called before it.
--
-- A lane that is only busy gets its share kept for a moment, or lanes would share the room by their speed.
-- A job that has missed its call _misses times is given longer, so that no cap, rate or busy fleet can starve it.
CREATE OR REPLACE FUNCTION _patience(_leeway leeway, _holds_slot boolean, _out int, _misses int) RETURNS float8
LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE
        WHEN _leeway.is_paused OR NOT _leeway.is_served THEN 0
        WHEN _out < free THEN 2 * longer
        WHEN _out = 0 AND _misses > 0 THEN longer / 2
        WHEN free > 0 OR (_leeway.starts > 0 AND _leeway.is_moving) THEN 0.25
        ELSE 0 END
    FROM (SELECT least(_leeway.starts, CASE WHEN NOT _holds_slot THEN _leeway.slots END) AS free,
                 2 ^ least(_misses, 8) AS longer) facts
$$;

-- The ticket that a share serves next, if any, and the share's floors from now on.
CREATE OR REPLACE FUNCTION _next_ticket(_share line_share, OUT ticket wait, OUT floors jsonb)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _head wait;
BEGIN
    floors := '{}';
    FOR _head IN
        SELECT head.* FROM jsonb_each(_share.floors) CROSS JOIN LATERAL (
            SELECT * FROM wait
            WHERE (kind, name, priority, queue, lane, turn)
                = (_share.kind, _share.name, _share.priority, _share.queue, _share.lane, key COLLATE "C")
              AND position > value::bigint
            ORDER BY position LIMIT 1
        ) head
    LOOP
        floors := floors || jsonb_build_object(_head.turn, _head.position - 1);
        CONTINUE WHEN _head.turn = 'waiting' AND _share.passed > 0;
        IF ((ticket.turn <> 'continuing', ticket.position) < (_head.turn <> 'continuing', _head.position)) IS NOT TRUE THEN
            ticket := _head;
        END IF;
    END LOOP;
END $$;

-- Null if the amounts fit now, and otherwise when to look again. It is infinite if they never will.
CREATE OR REPLACE FUNCTION _fits_at(_windows quota_window[], _wanted jsonb) RETURNS timestamptz
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _window quota_window;
    _amount numeric;
    _at timestamptz;
BEGIN
    FOREACH _window IN ARRAY _windows LOOP
        _amount := _wanted -> _window.unit;
        _window.rate_limit := coalesce(_window.rate_limit, (_wanted -> 'limit')::int);
        IF _amount > _window.rate_limit THEN
            RETURN 'infinity';
        ELSIF _window.used + _window.promised + _amount > _window.rate_limit THEN
            _at := greatest(_at, coalesce(_window.frees_at, _room_at(_window, _amount + _window.promised, 200)));
        END IF;
    END LOOP;
    RETURN _at;
END $$;

-- Calls a share's jobs until its tag reaches _until, which is the next share's.
CREATE OR REPLACE FUNCTION _serve_share(_pass line_pass, _tier line_tier, _share line_share, _until float8)
RETURNS line_pass LANGUAGE plpgsql AS $$
DECLARE
    _as_it_was line_share := _share;
    _key text := jsonb_build_array(_share.queue, _share.lane);
    _out int := coalesce(_pass.calls -> _key, '0');
    _leeway leeway := _leeway(_share);
    _next record;
    _ticket wait;
    _job record;
    _fits_at timestamptz;
    _patience float8;
    _turn text;
    _wake_at timestamptz;
BEGIN
    LOOP
        _next := _next_ticket(_share);
        _ticket := _next.ticket;
        _share.floors := _next.floors;
        IF _ticket.job_id IS NULL THEN
            _share.arrival := NULL;
            EXIT;
        END IF;
        EXIT WHEN _pass.budget <= 0 OR (_share.tag >= _until AND _share.tag > _as_it_was.tag);
        _pass.budget := _pass.budget - 1;

        SELECT (SELECT true FROM running WHERE id = job.id) AS is_running,
               (SELECT true FROM scheduled WHERE id = job.id AND position IS NOT NULL) IS TRUE AS holds_slot,
               (SELECT true FROM ended WHERE id = job.id) OR _has_expired(job, clock_timestamp()) AS is_over,
               NOT EXISTS (SELECT FROM _online_worker WHERE job.type = ANY (types)
                           AND (queues IS NULL OR job.queue = ANY (queues))) AS is_unhandled
        INTO _job FROM job WHERE id = _ticket.job_id;
        _fits_at := _fits_at(_pass.windows, _ticket.wanted);
        _patience := CASE WHEN _job.is_running THEN 2 ELSE _patience(_leeway, _job.holds_slot, _out, _ticket.calls) END;

        IF _job.is_over OR NOT _ticket.awaited OR _fits_at = 'infinity' OR (_job.is_unhandled AND _leeway.is_served) THEN
            _turn := NULL;  -- this job alone is concerned, and is woken to meet whatever awaits it
        ELSIF _fits_at IS NULL THEN
            _turn := CASE WHEN _patience > 0 THEN 'called' ELSE 'passed' END;
        ELSIF _patience > 0 OR _share.kind = 'lease' THEN  -- nobody behind it could have the lease either
            _pass.stopped_until := _fits_at;
            EXIT;
        ELSE
            _share.arrival := NULL;
            _wake_at := _fits_at;
            EXIT;
        END IF;

        UPDATE wait SET turn = _turn, call = nextval('tick'), promised_until = clock_timestamp() + _seconds(_patience),
                        calls = calls + (_out = 0 OR _patience >= 2)::int
        WHERE ctid = (SELECT ctid FROM wait WHERE (job_id, kind, name) = (_ticket.job_id, _ticket.kind, _ticket.name)
                      FOR UPDATE SKIP LOCKED);
        IF NOT FOUND THEN
            _pass.stopped_until := clock_timestamp();
            EXIT;
        END IF;
        _pass.woken := _pass.woken || _ticket.job_id || _release_party(_ticket);
        IF _turn = 'passed' THEN
            _share.passed := _share.passed + 1;
        ELSIF _turn = 'called' THEN
            _out := _out + 1;
            _share.stride := 1e-6;
            FOR _unit IN 1 .. cardinality(_pass.windows) LOOP
                CONTINUE WHEN NOT _ticket.wanted ? (_pass.windows[_unit]).unit;
                _pass.windows[_unit].promised :=
                    (_pass.windows[_unit]).promised + (_ticket.wanted -> (_pass.windows[_unit]).unit)::numeric;
                -- A request costs the time for which it uses up its scarcest unit.
                _share.stride := greatest(_share.stride, (_ticket.wanted -> (_pass.windows[_unit]).unit)::float8
                    * (_pass.windows[_unit]).per / coalesce((_pass.windows[_unit]).rate_limit, 1));
            END LOOP;
            _share.stride := _share.stride / _leeway.weight;
            _tier.clock := _share.tag;
            _tier.arrival := _share.arrival;
            IF _share.lane = '' THEN
                _tier.unlaned_tag := greatest(_tier.unlaned_tag, _share.tag) + _share.stride;
            END IF;
            _share.tag := CASE WHEN _share.lane = '' THEN _tier.unlaned_tag ELSE _share.tag + _share.stride END;
            _share.arrival := nextval('tick');
            _share.nap := NULL;
        END IF;
    END LOOP;

    IF _out > coalesce(_pass.calls -> _key, '0')::int THEN
        _pass.calls := _pass.calls || jsonb_build_object(_key, _out);
        PERFORM _store_tier(_tier);
    END IF;
    IF _share IS DISTINCT FROM _as_it_was THEN
        PERFORM _store_share(_share, _wake_at);
    END IF;
    RETURN _pass;
END $$;

-- Gives up the room that was kept for jobs which have not asked in time. If no limit held one back, the workers
-- of its queue are all busy, and that queue's other lanes are passed over too until one of its jobs is back.
CREATE OR REPLACE FUNCTION _lapse_calls(_line line_state) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _lapsed record;
    _share line_share;
BEGIN
    FOR _lapsed IN
        WITH lapsed AS (
            -- One that has started, or that waits in another line by now, says nothing about its share.
            UPDATE wait SET turn = CASE WHEN awaited AND (SELECT status IS NULL FROM _place WHERE id = job_id LIMIT 1)
                                        THEN 'passed' END
            WHERE ctid = ANY (ARRAY(
                SELECT ctid FROM wait
                WHERE (kind, name) = (_line.kind, _line.name) AND turn = 'called' AND call > _line.call_floor
                  AND promised_until <= clock_timestamp()
                ORDER BY call FOR UPDATE SKIP LOCKED))
            RETURNING priority, queue, lane, turn, job_id
        )
        SELECT priority, queue, lane, count(*) AS jobs,
               bool_or((SELECT position FROM scheduled WHERE id = job_id) IS NOT NULL OR state = 'ready') AS holds_slot,
               bool_or(due_at < clock_timestamp() - interval '1 second') AS was_due
        FROM lapsed CROSS JOIN LATERAL (SELECT state, due_at FROM _place WHERE id = job_id LIMIT 1) place
        WHERE turn = 'passed' GROUP BY 1, 2, 3
    LOOP
        _share := _share_of(_line.kind, _line.name, _lapsed.priority, _lapsed.queue, _lapsed.lane);
        _share.passed := _share.passed + _lapsed.jobs;
        PERFORM _store_share(_share);
        IF _patience(_leeway(_share), _lapsed.holds_slot, 0, 0) >= 2 AND _lapsed.was_due THEN
            PERFORM _set_stalled(_share, clock_timestamp() + interval '1 minute');
        END IF;
    END LOOP;
END $$;

-- Stores a line after a pass, with an alarm for when time alone will let it move. _floor comes before the
-- pass's own calls.
CREATE OR REPLACE FUNCTION _end_pass(_as_it_was line_state, _line line_state, _floor bigint, _ring_at timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _pending timestamptz := (SELECT ring_at FROM alarm WHERE id = _line.alarm_id AND ring_at > clock_timestamp());
BEGIN
    _line.call_floor := coalesce(_line.call_floor, _floor);
    SELECT min(call) - 1, least(_ring_at, min(promised_until)) INTO _line.call_floor, _ring_at FROM _calls_out(_line);
    -- An alarm that is a little early stays, since replacing it each time would leave a trail of dead rows.
    IF (_pending <= coalesce(_ring_at, clock_timestamp() + interval '2 seconds')) IS NOT TRUE THEN
        DELETE FROM alarm WHERE id = _line.alarm_id;
        _line.alarm_id := CASE WHEN _ring_at IS NOT NULL THEN nextval('tick') END;
        INSERT INTO alarm (id, ring_at, kind, name)
        SELECT _line.alarm_id, greatest(_ring_at, clock_timestamp()), _line.kind, _line.name WHERE _ring_at IS NOT NULL;
    END IF;
    IF _line IS DISTINCT FROM _as_it_was THEN
        PERFORM _store_line(_line);
    END IF;
END $$;

-- Calls the jobs of a locked line, as far as they fit.
CREATE OR REPLACE FUNCTION _call_line(_kind text, _name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _most constant int := 500;  -- every request adds up the calls that are out, so they are kept to this many
    _as_it_was line_state := _line_of(_kind, _name);
    _line line_state := _as_it_was;
    _floor bigint;
    _out int;
    _pass line_pass;
    _tier line_tier;
    _shares line_share[];
BEGIN
    IF coalesce(_line.priority, _line.call_floor) IS NULL THEN
        RETURN;
    END IF;
    _floor := nextval('tick');
    IF _line.call_floor IS NOT NULL THEN
        PERFORM _lapse_calls(_line);
        _as_it_was := _line_of(_kind, _name);
        _line := _as_it_was;
    END IF;
    SELECT coalesce(jsonb_object_agg(jsonb_build_array(queue, lane)::text, calls), '{}'), coalesce(sum(calls), 0)
    INTO _pass.calls, _out FROM (SELECT queue, lane, count(*) AS calls FROM _calls_out(_line) GROUP BY 1, 2) shares;
    _pass.budget := _most - _out;
    IF _kind = 'quota' THEN
        _pass.windows := _quota_windows(_name);
        _pass.stopped_until := (SELECT cool_until FROM quota WHERE name = _name AND cool_until > clock_timestamp());
    ELSE
        SELECT ARRAY[holders], cool_until INTO _pass.windows, _pass.stopped_until FROM _lease_room(_line);
    END IF;

    WHILE _line.priority IS NOT NULL AND _pass.stopped_until IS NULL AND _pass.budget > 0 LOOP
        SELECT * INTO _tier FROM line_tier WHERE (kind, name) = (_kind, _name) AND priority <= _line.priority
        ORDER BY priority DESC, version DESC LIMIT 1;
        _line.priority := _tier.priority;
        _shares := _shares_in(_tier, 2);
        IF _shares <> '{}' THEN
            _pass := _serve_share(_pass, _tier, _shares[1], (_shares[2]).tag);
        ELSIF _tier.priority IS NOT NULL THEN
            _line.priority := _tier.priority - 1;
            IF _tier.idle_since IS NULL THEN
                _tier.idle_since := clock_timestamp();
                PERFORM _store_tier(_tier);
            END IF;
        END IF;
    END LOOP;

    PERFORM _wake_holders(_pass.woken);
    PERFORM _end_pass(_as_it_was, _line, _floor, coalesce(
        _pass.stopped_until, CASE WHEN _line.priority IS NOT NULL AND _out < _most THEN clock_timestamp() END));
END $$;
