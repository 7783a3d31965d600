-- What readers call. protocol.sql has the rules.

CALL _define_entry_point('now_v1', '', 'clock_timestamp()');
CALL _define_entry_point('get_job_v1', '_id bigint', '_get_job(_id)');
CALL _define_entry_point('history_v1', '_id bigint', '_history(_id)');
CALL _define_entry_point('job_with_history_v1', '_id bigint', '_job_with_history(_id)');
CALL _define_entry_point('get_jobs_v1',
    '_filter jsonb, _brief boolean, _after jsonb, _limit int',
    '_get_jobs(_filter, _brief, _after, _limit)');
CALL _define_entry_point('get_dlq_v1',
    '_filter jsonb, _brief boolean, _after jsonb, _limit int',
    '_get_dlq(_filter, _brief, _after, _limit)');
CALL _define_entry_point('get_briefly_v1', '_ids bigint[]', '_get_briefly(_ids)');
CALL _define_entry_point('family_tree_v1',
    '_id bigint, _each int, _most int',
    '_family_tree(_id, 0, _each, _most)');
CALL _define_entry_point('find_jobs_v1',
    '_filter jsonb, _before bigint, _effort int',
    '_find_jobs(_filter, _before, _effort)');
CALL _define_entry_point('measure_types_v1',
    '_queue text, _since timestamptz, _before bigint, _count int',
    '_measure_types(_queue, _since, _before, _count)');
CALL _define_entry_point('dlq_groups_v1',
    '_queue text, _window int, _limit int',
    '_dlq_groups(_queue, _window, _limit)');

CALL _define_entry_point('stats_v1', '_queue text', '_stats(_queue)');
CALL _define_entry_point('activity_v1', '_queue text, _span float8', '_activity(_queue, _span)');
CALL _define_entry_point('get_queues_v1', '_after jsonb, _limit int', '_get_queues(_after, _limit)');
CALL _define_entry_point('get_lanes_v1',
    '_only text, _prefix text, _budget bigint, _after jsonb, _limit int',
    '_get_lanes(_only, _prefix, _budget, _after, _limit)');
CALL _define_entry_point('longest_lanes_v1',
    '_only text, _budget bigint, _limit int',
    '_longest_lanes(_only, _budget, _limit)');
CALL _define_entry_point('find_lanes_v1',
    '_filter jsonb, _budget bigint, _after jsonb, _limit int',
    '_find_lanes(_job_filter(_filter), _budget, _after, _limit)');
CALL _define_entry_point('lanes_named_v1', '_key text', '_lanes_named(_key)');
CALL _define_entry_point('lane_holders_v1',
    '_queue text, _key text, _limit int',
    '_lane_holders(_queue, _key, _limit)');
CALL _define_entry_point('get_workers_v1', '_after jsonb, _limit int', '_get_workers(false, _after, _limit)');
CALL _define_entry_point('get_workers_v2', '_after jsonb, _limit int', '_get_workers(true, _after, _limit)');
CALL _define_entry_point('get_leases_v1', '_after jsonb, _limit int', '_get_leases(_after, _limit)');

CALL _define_entry_point('explain_v1', '_id bigint, _most int', '_explain(_id, _most)');
CALL _define_entry_point('doctor_v1', '_flood int, _old float8', '_doctor(_flood, _old)');
CALL _define_entry_point('check_v1', '', '_check()');
CALL _define_entry_point('ended_among_v1',
    '_ids bigint[], _regardless boolean[]',
    '_ended_among(_ids, _regardless)');
