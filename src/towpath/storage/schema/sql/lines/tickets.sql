-- Joining and leaving a line. A ticket is a row of `wait`, and its `turn` says where it stands:
--
--   continuing | in line, and first in its share: its run has a grant that it would pay for again
--   staying    | in line, with a run that has not parked
--   waiting    | in line, with a job that is parked
--   called     | woken, with room kept for it until promised_until
--   passed     | woken with no room kept, since it could not start; its share sleeps until it is back
--   following  | behind the ticket of another job of its batch
--   aside      | it asks for more than an operator's override allows
--   null       | out of the line. It keeps its position, should it ask again
--
-- A job in line is also due at an estimate of its turn, as a fallback. Normally its call comes first, so
-- each job starts only twice, however long the line is.

CREATE OR REPLACE FUNCTION _is_woken(_turn text) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$ SELECT _turn IS NULL OR _turn IN ('called', 'passed') $$;

-- The tickets that the jobs of these runs have for any of these lines.
CREATE OR REPLACE FUNCTION _tickets_of(_runs jsonb, _kind text, _names text[]) RETURNS SETOF wait
LANGUAGE sql STABLE AS $$
    SELECT ticket.* FROM jsonb_array_elements(_runs) AS run CROSS JOIN LATERAL (
        SELECT * FROM wait WHERE job_id = (run -> 'job_id')::bigint AND kind = _kind ORDER BY name OFFSET 0
    ) ticket WHERE name = ANY (_names)
$$;

-- The position at which these runs join a line. A job that needs several lines at once brings its oldest
-- along, or it would start again at the back of each, and never be first in all of them.
CREATE OR REPLACE FUNCTION _seniority(_runs jsonb) RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce((
        SELECT min(position) FROM jsonb_to_recordset(_runs) AS run (job_id bigint) CROSS JOIN LATERAL (
            SELECT position FROM wait WHERE job_id = run.job_id AND kind IN ('quota', 'lease') OFFSET 0) tickets
    ), nextval('tick'));
END $$;

-- Tells the workers of jobs whose tickets have been woken.
CREATE OR REPLACE FUNCTION _wake_holders(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _ids <> '{}' THEN
        INSERT INTO note (id, waiters) VALUES (nextval('tick'), _ids);
        PERFORM _notify('work', queue) FROM job WHERE id = _ids[1];
        PERFORM _notify('answer', worker_id::text) FROM running WHERE id = ANY (_ids);
    END IF;
END $$;

-- Takes the rest of a ticket's batch out of the line, and returns those jobs.
CREATE OR REPLACE FUNCTION _release_party(_ticket wait) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    IF _ticket.party IS NOT NULL THEN
        UPDATE wait SET turn = NULL WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM wait WHERE (job_id, kind, name) = (member, _ticket.kind, _ticket.name)
                                            AND turn = 'following' AND position = _ticket.position)
            FROM unnest(_ticket.party) AS member));
    END IF;
    RETURN _ticket.party;
END $$;

-- For a ticket that is being replaced or deleted.
CREATE OR REPLACE FUNCTION _hand_in_ticket(_ticket wait) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _share line_share;
BEGIN
    IF _ticket.turn = 'passed' THEN
        _share := _share_of(_ticket);
        PERFORM _set_stalled(_share, NULL);
        _share.passed := greatest(_share.passed - 1, 0);
        _share.nap := NULL;
        IF _share.passed = 0 AND _share.arrival IS NULL AND _share.floors <> '{}' THEN
            PERFORM _wake_share(_share);
        ELSE
            PERFORM _store_share(_share);
        END IF;
    ELSIF _ticket.party IS NOT NULL AND NOT _is_woken(_ticket.turn) THEN
        PERFORM _wake_holders(_release_party(_ticket));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION _drop_ticket(_ticket wait, _keeps_position boolean = false) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _keeps_position THEN
        UPDATE wait SET turn = NULL WHERE (job_id, kind, name) = (_ticket.job_id, _ticket.kind, _ticket.name);
    ELSE
        DELETE FROM wait WHERE (job_id, kind, name) = (_ticket.job_id, _ticket.kind, _ticket.name);
    END IF;
    PERFORM _hand_in_ticket(_ticket);
END $$;

-- Puts runs that ask together in a line, as one. The one of the highest priority holds the ticket.
--
-- _ask has the kind, name, position, turn and wanted amounts. Its due_at is when there will be room for it
-- alone, and _takes is how long the line needs for one like it. It is due by _deadline in any case.
--
-- A run that asks twice keeps the ticket of its first request, until that is called or due. `is_new` is
-- then false.
CREATE OR REPLACE FUNCTION _line_up(
    _runs jsonb, _ask wait, _takes interval, _deadline timestamptz,
    OUT is_new boolean, OUT is_first boolean, OUT due timestamptz
) LANGUAGE plpgsql AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _ids bigint[];
    _old wait;
    _share line_share;
    _ahead timestamptz;
    _floor bigint;
