-- COMPATIBILITY: schedules as format 1 stores and lists them. Today's code uses nothing in this file.

CALL _define_entry_point('set_schedule_v1', '_given json', '_set_schedules(json_build_array(_given))');

-- Its callers cannot tell a retired schedule from a live one.
CALL _define_entry_point('get_schedules_v1', '_after jsonb, _limit int', '_list_schedules(false, _after, _limit)');
