-- An old snapshot keeps dead index entries alive at the head of every scan. A floor lets a scan
-- start past them. Floors only save time: with none at all, everything is still correct.
--
-- "The last number I saw" would be no floor, since a transaction that drew a lower number may commit
-- later. So no floor passes the horizon: a reading of `tick` taken when every transaction that had
-- drawn from it has since ended. Each worker keeps its floors in a bookmark, and reads
-- nothing of it but its epoch and the names of its queues.

-- Changes whenever `tick` may have gone back, which makes every bookmark void: in a crash, a restore of
-- the server, the schema or the rows, and in a copy of the database.
CREATE OR REPLACE FUNCTION _epoch() RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    -- The sequence's path has the database's oid, and the number of its own file.
    RETURN (SELECT concat_ws('/', id, xmin, pg_relation_filepath('tick'), date_part('epoch', pg_postmaster_start_time()))
            FROM epoch WHERE one);
END $$;

CREATE OR REPLACE FUNCTION _time_floor(_floors jsonb, _name text) RETURNS timestamptz
LANGUAGE sql STABLE AS $$ SELECT coalesce((_floors ->> _name)::timestamptz, '-infinity') $$;

-- The stretches of a queue's `ready` index that can hold live entries, in order.
CREATE OR REPLACE FUNCTION _stretches(_floors jsonb)
RETURNS TABLE (rank bigint, turn bigint, next_rank bigint) LANGUAGE sql IMMUTABLE AS $$
    SELECT (stretch -> 0)::bigint, (stretch -> 1)::bigint, (stretch -> 2)::bigint
    FROM (SELECT jsonb_array_elements(coalesce(_floors -> 'ready', '[[-8589934592, 0, 8589934592]]')) AS stretch) listed
$$;

-- With many ranks in use, a floor for each would cost too much. The stretches then leave a gap: below
-- its rank, the only live entries are those past its turn. Rank 0, which is not in ready_by_arrival,
-- always has a stretch. This adds stretches for what has arrived in the gap, up to turn _last.
CREATE OR REPLACE FUNCTION _with_arrivals(_queue text, _floors jsonb, _last bigint = 9223372036854775807)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    _most constant int := 1000;
    _rank bigint := _floors -> 'gap' -> 'rank';
    _turn bigint := _floors -> 'gap' -> 'turn';
    _added jsonb;
BEGIN
    SELECT CASE
        WHEN count(*) < _most THEN jsonb_agg(DISTINCT jsonb_build_array(rank, _turn, rank + 1)) FILTER (WHERE rank < _rank)
        -- There are too many to go through, so the whole gap is read.
        ELSE jsonb_build_array(ARRAY[-8589934592, 0, least(_rank, 0)], ARRAY[1, 0, _rank]) END
    INTO _added FROM (
        SELECT rank FROM ready WHERE queue = _queue AND rank <> 0 AND turn > _turn AND turn <= _last
        ORDER BY turn LIMIT _most) arrivals;
    IF _added IS NULL THEN
        RETURN _floors;
    END IF;
    RETURN jsonb_build_object('ready', (
        SELECT jsonb_agg(stretch ORDER BY (stretch -> 0)::bigint)
        FROM jsonb_array_elements(_added || (_floors -> 'ready')) AS stretch));
END $$;

-- The next gap, which ends at the best live entry that has not arrived since _passed. That is the
-- horizon of the survey before, so that an urgent job is mostly claimed before it can shrink the gap.
CREATE OR REPLACE FUNCTION _next_gap(_queue text, _old jsonb, _passed bigint) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    _zero_in_gap boolean := coalesce((_old -> 'gap' -> 'rank')::bigint > 0, false);
BEGIN
    IF _old ? 'gap' THEN
        _old := _with_arrivals(_queue, _old, _passed);
    END IF;
    RETURN jsonb_build_object('turn', _passed, 'rank', coalesce((
        SELECT entry.rank FROM _stretches(_old) s CROSS JOIN LATERAL (
            SELECT rank FROM ready
            WHERE queue = _queue AND (rank, turn) > (s.rank, s.turn) AND rank < s.next_rank
            ORDER BY rank, turn LIMIT 1
        ) entry WHERE NOT (s.rank = 0 AND _zero_in_gap) LIMIT 1), 8589934592));
END $$;

-- A stretch from each rank in _ranks that lies past the gap, starting at that rank's floor.
CREATE OR REPLACE FUNCTION _next_stretches(_queue text, _old jsonb, _ranks jsonb, _gap jsonb, _horizon bigint)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    _first bigint := coalesce((_gap -> 'rank')::bigint, -8589934592);
BEGIN
    RETURN (
        SELECT jsonb_agg(jsonb_build_array(rank, turn, next_rank) ORDER BY rank) FROM (
            SELECT used.rank, CASE WHEN used.rank < _first THEN 1
                                   ELSE lead(used.rank, 1, 8589934592) OVER (ORDER BY used.rank) END AS next_rank,
                   least(_horizon, (
                       SELECT turn - 1 FROM ready
                       WHERE queue = _queue AND rank = used.rank AND turn > greatest(
                           (SELECT s.turn FROM _stretches(_old) s WHERE s.rank = used.rank),
                           CASE WHEN used.rank <> 0 AND used.rank < (_old -> 'gap' -> 'rank')::bigint
                                THEN (_old -> 'gap' -> 'turn')::bigint ELSE 0 END)
                       ORDER BY rank, turn LIMIT 1)) AS turn
            FROM (
                SELECT value::bigint AS rank FROM jsonb_array_elements(_ranks) WHERE value::bigint > _first
                UNION SELECT _first
                UNION SELECT 0 WHERE _gap IS NOT NULL
            ) used
        ) stretches);
