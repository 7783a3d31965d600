-- How clients call in. A function is open to them only if `CALL _entry_point(...)` follows it.
--
-- A released entry point never changes its arguments or the meaning of its reply, though it may gain
-- optional arguments, and the reply fields. For any other change, give it the next version. A process of
-- an earlier release then goes on for as long as it calls none of the versions that are gone.

-- Given 'cancel_v1', wraps the function _cancel in two routines that take the same arguments and reply
-- with JSON. They run with the caller's own rights.
--   The function _cancel_v1 is for use inside a caller's transaction.
--   The procedure _call_cancel_v1 is a transaction of its own, in one round trip and with no session
--   state. It commits before the reply is sent, so a frozen client holds no lock. On the way in, _reply
--   may hold a lock timeout, from a client whose deadline is nearer than the default.
-- For a call that stores the application's documents, _sample is an expression that gives one of them.
CREATE OR REPLACE PROCEDURE _entry_point(_name text, _sample text = NULL) LANGUAGE plpgsql AS $define$
DECLARE
    _function text := '_' || regexp_replace(_name, '_v[0-9]+$', '');
    _parameters text;
    _arguments text;
BEGIN
    -- An earlier release's function of the same name is older than this transaction, and is dropped later.
    SELECT pg_get_function_arguments(oid), array_to_string(proargnames, ', ') INTO STRICT _parameters, _arguments
    FROM pg_proc WHERE proname = _function::name AND age(xmin) <= 0
                   AND pronamespace = quote_ident(current_schema())::regnamespace;
    EXECUTE format($function$
        CREATE OR REPLACE FUNCTION _%s(%s) RETURNS json
        LANGUAGE plpgsql SET search_path FROM CURRENT AS $body$
        BEGIN
            %s
            RETURN to_json(%s(%s));
        END $body$
    $function$, _name, _parameters, 'PERFORM _check_sealing(' || _sample || ');', _function, _arguments);
    EXECUTE format($procedure$
        CREATE OR REPLACE PROCEDURE _call_%1$s(%2$s) LANGUAGE plpgsql AS $body$
        BEGIN
            -- Caps rest on taking a lock in one statement and seeing its last holder's work in the next.
            IF current_setting('transaction_isolation') <> 'read committed' THEN
                COMMIT;
                SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
            END IF;
            -- The client tries again, and lets other calls use the connection in between.
            _reply := set_config('lock_timeout', coalesce(_reply, '2s'), true) || set_config('towpath.own', 'on', true);
            _reply := @schema@._%1$s(%3$s);
            COMMIT;
        END $body$
    $procedure$, _name, concat_ws(', ', 'INOUT _reply text', nullif(_parameters, '')), _arguments);
END $define$;

-- How a sealed document begins; see model/sealed.py.
CREATE OR REPLACE FUNCTION _seal_mark() RETURNS text LANGUAGE sql IMMUTABLE AS $$ SELECT E'"\\u0073ealed' $$;

-- The start of a document. A sealed one can be opened only whole, so it comes whole unless it is large.
CREATE OR REPLACE FUNCTION _preview(_document text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT substr(_document, 1, CASE WHEN starts_with(substr(_document, 1, 20), _seal_mark()) THEN 4000 ELSE 200 END)
$$;

-- The first sealed document marks the schema, and from then on clients may store no clear one. SQL's own
-- `enqueue` has no cipher and does not come this way.
CREATE OR REPLACE FUNCTION _check_sealing(_sample text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF _sample = '' OR (starts_with(_sample, _seal_mark()) <> EXISTS (SELECT FROM sealing)) IS NOT TRUE THEN
        RETURN;
    ELSIF starts_with(_sample, _seal_mark()) THEN
        INSERT INTO sealing DEFAULT VALUES;
    ELSE
        RAISE EXCEPTION USING ERRCODE = 'TP006', MESSAGE =
            'This schema is sealed, and this process has no cipher, so it may store nothing in it. Give its Queue '
            'the same cipher= as the others have. On the command line, name that Queue by --app.';
    END IF;
END $$;
