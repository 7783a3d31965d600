-- `jobs` and `stats` are public. They call no function that reads a table with its caller's rights, so a role
-- needs only SELECT on the view itself.

-- Where each job is. A null status is pending or retrying, which the job's own row decides.
CREATE OR REPLACE VIEW _place AS
SELECT id, 'scheduled' AS state, NULL::text COLLATE "C" AS status, due_at, NULL::bigint AS token,
       NULL::bigint AS worker_id, NULL::timestamptz AS started_at, NULL::timestamptz AS ended_at,
       NULL::json AS result
FROM scheduled
UNION ALL SELECT id, 'waiting', NULL, due_at, NULL, NULL, NULL, NULL, NULL FROM waiting
UNION ALL SELECT id, 'ready', NULL, due_at, NULL, NULL, NULL, NULL, NULL FROM ready
UNION ALL SELECT id, 'running', 'processing', NULL, token, worker_id, started_at, NULL, NULL FROM running
UNION ALL SELECT id, 'ended', status, NULL, token, worker_id, started_at, ended_at, result FROM ended;

CREATE OR REPLACE VIEW _online_worker AS
SELECT * FROM worker WHERE stopped_at IS NULL AND heartbeat_at + _seconds(lease) > clock_timestamp();

-- A server that has just started gives live workers a moment to renew.
CREATE OR REPLACE VIEW _run_lease AS
SELECT id, greatest(
    greatest(started_at, (SELECT heartbeat_at FROM worker w
                          WHERE w.id = r.worker_id AND r.token = ANY (tokens))) + _seconds(lease),
    pg_postmaster_start_time() + _seconds(least(greatest(lease, 5), 15))
) < clock_timestamp() AS expired
FROM running r;

CREATE OR REPLACE VIEW _awaited AS
SELECT job_id, CASE kind
    WHEN 'event' THEN format('the event %s', to_json(name))
    WHEN 'sleep' THEN format('the end of the sleep %s', to_json(name))
    WHEN 'quota' THEN format('the quota %s', to_json(name))
    WHEN 'lease' THEN format('the lease %s', to_json(name))
    ELSE format('%s of the %s jobs %s', jobs - completed - dlq - cancelled, jobs,
                CASE kind WHEN 'join' THEN format('of the join %s', to_json(name)) ELSE 'that it comes after' END)
    END AS words
FROM wait WHERE awaited;

CREATE OR REPLACE VIEW jobs AS
SELECT j.id, j.queue, j.type,
       coalesce(p.status, CASE WHEN j.retrying THEN 'retrying' ELSE 'pending' END) AS status,
       j.payload, p.result, j.cursor, j.progress, j.headers, j.priority, j.lane,
       j.dedup_key AS dedup,
       j.attempts + (p.token IS NOT NULL)::int AS attempts,
       coalesce(j.max_attempts, (SELECT (declared -> j.type ->> 'max_attempts')::int FROM worker
                                 WHERE id = p.worker_id), 3) AS max_attempts,
       j.deferrals,
       j.enqueued_at, j.scheduled_for,
       CASE WHEN put_off.unhandled IS NOT NULL THEN j.unhandled_since  -- its time is only when to give up
            WHEN j.debouncing THEN greatest(p.due_at, j.scheduled_for)
            ELSE nullif(p.due_at, _never()) END AS due_at,
       p.started_at, p.ended_at, p.worker_id,
       coalesce(CASE WHEN p.status IN ('dlq', 'cancelled') THEN (SELECT reason FROM ended WHERE id = j.id) END,
                (SELECT error FROM run WHERE job_id = j.id AND error IS NOT NULL
                 ORDER BY number DESC LIMIT 1)) AS last_error,
       j.parent_id,
       CASE WHEN put_off.unhandled IS NOT NULL THEN 'a worker that has its handler' WHEN put_off.awaiting THEN (
           SELECT string_agg(words, ', and ') FROM (
               SELECT words FROM _awaited WHERE job_id = j.id LIMIT 5) few) END AS waiting_for,
       j.expires_at, j.undo_of, j.rerun_of, j.rerun_ids[cardinality(j.rerun_ids)] AS rerun_as
FROM job j JOIN _place p USING (id) LEFT JOIN scheduled put_off USING (id);

CREATE OR REPLACE VIEW stats AS
SELECT queue, unfinished - retrying - processing AS pending, processing, completed,
       retrying AS failed, dlq, cancelled,
       greatest(_seconds_in(clock_timestamp() - least(
           (SELECT min(due_at) FROM waiting WHERE waiting.queue = counts.queue),
           -- The first job of each rank, found by skipping from one rank to the next.
           (WITH RECURSIVE head AS (
                (SELECT rank, due_at FROM ready WHERE ready.queue = counts.queue
                 ORDER BY rank, turn LIMIT 1)
                UNION ALL
                SELECT next.* FROM head CROSS JOIN LATERAL (
                    SELECT rank, due_at FROM ready WHERE ready.queue = counts.queue AND rank > head.rank
                    ORDER BY rank, turn LIMIT 1
                ) next
            ) SELECT min(due_at) FROM (SELECT due_at FROM head LIMIT 1000) heads),
           (SELECT min(due_at) FROM scheduled WHERE scheduled.queue = counts.queue)
       )), 0) AS oldest_wait,
       CASE WHEN unfinished > processing THEN _runnable(queue) ELSE 0 END AS runnable
FROM (
    SELECT queue, sum(unfinished)::bigint AS unfinished, sum(retrying)::bigint AS retrying,
           sum(dlq)::bigint AS dlq, sum(completed)::bigint AS completed,
           sum(cancelled)::bigint AS cancelled
    FROM (
        SELECT queue, unfinished, retrying, dlq, completed, cancelled FROM total WHERE queue <> ''
        UNION ALL (SELECT queue, unfinished, retrying, dlq, completed, cancelled FROM tally ORDER BY queue)
        UNION ALL SELECT name, 0, 0, 0, 0, 0 FROM queue_name
    ) parts GROUP BY queue
) counts
CROSS JOIN LATERAL (SELECT count(*) AS processing FROM running WHERE running.queue = counts.queue) runs;