BEGIN
    SELECT id, (run -> 'token')::bigint, priority, queue, coalesce(lane, ''), array_agg(id) OVER ()
    INTO _ask.job_id, _ask.token, _ask.priority, _ask.queue, _ask.lane, _ids
    FROM jsonb_array_elements(_runs) AS run
    CROSS JOIN LATERAL (SELECT id, priority, queue, lane FROM job WHERE id = (run -> 'job_id')::bigint LIMIT 1) job
    ORDER BY priority DESC, id LIMIT 1;
    IF _ask.turn = 'aside' THEN  -- in no share
        SELECT 0, '', '' INTO _ask.priority, _ask.queue, _ask.lane;
    END IF;
    FOR _old IN SELECT * FROM _tickets_of(_runs, _ask.kind, ARRAY[_ask.name]) LOOP
        IF (_old.job_id, _old.token) = (_ask.job_id, _ask.token) AND _old.awaited AND _old.due_at > _now
           AND (_old.turn = _ask.turn OR _old.turn = 'continuing' OR (_old.turn, _ask.turn) = ('staying', 'waiting')) THEN
            SELECT false, false, _old.due_at INTO is_new, is_first, due;
            RETURN;
        ELSIF NOT _is_woken(_old.turn) AND _old.due_at <= _now THEN
            -- The estimate was too early, as when other lanes or priorities went first.
            due := greatest(due, _now + 4 * (_now - _old.began_at));
        END IF;
        PERFORM _hand_in_ticket(_old);
    END LOOP;

    _share := _share_of(_ask);
    _floor := _share.floors -> _ask.turn;
    SELECT greatest(due_at, _now) INTO _ahead FROM wait
    WHERE (kind, name, priority, queue, lane, turn) = (_ask.kind, _ask.name, _ask.priority, _ask.queue, _ask.lane, _ask.turn)
      AND position > _floor AND position < _ask.position
    ORDER BY position DESC LIMIT 1;
    is_new := true;
    is_first := _ahead IS NULL;
    due := least(greatest(due, _ask.due_at, _ahead + _takes), _deadline, _never() - interval '1 year');

    INSERT INTO wait AS old (
        job_id, token, kind, name, began_at, due_at, awaited, position, wanted, priority, queue, lane, turn, party)
    SELECT job_id, token, _ask.kind, _ask.name, _now, due, true, _ask.position, _ask.wanted, _ask.priority, _ask.queue,
           _ask.lane, CASE WHEN job_id = _ask.job_id THEN _ask.turn ELSE 'following' END,
           CASE WHEN job_id = _ask.job_id THEN nullif(array_remove(_ids, job_id), '{}') END
    FROM jsonb_to_recordset(_runs) AS run (job_id bigint, token bigint)
    ON CONFLICT (job_id, kind, name) DO UPDATE
    SET (token, due_at, awaited, position, wanted, priority, queue, lane, turn, party, stays) = (
        excluded.token, excluded.due_at, true, excluded.position, excluded.wanted, excluded.priority, excluded.queue,
        excluded.lane, excluded.turn, excluded.party, NULL);

    IF _ask.turn = 'aside' THEN
        RETURN;
    END IF;
    _share.floors := _share.floors || jsonb_build_object(_ask.turn, least(_floor, _ask.position - 1));
    IF _share.arrival IS NULL AND (_share.passed = 0 OR _ask.turn <> 'waiting') THEN
        PERFORM _wake_share(_share);
    ELSIF (_floor < _ask.position) IS NOT TRUE THEN
        PERFORM _store_share(_share);
    END IF;
END $$;

-- For jobs that no longer ask, or whose queue or priority changes. It takes no lock: their tickets are
-- dropped when the alarms ring.
CREATE OR REPLACE FUNCTION _give_up_tickets(_ids bigint[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO alarm (id, ring_at, kind, name, job_id, token)
    SELECT nextval('tick'), clock_timestamp(), kind, name, job_id, token FROM wait
    WHERE job_id = ANY (_ids) AND turn IS NOT NULL;
END $$;

-- For the run _token, which parks before it has come to the lines that earlier runs were in. If it is in
-- another line now, it keeps its positions in those, and any room for as long as that was promised.
CREATE OR REPLACE FUNCTION _step_out_of_lines(_id bigint, _token bigint) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _is_in_line boolean := EXISTS (SELECT FROM wait WHERE job_id = _id AND turn IS NOT NULL AND token = _token);
BEGIN
    INSERT INTO alarm (id, ring_at, kind, name, job_id, token, keeps_position)
    SELECT nextval('tick'), clock_timestamp(), kind, name, job_id, token, _is_in_line FROM wait
    WHERE job_id = _id AND turn IS NOT NULL AND token <> _token AND NOT (_is_in_line AND turn = 'called');
END $$;

-- For a run whose handler has cancelled its wait, and goes on.
CREATE OR REPLACE FUNCTION _leave_lines(_runs jsonb, _kind text, _names text[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _lock_lines(_kind, _names);
    PERFORM _drop_ticket(ticket) FROM _tickets_of(_runs, _kind, _names) ticket
    WHERE _runs @> jsonb_build_array(jsonb_build_object('job_id', job_id, 'token', token));
    PERFORM _call_line(_kind, name) FROM unnest(_names) AS name;
    RETURN true;
END $$;
CALL _entry_point('leave_lines_v1');

CREATE OR REPLACE FUNCTION _lock_lines(_kind text, _names text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    _name text;
BEGIN
    FOR _name IN SELECT name FROM unnest(_names) AS name ORDER BY name COLLATE "C" LOOP
        PERFORM pg_advisory_xact_lock(_lock_key(_kind, _name));
    END LOOP;
END $$;
