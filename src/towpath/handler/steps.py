"""Running a step: calling its function once, and giving every run the same outcome."""

import asyncio
import contextlib
import functools
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from dataclasses import KW_ONLY, dataclass
from typing import Any, NoReturn

import msgspec

from towpath.errors import InvalidInput, QuotaExhausted
from towpath.handler import pledges, undo
from towpath.handler.calls import Scope, enclosing
from towpath.handler.flow import Flow
from towpath.handler.registry import is_async
from towpath.handler.writes import StepWrites
from towpath.model import checks, codec, exceptions, values
from towpath.model.conversion import Converter
from towpath.runtime.blocking import as_not_blocking, is_blocking, run_blocking
from towpath.runtime.clock import monotonic
from towpath.runtime.threads import Ending, in_thread, outlast, unwrap
from towpath.storage.transport import borrowed


@dataclass(frozen=True, slots=True)
class Step:
    """A step's name with its options. It goes wherever the name does.

    Args:
        connection: Stores the step in this connection's transaction, so that the two commit or roll
            back together.
        returns: The type of its value, for a function with no return annotation, such as a lambda.
        undo: A task that is enqueued with the step's value if the job ends without completing.
    """

    name: str
    _: KW_ONLY
    connection: object = None
    returns: Any = None
    undo: Any = None

    def __post_init__(self) -> None:
        checks.name("A step's name", self.name)
        if self.undo is not None:
            undo.undoing(self.undo)


