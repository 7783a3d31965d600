-- A cancel in a caller's transaction only leaves a note, which a trigger acts on at commit. Until
-- then the transaction holds no lock, so workers go on with the job as if nothing had been said.

-- Returns whether the job is unfinished so far, or null if there is none. That is a value, not an
-- error, so as not to abort the caller's transaction.
CREATE OR REPLACE FUNCTION _cancel_at_commit(_id bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    -- It stops at the first table that has the job, since serializable callers would meet in `ended`.
    _state text := (SELECT state FROM _place WHERE id = _id LIMIT 1);
BEGIN
    IF _state IS NULL OR _state = 'ended' THEN
        RETURN _state <> 'ended';
    END IF;
    DELETE FROM cancellation WHERE false;  -- a role that may not cancel fails here
    INSERT INTO cancellation (job_id) VALUES (_id) ON CONFLICT DO NOTHING;
    PERFORM _note('cancelling', _noted('cancelling') || _id);
    RETURN true;
END $$;
CALL _entry_point('cancel_at_commit_v1');

-- The first firing serves all of the transaction's notes. Holding one job while waiting for the next
-- could deadlock with a worker, and fail the caller's commit. So it soon lets go of all of them, and
-- tries again.
CREATE OR REPLACE FUNCTION _commit_cancellations() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT SET lock_timeout = '50ms' AS $$
DECLARE
    _give_up_at timestamptz := clock_timestamp() + interval '30 seconds';
    _ids bigint[] := ARRAY(SELECT DISTINCT unnest(_noted('cancelling')) ORDER BY 1);
    _id bigint;
BEGIN
    DELETE FROM cancellation WHERE ctid = NEW.ctid;
    IF _ids = '{}' THEN
        RETURN NULL;
    END IF;
    PERFORM _note('cancelling', '{}');
    LOOP
        BEGIN
            FOREACH _id IN ARRAY _ids LOOP
                PERFORM FROM job WHERE id = _id FOR NO KEY UPDATE;
                IF FOUND THEN  -- it may have been purged since
                    PERFORM _cancel(_id);
                END IF;
            END LOOP;
            RETURN NULL;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() > _give_up_at THEN
                RAISE;
            END IF;
            PERFORM pg_sleep(random() * 0.05);
        END;
    END LOOP;
END $$;

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'cancellation'::regclass) THEN
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON cancellation
        DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION _commit_cancellations();
    END IF;
END $$;
