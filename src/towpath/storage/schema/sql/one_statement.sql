-- A whole migration that neither begins nor ends a transaction, and leaves the settings as it found
-- them. script.py fills in what is in braces.
DO $migration$
DECLARE
    _search_path text := current_setting('search_path');
    _lock_timeout text := current_setting('lock_timeout');
    _messages text := current_setting('client_min_messages');
    _role text := current_setting('role');
    _nested_loops text := current_setting('enable_nestloop');
    _jit text := current_setting('jit');
    _give_up_at timestamptz;
    _installed int := 0;
    _checksum text;
    _steps text[] := ARRAY[{steps}];  -- the tables of each version, and then the routines
    _step text;
BEGIN
    PERFORM {lock};
    IF EXISTS ({version_table}) THEN  -- another process may have come first
        SELECT version, checksum INTO _installed, _checksum FROM @schema@.schema_version;
    END IF;
    IF _installed > {version} OR (_installed, _checksum) = ({version}, '{checksum}') THEN
        RETURN;
    END IF;

    SET LOCAL search_path = @schema@, pg_temp;
    SET LOCAL client_min_messages = warning;
    SET LOCAL enable_nestloop = off;  -- script.py says why
    SET LOCAL jit = off;
    -- While a try waits for a table, so does the whole queue. So it lets go soon, and pauses. It
    -- keeps the right to migrate meanwhile, so that other processes cannot fill the pause with their own tries.
    SET LOCAL lock_timeout = '300ms';
    EXECUTE {before};
    _give_up_at := clock_timestamp() + make_interval(secs => {patience});
    LOOP
        BEGIN
            FOREACH _step IN ARRAY _steps[_installed + 1:] LOOP
                EXECUTE _step;
            END LOOP;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() > _give_up_at THEN
                RAISE;
            END IF;
            PERFORM pg_sleep(2);
        END;
    END LOOP;
    PERFORM set_config('search_path', _search_path, true),
            set_config('role', _role, true),
            set_config('enable_nestloop', _nested_loops, true),
            set_config('jit', _jit, true),
            set_config('lock_timeout', _lock_timeout, true),
            set_config('client_min_messages', _messages, true);
END $migration$
