-- Sending events. A sender that is told "first" is heard, or else its commit fails.

-- A sender holds this lock, shared, while it commits. A wait times out only under it.
CREATE OR REPLACE FUNCTION _event_lock(_id bigint) RETURNS bigint
LANGUAGE sql STABLE AS $$ SELECT _lock_key('event', (_id % 1024)::text) $$;

-- Replies with the job's status, and `first` unless the job has ended. An error would abort the
-- caller's transaction. An event that comes too late is kept for a later wait of the same name.
CREATE OR REPLACE FUNCTION _send_event(_id bigint, _name text, _value text, _type text = NULL) RETURNS json
LANGUAGE plpgsql AS $$
DECLARE
    _queue text := (SELECT queue FROM job WHERE id = _id);
    _ended text := (SELECT status FROM ended WHERE id = _id);
    _late boolean := EXISTS (
        SELECT FROM wait WHERE (job_id, kind, name) = (_id, 'event', _name)
        AND (timed_out OR (awaited AND due_at <= clock_timestamp())));
BEGIN
    IF _queue IS NULL OR _ended IS NOT NULL THEN
        RETURN json_build_object('status', _ended);
    END IF;
    INSERT INTO event (job_id, name, sent_at, value, type, late)
    VALUES (_id, _name, clock_timestamp(), _value, _type, _late) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN json_build_object('status', 'unfinished', 'first', false);
    END IF;
    INSERT INTO note (id, waiters) VALUES (nextval('tick'), ARRAY[_id]);
    PERFORM _notify('work', _queue);
    RETURN json_build_object('status', 'unfinished', 'first', NOT _late);
END $$;
CALL _entry_point('send_event_v1', '_value');

-- It runs as the owner, since a sender has no right to delete from the journal.
CREATE OR REPLACE FUNCTION _commit_event() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    _wait wait;
    _probe tid;
BEGIN
    PERFORM pg_advisory_xact_lock_shared(_event_lock(NEW.job_id));
    SELECT * INTO _wait FROM wait WHERE (job_id, kind, name) = (NEW.job_id, 'event', NEW.name);
    IF _wait.timed_out THEN
        RAISE serialization_failure USING MESSAGE = format(
            'The wait of job %s for the event %s timed out before this transaction committed.',
            NEW.job_id, to_json(NEW.name));
    ELSIF current_setting('transaction_isolation') <> 'read committed' THEN
        -- An older snapshot cannot see a timeout, but this insert fails on the entry that it has left.
        INSERT INTO journal (job_id, kind, name, occurrence, stored_at)
        VALUES (NEW.job_id, 'event', NEW.name, coalesce(_wait.occurrence, 1), clock_timestamp())
        ON CONFLICT DO NOTHING RETURNING ctid INTO _probe;
        DELETE FROM journal WHERE ctid = _probe;
    END IF;
    RETURN NULL;
END $$;

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'event'::regclass) THEN
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON event DEFERRABLE INITIALLY DEFERRED
        FOR EACH ROW WHEN (NOT NEW.late) EXECUTE FUNCTION _commit_event();
    END IF;
END $$;
