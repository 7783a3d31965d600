-- Two columns and a type take the names that the code uses for them.
ALTER TABLE worker RENAME on_trial TO quarantined;  -- the jobs that it runs alone, to find which one kills workers
ALTER VIEW IF EXISTS _online_worker RENAME on_trial TO quarantined;
ALTER TABLE job RENAME strikes TO crashes_alone;  -- crashes while it ran alone in quarantine
DROP TYPE IF EXISTS queue_head CASCADE;  -- now next_up

-- A function's arguments cannot be renamed in place. These are made again with the other routines.
DO $$
DECLARE
    _routine regprocedure;
BEGIN
    FOR _routine IN
        SELECT oid FROM pg_proc WHERE pronamespace = quote_ident(current_schema())::regnamespace
        AND (proargnames && '{_bar, _on_trial}' OR proname IN ('_poll', '_family_tree'))
    LOOP
        EXECUTE format('DROP ROUTINE %s', _routine);
    END LOOP;
END $$;
