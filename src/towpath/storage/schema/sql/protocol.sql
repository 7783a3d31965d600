-- How clients call in. Each role's entry_points.sql lists its calls, and nothing else is called.
--
-- A released entry point never changes its arguments or the meaning of its reply, though it may gain
-- optional arguments, and the reply fields. For any other change, replace it with the next version. A
-- process of an earlier release then goes on for as long as it calls none of those that are gone.

-- Defines two routines that reply with _expression as JSON, under the caller's own rights:
--   the function _NAME, for use inside a caller's transaction;
--   the procedure _call_NAME, which is a transaction of its own, in one round trip and with no
--   session state. It commits before the reply is sent, so a frozen client holds no lock. On the
--   way in, _reply may hold a lock timeout, from a client whose deadline is nearer than the default.
CREATE OR REPLACE PROCEDURE _define_entry_point(_name text, _parameters text, _expression text)
LANGUAGE plpgsql AS $define$
BEGIN
    EXECUTE format($function$
        CREATE OR REPLACE FUNCTION _%s(%s) RETURNS json
        LANGUAGE plpgsql SET search_path FROM CURRENT AS $body$
        BEGIN
            RETURN to_json(%s);
        END $body$
    $function$, _name, _parameters, _expression);
    EXECUTE format($procedure$
        CREATE OR REPLACE PROCEDURE _call_%1$s(%2$s) LANGUAGE plpgsql AS $body$
        BEGIN
            -- Caps rest on taking a lock in one statement and seeing its last holder's work in the next.
            IF current_setting('transaction_isolation') <> 'read committed' THEN
                COMMIT;
                SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
            END IF;
            -- The client tries again, and lets other calls use the connection in between.
            PERFORM set_config('lock_timeout', coalesce(_reply, '2s'), true), set_config('towpath.own', 'on', true);
            _reply := @schema@._%1$s(%3$s);
            COMMIT;
        END $body$
    $procedure$, _name, concat_ws(', ', 'INOUT _reply text', nullif(_parameters, '')),
    regexp_replace(_parameters, '(\w+) [^,]+', '\1', 'g'));
END $define$;
