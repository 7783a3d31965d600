"""A handler's exception, as the text that is stored."""

import traceback

from towpath.errors import Fatal

_ERROR_BYTES = 16 * 1024  # for the message, and as much again for the traceback

_CALLERS = ("towpath.worker.", "towpath.tasks.calls")

_STACKS_KEPT = 100
_stacks: dict[object, str] = {}

LOG_HEADING = "Last lines logged:"  # follows a stored traceback
REMARK = "_towpath_remark"  # an exception's attribute, whose text follows its stored message


def describe_error(error: BaseException) -> tuple[str, str]:
    """The message and the traceback, as they are stored."""
    _drop_our_frames(error)
    errors = real_errors(error)
    try:
        message = str(errors[0]) or "(no message)"
    except BaseException:  # its __str__ is the user's code
        message = "(its message could not be shown)"
    try:
        trace = _format(error)
    except BaseException:
        trace = "".join(traceback.format_tb(error.__traceback__))
    name, *others = dict.fromkeys(type(each).__name__ for each in errors)
    beside = f"\n(with {', '.join(others)})" if others else ""
    if remark := vars(error).get(REMARK):
        beside += f"\n{remark}"
    return storable(f"{name}: {message}{beside}"), storable(trace)


def _format(error: BaseException) -> str:
    """In an outage thousands of jobs fail in one place, and its frames cost the most to format."""
    frames, place = error.__traceback__, []
    # The last line of these three says more when it is formatted with its frames.
    is_special = isinstance(error, BaseExceptionGroup | NameError | AttributeError)
    if not frames or error.__cause__ or error.__context__ or is_special:
        return "".join(traceback.format_exception(error))
    while frames:
        place.append((code := frames.tb_frame.f_code, code.co_filename, frames.tb_lasti))
        frames = frames.tb_next
    if (stack := _stacks.get(key := tuple(place))) is None:
        if len(_stacks) >= _STACKS_KEPT:
            _stacks.clear()
        stack = _stacks[key] = "".join(traceback.format_tb(error.__traceback__))
    ending = "".join(traceback.format_exception_only(error))
    return f"Traceback (most recent call last):\n{stack}{ending}"


def real_errors(error: BaseException) -> list[BaseException]:
    """What is inside a group, such as a TaskGroup raises, with any Fatal first. A group of the
    application's own class is an error in its own right.
    """
    found, pending = [], [error]
    while pending:
        each = pending.pop()
        if isinstance(each, BaseExceptionGroup) and type(each).__module__ == "builtins":
            pending.extend(reversed(each.exceptions))
        else:
            found.append(each)
    return sorted(found, key=lambda each: not isinstance(each, Fatal))


def _drop_our_frames(error: BaseException) -> None:
    """So that the traceback begins in the handler, in the log too."""
    frames = error.__traceback__
    while frames and frames.tb_next:
        if not str(frames.tb_frame.f_globals.get("__name__")).startswith(_CALLERS):
            break
        frames = frames.tb_next
    BaseException.with_traceback(error, frames)  # past a frozen dataclass's __setattr__


def without_log(stored: str) -> str:
    return stored.partition(f"\n{LOG_HEADING.removesuffix(':')}")[0]


def was_altered(stored: str) -> bool:
    return any(mark in stored for mark in ("[... cut from", "\\x00", "\\ud"))


def storable(text: str) -> str:
    """Text that PostgreSQL accepts, with its middle cut out if it is too long."""

    def escaped(part: str) -> bytes:
        return part.replace("\0", "\\x00").encode(errors="backslashreplace")

    if len(text) <= _ERROR_BYTES and len(data := escaped(text)) <= _ERROR_BYTES:
        return data.decode()
    half = _ERROR_BYTES // 2 - 50
    head = escaped(text[:half])[:half].decode(errors="ignore")
    tail = escaped(text[-half:])[-half:].decode(errors="ignore")
    return f"{head}\n[... cut from {len(text):,} characters ...]\n{tail}"
