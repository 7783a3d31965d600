-- A migration runs as the owner of what is there, or else the new tables would belong to whoever ran it,
-- and the fleet would have no right to them. It also notes the grants, for after_migration.sql.
DO $$
DECLARE
    _schema oid := to_regnamespace('@schema@');
    _installer oid := (SELECT relowner FROM pg_class WHERE relnamespace = _schema AND relname = 'schema_version');
    _owner text := pg_get_userbyid(coalesce(_installer, (SELECT nspowner FROM pg_namespace WHERE oid = _schema)));
BEGIN
    IF _owner <> current_user THEN
        BEGIN
            PERFORM set_config('role', _owner, true);
        EXCEPTION WHEN insufficient_privilege THEN
            IF _installer IS NOT NULL THEN
                RAISE 'Nothing was changed: the schema % belongs to the role "%", and "%" may not act as that. '
                    'Run `towpath migrate` as its owner.', '@schema@', _owner, current_user USING ERRCODE = 'TP005';
            END IF;
        END;
    END IF;
    PERFORM set_config('towpath.grants', coalesce(jsonb_agg(objects), '[]')::text, true) FROM (
        SELECT oid::bigint, relkind::text AS kind, relname AS name,
               coalesce(relacl, acldefault((CASE relkind WHEN 'S' THEN 's' ELSE 'r' END)::"char", relowner)) AS acl
        FROM pg_class WHERE relnamespace = _schema AND relkind IN ('r', 'v', 'S') AND relname <> 'schema_version'
        UNION ALL
        SELECT oid::bigint, prokind::text, proname, coalesce(proacl, acldefault('f', proowner))
        FROM pg_proc WHERE pronamespace = _schema
    ) objects;
END $$;
