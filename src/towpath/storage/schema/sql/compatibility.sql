-- COMPATIBILITY: what only older releases call. Today's code uses nothing in this file.
--
-- Format 1 sends the text of an expression, such as `_cancel($1::bigint)`, to _call or _run. Each
-- function that it names is served by the entry point of that name with `_v1` added, which is here
-- if a later version has replaced it. Its `drain()` also calls _signal, and reads `lease`,
-- `rated_start` and `lane_state`; its Django backend reads `job.id`.

CREATE OR REPLACE FUNCTION _run(
    _expression text, _1 text = NULL, _2 text = NULL, _3 text = NULL, _4 text = NULL,
    _5 text = NULL, _6 text = NULL, _7 text = NULL, _8 text = NULL
) RETURNS text LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    _reply text;
BEGIN
    EXECUTE 'SELECT to_json(' || regexp_replace(_expression, '\m(_[a-z_]+)\(', '\1_v1(', 'g') || ')'
    INTO _reply USING _1, _2, _3, _4, _5, _6, _7, _8;
    RETURN coalesce(_reply, 'null');
END $$;

CREATE OR REPLACE PROCEDURE _call(
    INOUT _reply text, _expression text, _1 text = NULL, _2 text = NULL, _3 text = NULL,
    _4 text = NULL, _5 text = NULL, _6 text = NULL, _7 text = NULL, _8 text = NULL
) LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    SET LOCAL lock_timeout = '2s';
    _reply := @schema@._run(_expression, _1, _2, _3, _4, _5, _6, _7, _8);
    COMMIT;
END $$;

CALL _define_entry_point('enqueue_v1',
    '_jobs json, _payloads text[], _dedup boolean',
    '_enqueue(_jobs, _payloads, _dedup)');
CALL _define_entry_point('checkpoint_v1',
    '_id bigint, _token bigint, _worker bigint, _cursor json, _jobs json, _payloads text[], _dedup boolean',
    '_checkpoint(_id, _token, _worker, _cursor, _jobs, _payloads, _dedup)');
CALL _define_entry_point('has_ended_v1', '_id bigint', 'NOT _is_unfinished(_id)');