END $$;

-- A queue's floors: for each index that claims scan, a point just before its first live entry, or the
-- horizon if that comes first. Each search starts from the old floor.
CREATE OR REPLACE FUNCTION _raise_floors(
    _queue text, _old jsonb, _ranks jsonb, _passed bigint, _horizon bigint, _horizon_at timestamptz
) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    -- A time is read a moment before the row that holds it is numbered.
    _settled_at timestamptz := _horizon_at - interval '2 seconds';
    _gap jsonb := CASE WHEN jsonb_array_length(_ranks) > 4 THEN _next_gap(_queue, _old, _passed) END;
BEGIN
    RETURN jsonb_strip_nulls(jsonb_build_object(
        'signal', least(_horizon, (
            SELECT id - 1 FROM signal
            WHERE queue = _queue AND id > coalesce((_old -> 'signal')::bigint, 0) ORDER BY id LIMIT 1)),
        'running', least(_token_at(_horizon), (
            SELECT token - 1 FROM running
            WHERE queue = _queue AND token > coalesce((_old -> 'running')::bigint, 0)
            ORDER BY token LIMIT 1)),
        'due', least(_settled_at, (
            SELECT due_at FROM scheduled WHERE queue = _queue AND due_at >= _time_floor(_old, 'due')
            ORDER BY due_at LIMIT 1)),
        'wake', least(_settled_at, (
            SELECT wake_at FROM lane_state
            WHERE queue = _queue AND wake_at >= _time_floor(_old, 'wake') ORDER BY wake_at LIMIT 1)),
        'gap', _gap,
        'ready', _next_stretches(_queue, _old, _ranks, _gap, _horizon)));
END $$;

-- Step 1: the bookmark itself, or an empty one if it is from another epoch.
CREATE OR REPLACE FUNCTION _valid_bookmark(_bookmark jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    IF _epoch() IS NULL THEN
        INSERT INTO epoch DEFAULT VALUES ON CONFLICT DO NOTHING;
    END IF;
    IF _bookmark ->> 'epoch' = _epoch() THEN
        RETURN _bookmark;
    END IF;
    RETURN jsonb_build_object('epoch', _epoch(), 'horizon', 0, 'horizon_at', '1970-01-01T00:00:00Z');
END $$;

-- Step 2: raise the horizon. A reading of `tick` becomes the horizon once the transactions that had
-- drawn from it by then (its writers) have all ended. Until then it waits in the bookmark.
CREATE OR REPLACE FUNCTION _raise_horizon(_bookmark jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    _reading jsonb := (
        SELECT jsonb_build_object('horizon', last_value - (NOT is_called)::int, 'horizon_at', clock_timestamp())
        FROM tick);
    _writers text[];
    _any_prepared boolean;
BEGIN
    -- nextval holds this lock until its transaction ends, so readers, and transactions that have
    -- nothing to do with the queue, do not hold the horizon back.
    SELECT array_agg(virtualtransaction), bool_or(pid IS NULL) INTO _writers, _any_prepared
    FROM pg_locks
    WHERE locktype = 'relation' AND relation = 'tick'::regclass AND mode = 'RowExclusiveLock'
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database());

    IF _writers IS NULL THEN
        RETURN _bookmark - 'reading' - 'writers' || _reading;
    ELSIF _any_prepared OR _bookmark -> 'writers' ?| _writers THEN
        RETURN _bookmark;
    END IF;
    RETURN _bookmark || coalesce(_bookmark -> 'reading', '{}') || jsonb_build_object('reading', _reading, 'writers', _writers);
END $$;

-- Returns the worker's next bookmark. _ranks lists, for each queue, the ranks it has lately claimed.
CREATE OR REPLACE FUNCTION _survey(_bookmark jsonb, _ranks jsonb) RETURNS text
LANGUAGE plpgsql AS $$
DECLARE
    _passed bigint;
BEGIN
    _bookmark := _valid_bookmark(_bookmark);
    _passed := _bookmark -> 'horizon';
    _bookmark := _raise_horizon(_bookmark);
    _bookmark := _bookmark || jsonb_build_object(
        'note', _note_floor((_bookmark -> 'note')::bigint, (_bookmark -> 'horizon')::bigint),
        'alarm', _alarm_floor(_time_floor(_bookmark, 'alarm'), (_bookmark ->> 'horizon_at')::timestamptz));
    RETURN _bookmark || jsonb_build_object('floors', (
        SELECT jsonb_object_agg(key, _raise_floors(
            key, _bookmark -> 'floors' -> key, value, _passed, (_bookmark -> 'horizon')::bigint,
            (_bookmark ->> 'horizon_at')::timestamptz))
        FROM jsonb_each(_ranks)));
END $$;
CALL _entry_point('survey_v1');
