-- Rates. Each claim adds a row to `rated_start` for each rate that it counts against. The rows of one
-- rate carry a running total, so the starts in a window are told by its first row and its last.

-- Claims take turns at a rate's total. These are their last locks, taken in order. Rates share 64 of
-- them, since a claim of a thousand lanes could otherwise fill the server's table of locks.
CREATE OR REPLACE FUNCTION _rate_lock(_queue text, _lane text) RETURNS int
LANGUAGE sql IMMUTABLE AS $$ SELECT hashtext(_queue || '/' || _lane) & 63 $$;

CREATE OR REPLACE FUNCTION _add_to_total() RETURNS trigger
LANGUAGE plpgsql SET search_path FROM CURRENT AS $$
DECLARE
    _last rated_start;
    _lag interval;
BEGIN
    PERFORM pg_advisory_xact_lock(_lock_key('rate', _rate_lock(NEW.queue, NEW.lane)::text));
    SELECT * INTO _last FROM rated_start WHERE queue = NEW.queue AND lane = NEW.lane
    ORDER BY started_at DESC LIMIT 1;
    -- Times must rise with the totals. Counting a start a moment late can only hold a job back.
    _lag := greatest(_last.started_at + interval '1 microsecond' - NEW.started_at, '0');
    NEW.started_at := NEW.started_at + _lag;
    NEW.expires_at := NEW.expires_at + _lag;
    NEW.total := coalesce(_last.total, 0) + NEW.jobs;
    RETURN NEW;
END $$;

DO $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = 'rated_start'::regclass) THEN
        CREATE TRIGGER add_to_total BEFORE INSERT ON rated_start
        FOR EACH ROW EXECUTE FUNCTION _add_to_total();
    END IF;
END $$;

-- How many jobs of a rated lane are ready, and the ordinal of the last. A large number is worked
-- out from the first and last ordinals instead of counted. That overstates it by any cancelled job in
-- between, until the jobs before that one have started.
CREATE OR REPLACE FUNCTION _promised(_queue text, _lane text, _floor bigint, OUT jobs bigint, OUT last bigint)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    _first bigint;
BEGIN
    SELECT count(*), min(ordinal), max(ordinal) INTO jobs, _first, last FROM (
        SELECT ordinal FROM ready WHERE queue = _queue AND lane = _lane AND turn > _floor
        ORDER BY turn LIMIT _few_ready() + 1) head;
    IF jobs > _few_ready() THEN
        SELECT ordinal INTO last FROM ready WHERE queue = _queue AND lane = _lane ORDER BY turn DESC LIMIT 1;
        -- Jobs with no ordinal were admitted under no rate, and are about to be called back.
        jobs := greatest(jobs, last - _first + 1);
    END IF;
END $$;

-- How many more jobs a rate lets start now, and when the oldest start in its window drops out.
-- _lane is empty for the queue's own rate.
--
-- A ready job is a start to come. A claim turns the one into the other in a single commit, so counting
-- both in one snapshot, as a stable function does, misses neither.
CREATE OR REPLACE FUNCTION _rate_room(
    _queue text, _lane text, _limits limits, _ready_floor bigint = 0, OUT room bigint,
    OUT wake_at timestamptz, OUT last_ordinal bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _per interval := _seconds(_limits.rate_per);
    _oldest rated_start;
    _started bigint := 0;
    _ready bigint := 0;
BEGIN
    SELECT * INTO _oldest FROM rated_start WHERE queue = _queue AND lane = _lane AND started_at > _now - _per
    ORDER BY started_at LIMIT 1;
    IF FOUND THEN
        SELECT total - _oldest.total + _oldest.jobs INTO _started FROM rated_start
        WHERE queue = _queue AND lane = _lane ORDER BY started_at DESC LIMIT 1;
    END IF;
    IF _lane <> '' THEN
        SELECT jobs, coalesce(last, 0) INTO _ready, last_ordinal FROM _promised(_queue, _lane, _ready_floor);
    END IF;
    room := greatest(_limits.rate_limit - _started - _ready, 0);
    wake_at := coalesce(_oldest.started_at, _now) + _per;
END $$;
