-- Adding up what has been spent. A charge is a request that was granted, or a change to one.

-- Adds to what jobs have spent. The runs of a batch share an amount, and the first has any rest.
CREATE OR REPLACE FUNCTION _charge_jobs(_charges jsonb[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO spent AS old (job_id, quota, unit, amount, waited)
    SELECT job_id, quota, unit, sum(CASE WHEN nth = 1 THEN amount - share * (jobs - 1) ELSE share END),
           max((charge -> 'in_line')::float8)
    FROM unnest(_charges) AS charge
    CROSS JOIN LATERAL jsonb_object_keys(charge -> 'quotas') AS quota
    CROSS JOIN LATERAL (
        SELECT key AS unit, value::numeric AS amount, jsonb_array_length(charge -> 'runs') AS jobs
        FROM jsonb_each(charge -> 'amounts')
    ) units
    CROSS JOIN LATERAL (
        SELECT (run -> 'job_id')::bigint AS job_id, nth, trunc(amount / jobs, 6) AS share
        FROM jsonb_array_elements(charge -> 'runs') WITH ORDINALITY AS runs (run, nth)
    ) shares
    WHERE (SELECT true FROM job WHERE id = job_id)
    GROUP BY job_id, quota, unit ORDER BY job_id, quota, unit
    ON CONFLICT (job_id, quota, unit) DO UPDATE
    SET amount = old.amount + excluded.amount, waited = coalesce(old.waited + excluded.waited, old.waited, excluded.waited);
END $$;

-- The same for the quotas' own totals. A replaced row is left to the pruner, as producers may not delete.
CREATE OR REPLACE FUNCTION _charge_quotas(_id bigint, _charges jsonb[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH changes AS MATERIALIZED (
        SELECT quota, key AS unit, value FROM unnest(_charges) AS charge
        CROSS JOIN LATERAL jsonb_object_keys(charge -> 'quotas') AS quota
        CROSS JOIN LATERAL jsonb_each(charge -> 'amounts')
    ), replaced AS (
        UPDATE quota_total SET expires_at = clock_timestamp() WHERE ctid = ANY (ARRAY(
            SELECT (SELECT ctid FROM quota_total WHERE quota = charged.quota ORDER BY id DESC LIMIT 1)
            FROM (SELECT DISTINCT quota FROM changes) charged)) RETURNING quota, amounts
    )
    INSERT INTO quota_total (quota, id, amounts)
    SELECT quota, _id, jsonb_object_agg(unit, amount) FROM (
        SELECT quota, unit, trim_scale(sum(value::numeric)) AS amount
        FROM (TABLE changes UNION ALL SELECT quota, key, value FROM replaced, jsonb_each(amounts)) parts
        GROUP BY quota, unit
    ) sums GROUP BY quota;
END $$;
