-- Grants outlast an upgrade. What was dropped and made again gets those that it had. What is new gets those
-- that everything of its kind had, as from GRANT ... ON ALL TABLES.
DO $$
DECLARE
    _statement text;
BEGIN
    FOR _statement IN
        WITH old AS MATERIALIZED (
            SELECT * FROM jsonb_to_recordset(current_setting('towpath.grants')::jsonb)
                AS (oid bigint, kind text, name text, acl aclitem[])
        ), granted AS MATERIALIZED (
            SELECT DISTINCT oid, kind, name, grantee, privilege_type, is_grantable FROM old, aclexplode(acl)
        ), common AS MATERIALIZED (
            SELECT kind, grantee, privilege_type, bool_and(is_grantable) AS is_grantable FROM granted
            GROUP BY kind, grantee, privilege_type
            HAVING count(DISTINCT oid) = (SELECT count(*) FROM old WHERE old.kind = granted.kind)
        ), new AS MATERIALIZED (
            SELECT * FROM (
                SELECT oid::bigint, relkind::text AS kind, relname::text AS name, relowner AS owner,
                       'TABLE ' || oid::regclass AS object
                FROM pg_class WHERE relnamespace = to_regnamespace('@schema@') AND relkind IN ('r', 'v', 'S')
                                AND relname <> 'schema_version'
                UNION ALL
                SELECT oid::bigint, prokind::text, proname::text, proowner, 'ROUTINE ' || oid::regprocedure
                FROM pg_proc WHERE pronamespace = to_regnamespace('@schema@')
            ) objects WHERE oid NOT IN (SELECT oid FROM old) AND kind IN (SELECT kind FROM old)
        ), wanted AS MATERIALIZED (
            SELECT object, owner, grantee, privilege_type, is_grantable FROM new JOIN granted USING (kind, name)
            UNION
            SELECT object, owner, grantee, privilege_type, is_grantable FROM new JOIN common USING (kind)
        )
        SELECT format('REVOKE ALL ON %s FROM PUBLIC', object) FROM new
        WHERE kind IN ('f', 'p') AND object NOT IN (SELECT object FROM wanted WHERE grantee = 0)
        UNION ALL
        SELECT format('GRANT %s ON %s TO %s%s', privilege_type, object,
                      CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                      CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END)
        FROM wanted WHERE grantee <> owner AND NOT (grantee = 0 AND privilege_type = 'EXECUTE')
    LOOP
        EXECUTE _statement;
    END LOOP;
    PERFORM set_config('towpath.grants', '', true);
END $$;
