-- Finding the queues that have work, so that no call pays for the others.
--
-- With a few queues, an exchange looks at them all. With more, the worker's queue selector
-- (worker/fetching/selector.py) remembers what each has next, and names only the best. For a caller that has
-- no selector, the queues with work are looked up at each exchange.

CREATE OR REPLACE FUNCTION _queue_names(_most int = NULL) RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(SELECT DISTINCT name FROM queue_name ORDER BY name LIMIT _most);
END $$;
CALL _entry_point('queue_names_v1');

-- The queues that have a row in one of _tables, found by skipping from each name to the next, with
-- repeats. Those in _known are listed unseen, which spares a walk over their dead entries.
CREATE OR REPLACE FUNCTION _queues_in(_tables text[], _known text[] = '{}', _most int = NULL)
RETURNS text[] LANGUAGE plpgsql AS $$
DECLARE
    _past_all constant text := repeat(chr(1114111), 129);
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE found (source, name, next_known) AS (
            SELECT source, name, next_known FROM (
                SELECT name, lead(name, 1, _past_all) OVER (ORDER BY name) AS next_known
                FROM (SELECT unnest(_known || ''::text) COLLATE "C" AS name) known
            ) gaps, unnest(_tables) AS source
            UNION ALL
            SELECT source, CASE source
                WHEN 'ready' THEN (SELECT queue FROM ready WHERE queue > name AND queue < next_known
                                   ORDER BY queue, rank, turn LIMIT 1)
                WHEN 'signal' THEN (SELECT queue FROM signal WHERE queue > name AND queue < next_known
                                    ORDER BY queue, id LIMIT 1)
                WHEN 'scheduled' THEN (SELECT queue FROM scheduled WHERE queue > name AND queue < next_known
                                       ORDER BY queue, due_at LIMIT 1)
                WHEN 'lane_state' THEN (SELECT queue FROM lane_state
                                        WHERE queue > name AND queue < next_known AND wake_at IS NOT NULL
                                        ORDER BY queue, wake_at LIMIT 1)
            END, next_known
            FROM found WHERE name IS NOT NULL
        )
        SELECT name FROM found WHERE name <> '' LIMIT _most);
END $$;

-- Those of _served, or of all queues if it is null, that may have work. They come sorted.
CREATE OR REPLACE FUNCTION _queues_with_work(_served text[], _floors jsonb) RETURNS text[]
LANGUAGE plpgsql AS $$
DECLARE
    _handful constant int := 32;
    _known text[] := ARRAY(SELECT jsonb_object_keys(nullif(_floors, 'null')));
    -- The search passes other workers' queues too, so it may cost more than visiting all of _served.
    _most int := cardinality(_served) * 4;
    _found text[];
BEGIN
    IF cardinality(_served) <= _handful THEN
        RETURN _served;
    END IF;
    _found := _queues_in('{ready, signal, scheduled, lane_state}',
                         CASE WHEN cardinality(_known) <= _handful THEN _known ELSE '{}' END, _most);
    IF cardinality(_found) = _most THEN
        RETURN _served;
    END IF;
    RETURN ARRAY(SELECT unnest(_found) COLLATE "C" INTERSECT SELECT unnest(coalesce(_served, _found)) ORDER BY 1);
END $$;

-- The queues that the scheduler has something to move along in.
CREATE OR REPLACE FUNCTION _due_queues() RETURNS text[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN ARRAY(
        SELECT unnest(_queues_in('{signal}'))
        UNION
        SELECT name FROM unnest(_queues_in('{scheduled, lane_state}')) AS name
        WHERE _next_due(name, NULL) <= clock_timestamp());
END $$;
CALL _entry_point('due_queues_v1');

-- What is next in each of _queues that has work, in the same order. It takes no lock.
CREATE OR REPLACE FUNCTION _upcoming_in(_queues text[], _all_floors jsonb, _worker bigint) RETURNS next_up[]
LANGUAGE plpgsql AS $$
DECLARE
    _upcoming next_up[] := '{}';
    _queue text;
    _floors jsonb;
    _rank bigint;
    _due_at timestamptz;
    _settings queue;
    _allowed record;
BEGIN
    FOREACH _queue IN ARRAY _queues LOOP
        _floors := _all_floors -> _queue;
        SELECT least((SELECT _peek(_queue, _floors, 1)), (
                   SELECT min((SELECT rank FROM scheduled WHERE queue = _queue AND unhandled = type
                               ORDER BY rank LIMIT 1))
                   FROM _adoptable_types(_queue, _worker) AS type)),
               least(_next_due(_queue, _floors), (
                   SELECT clock_timestamp() FROM signal
                   WHERE queue = _queue AND id > coalesce((_floors -> 'signal')::bigint, 0) ORDER BY id LIMIT 1))
        INTO _rank, _due_at;
        IF _rank IS NOT NULL THEN
            SELECT * INTO _settings FROM queue WHERE name = _queue;
            IF FOUND THEN
                _allowed := _room_under(_settings, _floors, 1);
                _rank := CASE WHEN _allowed.room > 0 THEN _rank END;
                _due_at := least(_due_at, _allowed.wake_at);
            END IF;
        END IF;
        IF _rank IS NOT NULL OR _due_at IS NOT NULL THEN
            _upcoming := _upcoming || ROW(_queue, _rank, _due_at)::next_up;
        END IF;
    END LOOP;
    RETURN _upcoming;
END $$;

-- As storage/calls/wire.py, NextUp.
CREATE OR REPLACE FUNCTION _describe_upcoming(_upcoming next_up[]) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN to_json(ARRAY(
        SELECT json_build_array(queue, rank, _seconds_in(due_at - clock_timestamp())) FROM unnest(_upcoming)));
END $$;

-- A worker's poll, which finds the work for which no notification came.
CREATE OR REPLACE FUNCTION _poll(_worker bigint, _queues text[], _bookmark jsonb) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _floors jsonb := CASE WHEN _bookmark ->> 'epoch' = _epoch() THEN _bookmark -> 'floors' END;
BEGIN
    RETURN _describe_upcoming(_upcoming_in(_queues_with_work(_queues, _floors), _floors, _worker));
END $$;
CALL _entry_point('poll_v1');

-- The _width queues whose next jobs rank best, sorted. A claim from them may take no job whose rank is
-- worse than `cutoff`, since another queue has a better one.
CREATE OR REPLACE FUNCTION _shortlist(_upcoming next_up[], _width int, INOUT cutoff bigint, OUT queues text[])
LANGUAGE plpgsql AS $$
BEGIN
    SELECT least(cutoff, min(rank) FILTER (WHERE place > _width)),
           coalesce(array_agg(queue ORDER BY queue COLLATE "C") FILTER (WHERE place <= _width), '{}')
    INTO cutoff, queues FROM (
        SELECT queue, rank, row_number() OVER (ORDER BY rank, ordinality) AS place
        FROM unnest(_upcoming) WITH ORDINALITY WHERE rank <= coalesce(cutoff, rank)
    ) ranked;
END $$;
