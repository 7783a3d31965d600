-- Figures for each type, over the next _count jobs below the id _before. Nothing is counted by type as
-- jobs run, so the client adds up as many such stretches as it wants.
-- It reads whole ranges of several tables, for which the settings of plans.sql are the wrong ones.
CREATE OR REPLACE FUNCTION _measure_types(_queue text, _since timestamptz, _before bigint, _count int)
RETURNS json LANGUAGE plpgsql STABLE SET enable_hashjoin = on SET enable_nestloop = off AS $$
DECLARE
    _last bigint := coalesce(_before - 1, 9223372036854775807);
    _next bigint := (SELECT id FROM job WHERE id <= _last ORDER BY id DESC OFFSET _count - 1 LIMIT 1);
    _first bigint := coalesce(_next, 0);
BEGIN
    RETURN json_build_object('next', _next, 'types', ARRAY(SELECT to_json(types) FROM (
        SELECT type,
               count(*) FILTER (WHERE status = 'pending') AS pending,
               count(*) FILTER (WHERE status = 'processing') AS processing,
               count(*) FILTER (WHERE status = 'retrying') AS retrying,
               count(*) FILTER (WHERE status = 'completed') AS completed,
               count(*) FILTER (WHERE status = 'dlq') AS dlq,
               count(*) FILTER (WHERE status = 'cancelled') AS cancelled,
               coalesce(sum(failures), 0) AS failures, count(waited) AS started,
               coalesce(_seconds_in(sum(waited)), 0) AS waited, coalesce(_seconds_in(max(waited)), 0) AS longest_wait,
               coalesce(_seconds_in(sum(ran)), 0) AS ran, coalesce(_seconds_in(max(ran)), 0) AS longest_run,
               coalesce(_seconds_in(sum(failed_for)), 0) AS failed_for,
               coalesce(_seconds_in(max(longest_failure)), 0) AS longest_failure,
               count(in_line) AS queued, coalesce(sum(in_line), 0) AS in_line, coalesce(max(in_line), 0) AS longest_in_line
        FROM (
            SELECT j.type, past.failures, past.failed_for, past.longest_failure, quotas.in_line,
                   e.ended_at - e.started_at AS ran,
                   coalesce(e.status, CASE WHEN r.id IS NOT NULL THEN 'processing'
                                           WHEN j.retrying THEN 'retrying' ELSE 'pending' END) AS status,
                   -- Not negative for a job that was made due early.
                   CASE WHEN coalesce(past.started_at, e.started_at, r.started_at) IS NOT NULL THEN greatest(
                       coalesce(past.started_at, e.started_at, r.started_at) - greatest(j.scheduled_for, j.enqueued_at),
                       '0') END AS waited
            FROM job j
            LEFT JOIN ended e ON e.id = j.id AND e.id BETWEEN _first AND _last
            LEFT JOIN running r ON r.id = j.id AND r.id BETWEEN _first AND _last
            LEFT JOIN (
                SELECT job_id, min(started_at) AS started_at, count(failed_for) AS failures,
                       sum(failed_for) AS failed_for, max(failed_for) AS longest_failure
                FROM (SELECT *, CASE WHEN outcome IN ('failed', 'timed_out', 'crashed') THEN ended_at - started_at END AS failed_for
                      FROM run WHERE job_id BETWEEN _first AND _last) runs GROUP BY job_id
            ) past ON past.job_id = j.id
            LEFT JOIN (
                SELECT job_id, max(seconds) AS in_line FROM (
                    SELECT job_id, coalesce(waited, 0) AS seconds FROM spent WHERE job_id BETWEEN _first AND _last
                    UNION ALL
                    SELECT job_id, _seconds_in(clock_timestamp() - began_at) FROM wait
                    WHERE job_id BETWEEN _first AND _last AND kind = 'quota' AND turn IS NOT NULL AND awaited
                ) granted_or_not GROUP BY job_id
            ) quotas ON quotas.job_id = j.id
            WHERE j.id BETWEEN _first AND _last AND (_queue IS NULL OR j.queue = _queue)
              AND (_since IS NULL OR j.enqueued_at >= _since)
        ) measured GROUP BY type
    ) types), 'spent', ARRAY(
        SELECT json_build_array(type, quota, unit, trim_scale(sum(amount))) FROM spent JOIN job j ON j.id = job_id
        WHERE job_id BETWEEN _first AND _last AND j.id BETWEEN _first AND _last
          AND (_queue IS NULL OR j.queue = _queue) AND (_since IS NULL OR j.enqueued_at >= _since)
        GROUP BY type, quota, unit));
END $$;
CALL _entry_point('measure_types_v1');
