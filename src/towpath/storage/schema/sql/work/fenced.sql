-- What a handler writes while it runs. Each write carries the run's token.

CREATE OR REPLACE FUNCTION _owns(_id bigint, _token bigint, _worker bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    RETURN EXISTS (SELECT FROM running WHERE id = _id AND token = _token AND worker_id = _worker);
END $$;

-- Raises unless the run holds its lease, and keeps recovery off it until the transaction ends.
CREATE OR REPLACE FUNCTION _fence(_id bigint, _token bigint, _worker bigint) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM running WHERE id = _id AND token = _token AND worker_id = _worker FOR SHARE;
    IF NOT FOUND THEN
        PERFORM _refuse_fenced(_id);
    END IF;
END $$;

-- Stores a cursor together with the jobs that the handler has made so far. With a _group, they are children
-- of that join.
CREATE OR REPLACE FUNCTION _checkpoint(
    _id bigint, _token bigint, _worker bigint, _cursor json, _group text, _jobs json, _payloads text,
    _dedup boolean, _dependent boolean
) RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    RETURN _store_cursor(_id, _token, _worker, _cursor, CASE
        WHEN _group IS NOT NULL
            THEN _add_children(_id, _token, _worker, _group, _jobs, _payloads, _dedup, _dependent, _closes => false)
        WHEN _dependent THEN _enqueue_after(_jobs, _payloads, _dedup)
        ELSE _enqueue(_jobs, _payloads, _dedup) END);
END $$;
CALL _entry_point('checkpoint_v3', '_cursor::text');

-- Equal for equal cursors. A sealed one differs each time, so it goes by the tag that its run has passed on.
CREATE OR REPLACE FUNCTION _cursor_mark(_cursor text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended(CASE WHEN starts_with(_cursor, _seal_mark())
        THEN coalesce(nullif(rtrim(split_part(_cursor, '~', 2), '"'), ''), md5(_cursor)) ELSE _cursor END, 0)
$$;

-- _added is the reply of the checkpoint's enqueue, and is returned as it is. The enqueue runs before this
-- function, since a dedup key can make it wait, and the run's row must not stay locked meanwhile.
CREATE OR REPLACE FUNCTION _store_cursor(_id bigint, _token bigint, _worker bigint, _cursor json, _added json)
RETURNS json LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _fence(_id, _token, _worker);
    IF _added ->> 'ids' IS NOT NULL THEN
        -- A checkpoint resets the job's attempts, since it has made progress. One at the very cursor where the
        -- job last failed is no progress, so it restores the counts from that failure instead.
        UPDATE job SET cursor = _cursor, output_kept = CASE
            WHEN _cursor_mark(_cursor::text) = _cursor_mark(cursor::text) THEN output_kept ELSE _last_output(_id) END,
        (attempts, crashes, crashes_alone) = (
            SELECT coalesce(same[2], 0), coalesce(same[3], 0), coalesce(same[4], 0)
            FROM (SELECT CASE WHEN setback[1] = _cursor_mark(_cursor::text) THEN setback END AS same) compared
        ) WHERE id = _id;
    END IF;
    RETURN _added;
END $$;

CREATE OR REPLACE FUNCTION _set_progress(_id bigint, _token bigint, _worker bigint, _progress json)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM _fence(_id, _token, _worker);
    UPDATE job SET progress = _progress WHERE id = _id;
    RETURN true;
END $$;
CALL _entry_point('set_progress_v1');

-- Completion in a caller's transaction only leaves a note, which a trigger acts on at commit. Until
-- then the transaction holds no lock, so even a frozen handler cannot keep its job from recovery;
-- and once the job is recovered, the commit fails. Returns whether the run holds its lease so far.
CREATE OR REPLACE FUNCTION _complete_at_commit(_id bigint, _token bigint, _worker bigint, _result json)
RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    _owned boolean := _owns(_id, _token, _worker);
BEGIN
    DELETE FROM completion WHERE false;  -- a role that may not complete jobs fails here
    INSERT INTO completion (id, token, worker_id, result) VALUES (_id, _token, _worker, _result);
    RETURN _owned;
END $$;
CALL _entry_point('complete_at_commit_v1');

CREATE OR REPLACE FUNCTION _commit_completion() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path FROM CURRENT AS $$
DECLARE
    _run running;
BEGIN
    DELETE FROM completion WHERE ctid = NEW.ctid;  -- not through an index; see _noted
    IF NEW.id = ANY (_noted('completed')) THEN  -- a second call replaces the first
        UPDATE ended SET result = NEW.result WHERE (id, token, worker_id) = (NEW.id, NEW.token, NEW.worker_id);
        IF FOUND THEN
            RETURN NULL;
        END IF;
    END IF;
    DELETE FROM running WHERE id = NEW.id AND token = NEW.token AND worker_id = NEW.worker_id
    RETURNING * INTO _run;
    IF NOT FOUND THEN
        PERFORM _refuse_fenced(NEW.id);
    END IF;
    PERFORM _note('completed', _noted('completed') || NEW.id);
    PERFORM _end_jobs(ARRAY[_ending(
        _run.id, _run.queue, 'completed', result => NEW.result, token => _run.token,
        worker_id => _run.worker_id, started_at => _run.started_at)]);
    PERFORM _signal(_run.queue, _run.lane, 1);
    RETURN NULL;
END $$;

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'completion'::regclass) THEN
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON completion
        DEFERRABLE INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION _commit_completion();
    END IF;
END $$;
