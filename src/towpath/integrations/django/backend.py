"""The backend for django.tasks."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from django.apps import apps
from django.core import checks as system_checks
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from towpath.api.core import core_of
from towpath.errors import ConfigurationError, InvalidInput, SchemaError
from towpath.integrations.django import database, handlers, options, results, sandbox
from towpath.integrations.django.cleanup import unwrap
from towpath.integrations.django.framework import (
    AnyResult,
    AnyTask,
    BaseTaskBackend,
    InvalidTask,
    Task,
    TaskResultDoesNotExist,
    task_enqueued,
)
from towpath.integrations.django.queues import APP, OnTowpath, entry_for
from towpath.model import checks
from towpath.runtime.blocking import run_blocking
from towpath.storage.calls import read
from towpath.storage.transport import borrowed

_UNDECLARED = options.Declared()


class TowpathBackend(OnTowpath, BaseTaskBackend):
    """Name it as a "BACKEND" in TASKS."""

    supports_defer = True
    supports_async_task = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        super().__init__(alias, params)
        try:
            if not isinstance(shared := self.options.get("defaults", {}), Mapping):
                checks.refuse("defaults", 'a mapping, as in {"max_attempts": 1}', shared)
            self._defaults = options.check_options(shared)
            self._entry = entry_for(alias, self.options)
        except InvalidInput as error:
            raise ImproperlyConfigured(f'In TASKS[{alias!r}]["OPTIONS"]: {error}') from None
        self._entry.adopt = self._adopt
        self.queue, self.database = self._entry.queue, self._entry.database

    # Knowing the tasks

    def validate_task(self, task: AnyTask) -> None:
        """Django calls this for each task as it is declared, which is how a worker learns of it."""
        super().validate_task(task)
        self._register(task)

    def _register(self, task: AnyTask) -> None:
        path, known = task.module_path, core_of(self.queue).registry.handlers
        declared = options.declared.get(path, _UNDECLARED)
        caller = self._caller(path)
        if caller is None and path in known:
            raise InvalidTask(f"{path!r} is the name of a towpath handler. Rename one of the two.")
        if caller is None or caller.task.func is not task.func or caller.declared is not declared:
            known[path] = handlers.make_handler(self, task, declared, self._defaults)

    def _caller(self, path: str) -> handlers.Caller | None:
        handler = core_of(self.queue).registry.handlers.get(path)
        function = handler and unwrap(handler.function)
        return function if isinstance(function, handlers.Caller) else None

    def discover(self) -> None:
        """Imports each app's `tasks` and the modules in "imports"."""
        self._entry.discover()

    def _adopt(self, module: ModuleType) -> None:
        """Also the tasks of another backend, which task.using(backend=...) may send here."""
        for value in list(vars(module).values()):
            if issubclass(type(value), Task):
                self._register(value)

    # Django's API

    def enqueue(self, task: AnyTask, args: Sequence[Any], kwargs: dict[str, Any]) -> AnyResult:
        """On Django's own connection, and so inside the current atomic() block."""
        self.validate_task(task)
        job = options.new_job(task, *args, **kwargs)
        with self._connection() as connection:
            [added] = self.queue.sync.enqueue_many([job], connection=connection)
            # Its times are the database's, and the result must equal what get_result will give.
            record = run_blocking(self._read(connection, added.id))
        if record is None:  # a throttle outlives its job, and a quick job may be pruned by now
            result = results.unrecorded(task, self.alias, added.id, job.payload)
        else:
            is_eager = core_of(self.queue).after_work_added is not None
            record = results.as_enqueued(record) if added.created and not is_eager else record
            result = results.to_result(options.without_options(task), self.alias, record)
        if added.created:
            task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> AnyResult:
        """On Django's connection too, so that it sees what the current transaction enqueued."""
        text = str(result_id)
        record = None
        if text.isascii() and text.isdigit() and len(text) < 19 and int(text) > 0:
            with self._connection() as connection:
                record = run_blocking(self._read(connection, int(text)))
        if record and not self._caller(record[0].type):
            self.discover()
        if not (record and (caller := self._caller(record[0].type))):
            raise TaskResultDoesNotExist(result_id)
        return results.to_result(caller.task, self.alias, record)

    async def _read(self, connection: object, job_id: int) -> results.Record | None:
        core = core_of(self.queue)
        reading = core.through_cipher(read.job_with_history(job_id))
        return await borrowed.runner(connection)(core.settings.schema, reading)

    @contextlib.contextmanager
    def _connection(self) -> Iterator[object]:
        database.require_postgresql(self.database)
        if refusal := sandbox.refusal(self.database):
            raise ConfigurationError(refusal)
        try:
            yield connections[self.database]
        except SchemaError as error:
            raise SchemaError(
                f"towpath's schema is missing or out of date in the database {self.database!r}. "
                f"With {APP!r} in INSTALLED_APPS, run `manage.py migrate`."
            ) from error

    def check(self, **kwargs: Any) -> list[system_checks.CheckMessage]:
        found: list[system_checks.CheckMessage] = []
        if not apps.is_installed(APP):
            message = f"TASKS[{self.alias!r}] needs {APP!r} in INSTALLED_APPS."
            found.append(system_checks.Error(message, id="towpath.E001"))
        return found + self._entry.check()
