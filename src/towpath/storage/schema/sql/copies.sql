-- Working on a copy of the database: one that pg_restore is still filling, or that logical replication
-- has made without its sequences.

CREATE OR REPLACE FUNCTION _count_constraints() RETURNS int LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT count(*) FROM pg_constraint
            WHERE connamespace = quote_ident(current_schema())::regnamespace AND contype IN ('p', 't'));
END $$;

-- The highest number from `tick` that is stored. It reads whole tables.
CREATE OR REPLACE FUNCTION _highest_tick() RETURNS bigint LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN greatest(
        (SELECT max(id) FROM job), (SELECT max(turn) FROM ready), (SELECT max(position) FROM waiting),
        (SELECT max(greatest(version, floor, ready_floor)) FROM lane_state), (SELECT max(id) FROM signal),
        (SELECT max(id) FROM note), (SELECT max(id) FROM sweep), (SELECT max(position) FROM wait),
        (SELECT max(position) FROM debounce), (SELECT max(id) FROM draw), (SELECT max(id) FROM quota_total),
        (SELECT max(token) FROM lease), (SELECT max(id) FROM alarm), (SELECT max(version) FROM line_state),
        (SELECT max(version) FROM line_share));
END $$;

-- Moves the sequences past all that is stored, if they are behind. It runs as the owner, since a
-- producer may be the first to come.
CREATE OR REPLACE FUNCTION _mend_sequences() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    _margin constant bigint := 1000000;  -- for the ids of jobs that were pruned, which a program may remember
    _highest bigint := coalesce((SELECT max(id) FROM job), _highest_tick());
    _last_worker bigint := (SELECT max(id) FROM worker);
BEGIN
    IF _highest > coalesce(pg_sequence_last_value('tick'), 0)
       OR _last_worker > coalesce(pg_sequence_last_value('worker_id'), 0) THEN
        -- One at a time, or the second would set back what has been drawn since the first.
        PERFORM pg_advisory_xact_lock(_lock_key('sequences', ''));
        PERFORM setval('tick', highest + _margin) FROM _highest_tick() AS highest
        WHERE highest > coalesce(pg_sequence_last_value('tick'), 0);
        PERFORM setval('worker_id', _last_worker) WHERE _last_worker > coalesce(pg_sequence_last_value('worker_id'), 0);
    END IF;
END $$;

-- The first number for an enqueue, which may come through a connection that towpath has never checked.
CREATE OR REPLACE FUNCTION _first_id() RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    _id bigint := nextval('tick');
BEGIN
    -- Serializable transactions that read where they insert would fail each other.
    IF (CASE WHEN current_setting('transaction_isolation') <> 'serializable'
             THEN (SELECT true FROM job WHERE id >= _id ORDER BY id LIMIT 1) END) THEN
        PERFORM _mend_sequences();
        RETURN nextval('tick');
    END IF;
    RETURN _id;
END $$;

-- Each new connection of towpath's own calls this first. It runs as the owner, so any role may.
CREATE OR REPLACE FUNCTION _check_copy() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
BEGIN
    IF (_count_constraints() >= (SELECT min(constraints) FROM schema_version)) IS NOT TRUE THEN
        RAISE 'The schema "%" lacks some of its keys or triggers, as it does until pg_restore has finished. '
            'If no restore is running, restore it again, whole.', current_schema() USING ERRCODE = 'TP005';
    END IF;
    PERFORM _mend_sequences();
    RETURN true;
END $$;
CALL _entry_point('check_copy_v1');
