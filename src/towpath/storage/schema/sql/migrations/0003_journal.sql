-- The journal: how each step and wait of a job ended, in order. sql/waits/journal.sql has the rules.

-- The stored steps become its first entries without being copied. Format 2 kept no order, so all of
-- them have turn 0, and are answered in the order in which the handler asks.
ALTER TABLE step RENAME TO journal;
ALTER TABLE journal
    ADD occurrence      int NOT NULL DEFAULT 1,  -- which call of that name
    ADD turn            int DEFAULT 0,  -- its place among the job's answers, or null if it has none
    -- Set if the handler cancelled the call: the last turn that it had been given by then, and how
    -- many seconds the run had lasted.
    ADD cancelled_after int,
    ADD cancelled_at    float8,
    ADD took            float8,  -- the seconds that a step's function ran
    ADD given           boolean NOT NULL DEFAULT true,  -- a run has had the answer
    ADD final           boolean NOT NULL DEFAULT false,  -- the handler has acted on its failure
    ADD kind            text COLLATE "C" NOT NULL DEFAULT 'step',  -- step, spend, join, event or sleep
    ADD status          text COLLATE "C" NOT NULL DEFAULT 'ok',  -- open, ok, failed or timed_out
    ADD within          text COLLATE "C",  -- the step that it was called in
    ALTER value DROP NOT NULL,  -- only a step has one: its value, or its exception
    DROP CONSTRAINT step_pkey;  -- building the new key afterwards is quicker than inserting into it

ALTER TABLE wait
    ADD occurrence int NOT NULL DEFAULT 1,  -- the row is for the latest call of its name
    ADD counted_at timestamptz,  -- when the last of its jobs was counted
    ADD fail_fast  boolean NOT NULL DEFAULT false,
    ADD gave_up    boolean NOT NULL DEFAULT false,  -- the join has cancelled the jobs that were left
    ADD stays      text;  -- why the run that asked has not parked

ALTER TABLE event
    ADD type text,  -- what it was sent as, unless that was plain JSON
    ADD late boolean NOT NULL DEFAULT false;  -- its sender was told that the wait had timed out

-- It was cancelled along with its parent, or with its parent's join, so a replay may bring it back.
ALTER TABLE job ADD cut_off boolean;

-- A step or a checkpoint inside a caller's transaction. Its row lives only until that commits.
CREATE TABLE pledge (
    key        uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    job_id     bigint NOT NULL,
    token      bigint NOT NULL,
    worker_id  bigint NOT NULL,
    entry      json,
    value      text,
    cursor     json,
    group_name text COLLATE "C",
    children   json
) WITH (vacuum_truncate = false);
CREATE INDEX pledge_by_job ON pledge (job_id);

-- The waits that format 2 had answered, of jobs that can still run. A failed join was acted on if a
-- step or a wait came after it, or if its job died of something else.
INSERT INTO journal (job_id, kind, name, stored_at, status, final)
SELECT * FROM (
    SELECT w.job_id, w.kind, w.name, answered_at,
           CASE WHEN w.error IS NOT NULL THEN 'failed'
                WHEN timed_out AND w.kind = 'event' THEN 'timed_out' ELSE 'ok' END AS status,
           CASE WHEN w.error IS NULL THEN false ELSE
               (stepped.at > w.answered_at) IS TRUE
               OR EXISTS (SELECT FROM wait WHERE job_id = w.job_id AND began_at > w.answered_at)
               OR (e.id IS NOT NULL AND coalesce(strpos(
                   (SELECT concat(error, traceback) FROM run WHERE job_id = w.job_id ORDER BY number DESC LIMIT 1),
                   format('of the join %s did not complete', to_json(w.name))), 0) = 0)
           END AS final
    FROM wait w LEFT JOIN ended e ON e.id = w.job_id
    LEFT JOIN (SELECT job_id, max(stored_at) AS at FROM journal
               WHERE job_id IN (SELECT job_id FROM wait WHERE error IS NOT NULL) GROUP BY job_id
    ) stepped ON stepped.job_id = w.job_id
    WHERE w.kind IN ('join', 'event', 'sleep') AND answered_at IS NOT NULL AND coalesce(e.status, 'dlq') = 'dlq'
) answered WHERE final OR status <> 'failed';
ALTER TABLE journal ADD PRIMARY KEY (job_id, kind, name, occurrence);

-- Its result has changed.
DROP FUNCTION IF EXISTS _take_dedup_key(text, text, text, bigint, text, float8, float8, text);
