"""Reading payloads from an argument, from JSON Lines or from a JSON array."""

import json
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from towpath.cli.source import CHUNK, Window
from towpath.errors import InvalidInput
from towpath.model import checks, codec

_LONGEST_RECORD = 4 * codec.DOCUMENT_BYTES  # in characters, with its indentation and escapes
_LONGEST_TOKEN = 16  # so near the window's end, a value may have been cut short


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    built: dict[str, Any] = {}
    for key, value in pairs:
        if key in built:
            raise InvalidInput(f"the key {checks.show(key)} appears twice. Keep one of them.")
        built[key] = value
    return built


_decoder = json.JSONDecoder(object_pairs_hook=_object)


def _problem(error: ValueError | RecursionError, place: tuple[int, int] | None = None) -> str:
    if isinstance(error, InvalidInput):
        return str(error)
    if isinstance(error, RecursionError):
        return f"it is nested more than {codec.DOCUMENT_DEPTH} levels deep."
    if isinstance(error, json.JSONDecodeError):
        rest = error.doc[error.pos : error.pos + 30].partition("\n")[0]
        line, column = place or (error.lineno, error.colno)
        found = f"{rest!r}, at line {line}, column {column}" if rest else "the end"
        return f"it is not JSON. {error.msg.removesuffix(' at')}: see {found}."
    return "it has a number with too many digits. Make that a string."


def from_argument(text: str) -> Any:
    try:
        return _decoder.decode(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(
            f"PAYLOAD is {checks.show(text)}, but {_problem(error)} Quote it for the shell, as in "
            """'{"to": "a@example.com"}' or '"text"'."""
        ) from None


class PayloadFile:
    """Iterating gives each payload, checked, and holds one at a time. It can be done again."""

    def __init__(
        self, file: TextIO, name: str, check: Callable[[Any], object] | None = None
    ) -> None:
        self._file = file
        self._name = name
        self._check = check
        self.size = 0  # of the latest payload, as it is stored

    def __iter__(self) -> Iterator[Any]:
        is_one_array = self._is_one_array()
        window = Window(self._file)
        self._refuse_csv(window.peek())
        if is_one_array:
            yield from self._array(window)
            if window.peek():
                raise self._refusal(
                    window, "there is more after the array. Put every record inside it."
                )
            return
        while window.peek():
            yield self._record(window)
            line = window.line
            if window.peek() and window.line == line:
                raise self._refusal(
                    window,
                    "there is more after the record. Give each record a line of its own with no "
                    "comma, or make them one JSON array.",
                )

    def _refuse_csv(self, first: str) -> None:
        """One column of quoted text is valid JSON Lines, whose first job would be the header."""
        name = self._name.lower()
        is_named_json = name.endswith((".json", ".jsonl", ".ndjson"))
        if (name.endswith((".csv", ".tsv")) and first not in "[{") or (
            first == '"' and not is_named_json
        ):
            raise InvalidInput(
                f"{self._name} looks like CSV, so nothing was enqueued. Give JSON Lines or a JSON "
                "array. If it is JSON Lines of bare strings, name the file .jsonl."
            )

    def _is_one_array(self) -> bool:
        """Not if it has an array on each line."""
        window = Window(self._file)
        if window.peek() != "[":
            return False
        if window.skip_line() != "]":
            return True
        has_more = bool(window.peek())
        if not has_more and not self._name.lower().endswith((".jsonl", ".ndjson")):
            return True
        window = Window(self._file)
        window.peek()
        if not has_more:
            raise self._refusal(
                window,
                "its only line is an array, which could be one job or many. For a job from each "
                "item, name the file .json. For one job, give the array as PAYLOAD.",
            )
        try:
            end = _decode_next(window)[1]
        except (ValueError, RecursionError):
            return True
        return window.place(end)[0] > window.line

    def _array(self, window: Window) -> Iterator[Any]:
        window.take("[")
        if window.take("]"):
            return
        while True:
            window.peek()
            yield self._record(window)
            if window.take("]"):
                return
            if not window.take(","):
                raise self._refusal(window, "the array needs a comma or its closing bracket here.")

    def _record(self, window: Window) -> Any:
        try:
            payload, end = _decode_next(window)
            self.size = len(codec.encode("payload", payload))
            if self._check:
                self._check(payload)
        except (ValueError, RecursionError) as error:
            place = window.place(error.pos) if isinstance(error, json.JSONDecodeError) else None
            raise self._refusal(window, _problem(error, place)) from None
        window.move_to(end)
        return payload

    def _refusal(self, window: Window, problem: str) -> InvalidInput:
        return InvalidInput(f"{self._name}, line {window.line}: {problem} Nothing was enqueued.")


def _decode_next(window: Window) -> tuple[Any, int]:
    """The next value and where it ends. The window grows until it holds that, or passes a limit."""
    while True:
        whole_until = len(window.text) + 1 if window.is_last else len(window.text) - _LONGEST_TOKEN
        try:
            value, end = _decoder.raw_decode(window.text, window.at)
            if end < whole_until:
                return value, end
            del value  # before it is built again
        except json.JSONDecodeError as error:
            is_open = error.msg.startswith("Unterminated") and not window.is_last
            if error.pos < whole_until and not is_open:
                raise
        length = len(window.text) - window.at
        room = codec.DOCUMENT_BYTES + _LONGEST_TOKEN - _least_size(window.text[window.at :])
        if room < 0 or length > _LONGEST_RECORD:
            raise InvalidInput(f"payload is {codec.over_the_limit()}.")
        window.read_more(min(length, room) + CHUNK)


def _least_size(text: str) -> int:
    """What is left of it once it is stored, with no white space and no needless escapes."""
    spared = sum(map(text.count, (" ", "\t", "\n", "\\/"))) + 5 * text.count("\\u")
    return len(text) - spared