class StepRun:
    """One call of `job.step`."""

    __slots__ = (
        "_arguments",
        "_call",
        "_connection",
        "_converter",
        "_flow",
        "_function",
        "_is_async",
        "_name",
        "_undo",
        "_value",
        "is_new",
    )

    def __init__(
        self,
        flow: Flow,
        step: str | Step,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self._flow = flow
        self._name = checks.name("A step's name", step.name if isinstance(step, Step) else step)
        self._connection = step.connection if isinstance(step, Step) else None
        self._undo = step.undo if isinstance(step, Step) else None
        _check_function(self._name, function)
        self._converter = _converter(self._name, step, function)
        self._function = functools.partial(function, *args, **kwargs)
        self._is_async = is_async(function)
        self._arguments = (*self._function.args, *self._function.keywords.values())
        self.is_new = False

    async def result(self) -> Any:
        flow = self._flow
        if self._connection is not None and flow.port.schema:
            borrowed.check(self._connection)
        else:
            self._connection = None  # a stand-in job is in no database
        call = self._call = await flow.enter(
            "step", self._name, pledges=self._connection is not None
        )
        entry = call.entry
        try:
            if entry.turn is None and entry.cancelled_after is None:
                await self._perform()
            text = await flow.answer(call)
        except asyncio.CancelledError as cancel:
            flow.cancelled(call, cancel)
            raise
        if entry.status == "failed":
            flow.fail(call, self._rebuild(text) if call.error is None else call.error)
        return self._value if self.is_new else self._read(text)

    async def _perform(self) -> None:
        flow, call = self._flow, self._call
        try:
            exhausted = await self._book_spends() if call.around else None
            await flow.begin(call)
        except Exception:
            flow.take_back(call)
            raise
        token = enclosing.set((*call.around, call))
        try:
            if exhausted:
                raise exhausted
            if self._connection is not None:
                what = f"the step {self._name!r}"
                again = call.entry if call.is_second else None
                await pledges.check_connection(flow, self._connection, what, again)
            elif self._undo is not None:
                await flow.record_beginning(call)
            text = self._to_text(await self._invoke())
            if self._undo is not None:
                call.entry.undo = await undo.describe(flow, self._undo, self._value, text)
            if self._connection is not None:
                await pledges.pledge_step(flow, self._connection, call, text)
        except BaseException as error:
            if not call.is_cut_off and not self._fail(error):
                flow.end(call)
            if call.error is None:
                raise
        else:
            self.is_new = True
            flow.end(call, "ok" if self._connection is None else None, text)
        finally:
            with contextlib.suppress(ValueError):  # the collector is closing a dropped task
                enclosing.reset(token)

    async def _book_spends(self) -> QuotaExhausted | None:
        """Those around it, if an earlier run has paid for them. A refusal is the step's failure."""
        try:
            for scope in self._call.around:
                if isinstance(scope, Scope) and scope.is_open:
                    await scope.before_step()
        except QuotaExhausted as error:
            return error
        return None

    def _fail(self, error: BaseException) -> bool:
        """Stores it, if it is the step's own failure."""
        flow, call = self._flow, self._call
        # A future that the function awaited may have been cancelled, and not the step.
        is_stray = isinstance(error, asyncio.CancelledError) and not (
            call.task is None or call.task.cancelling()
        )
        if flow.is_over or not (isinstance(error, Exception) or is_stray):
            return False
        call.error = error = exceptions.behind_frozen(error)
        flow.end(call, "failed", msgspec.json.encode(exceptions.capture(error)).decode())
        return True

    async def _invoke(self) -> Any:
        if is_blocking():
            value = await self._watched(self._function)
            if inspect.isawaitable(value):
                awaited = self._watched(lambda: value)
                return await outlast(in_thread(lambda: asyncio.run(awaited)))
            return value
        if self._is_async:
            return await self._watched(self._function)
        thread = in_thread(lambda: run_blocking(self._watched(self._function)))
        if self._connection is not None:  # which its caller must not use while the thread does
            value = await outlast(thread)
        else:
            try:
                value = unwrap(await asyncio.wrap_future(thread))
            except asyncio.CancelledError:
                if not thread.done() or thread.result().error is None:
                    self._call.is_cut_off = True
                    thread.add_done_callback(self._store_late)
                raise
        # A lambda or a decorator can hide an async function.
        return await self._watched(lambda: value) if inspect.isawaitable(value) else value

    async def _watched(self, function: Callable[[], Any]) -> Any:
        writes = StepWrites(self._arguments)
        await writes.begin()
        began = monotonic()
        try:
            value = as_not_blocking(function) if is_blocking() else await function()
            if self._connection is None and await writes.are_uncommitted():
                self._flow.refuse(
                    f"The step {self._name!r} has left writes uncommitted. It is stored on its "
                    "own, so after a rollback the job would go on without them. Commit inside "
                    f"the step, or write Step({self._name!r}, connection=...) to store it in that "
                    "transaction."
                )
            return value
        finally:
            writes.end()
            self._call.entry.took = monotonic() - began

    def _store_late(self, thread: Future[Ending]) -> None:
        """Nothing can stop a thread, so a step whose caller was cancelled may still finish."""
        value, error = thread.result().result, thread.result().error
        text = None
        if inspect.iscoroutine(value):
            value.close()
        elif error is None:
            with contextlib.suppress(ValueError):
                text, value = values.round_trip(self._converter, value)
        if text and self._undo is not None:
            self._call.entry.undo = run_blocking(undo.describe(self._flow, self._undo, value, text))
        self._flow.end(self._call, "ok" if text else None, text or "")

    def _to_text(self, value: object) -> str:
        try:
            text, self._value = values.round_trip(self._converter, value)
        except ValueError as problem:
            self._flow.refuse(
                f"The value of the step {self._name!r} {problem}. Return what a task's argument "
                f"may be, and give its type by an annotation or as Step({self._name!r}, "
                "returns=...)."
            )
        return text

    def _read(self, text: str) -> Any:
        try:
            return values.read(self._converter, codec.decode("step", text))
        except ValueError as problem:
            self._flow.refuse(
                f"The stored value of the step {self._name!r} {problem}. Make the type accept it, "
                "or rename the step to run it again."
            )

    def _rebuild(self, text: str) -> BaseException:
        def on_lost(attribute: str) -> NoReturn:
            flow.check()
            flow.refuse(
                f"The handler read the attribute {attribute!r} of the exception of the step "
                f"{name!r}, which is not plain data and so was not stored. Catch the exception "
                "inside the step, and return what is needed of it."
            )

        flow, name = self._flow, self._name
        stored = msgspec.json.decode(text, type=exceptions.StoredError)
        try:
            return exceptions.rebuild(stored, on_lost, exact=True)
        except exceptions.CannotRebuild as kind:
            flow.refuse(
                f"The step {name!r} raised {kind}, which cannot be rebuilt for a later run. Catch "
                "it inside the step, and return a value or raise an exception of your own."
            )


def _check_function(name: str, function: Callable[..., Any] | Awaitable[Any]) -> None:
    if inspect.iscoroutine(function):
        function.close()
        raise InvalidInput(
            f"The step {name!r} was given a call, which would run every time. Give the "
            f"function and its arguments: job.step({name!r}, {function.__name__}, ...)."
        )
    if not callable(function):
        checks.refuse(f"The function of the step {name!r}", "callable", function)


def _converter(name: str, step: str | Step, function: Callable[..., Any]) -> Converter:
    try:
        if isinstance(step, Step) and step.returns is not None:
            return values.for_type(step.returns)
        return values.for_result_of(function)
    except Exception as error:
        raise InvalidInput(
            f"The return annotation of the step {name!r} cannot be resolved: {error}. Define or "
            f"import the type at the top level of its module, or give it as Step({name!r}, "
            "returns=...)."
        ) from None
