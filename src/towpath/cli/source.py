"""A window that moves over a file's text, so that the whole is never in memory."""

import codecs
import contextlib
import io
import json
import re
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from towpath.errors import InvalidInput
from towpath.model.options import BATCH_BYTES

CHUNK = 256 * 1024
_SPACE = re.compile(r"[ \t\n\ufeff]*")  # files that were joined keep their byte order marks
_FORMATS = {  # by how they begin
    b"\x1f\x8b": "compressed with gzip",
    b"BZh": "compressed with bzip2",
    b"\xfd7zXZ": "compressed with xz",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"PK\x03\x04": "a ZIP archive or a spreadsheet",
    b"\xd0\xcf\x11\xe0": "a spreadsheet",
    b"PAR1": "a Parquet file",
}


@contextlib.contextmanager
def spooled(file: BinaryIO, name: str) -> Iterator[TextIO]:
    """The text in a temporary file, which unlike a pipe can be read twice and cannot change."""
    data = file.read(CHUNK)
    if format := next((each for start, each in _FORMATS.items() if data.startswith(start)), None):
        raise InvalidInput(f"{name} is {format}. Give JSON Lines or a JSON array, as plain text.")
    decoder = io.IncrementalNewlineDecoder(
        codecs.getincrementaldecoder(json.detect_encoding(data))(), translate=True
    )
    with tempfile.TemporaryFile("w+", encoding="utf-8", newline="\n") as spool:
        size = 0
        try:
            while data:
                if (size := size + len(data)) > BATCH_BYTES:
                    raise InvalidInput(f"{name} is over the limit of 256 MiB. Split it.")
                spool.write(decoder.decode(data))
                data = file.read(CHUNK)
            spool.write(decoder.decode(b"", final=True))
        except UnicodeError:
            raise InvalidInput(f"{name} is not valid UTF-8 or UTF-16. Save it as UTF-8.") from None
        yield spool


class Window:
    """`text[at:]` is what comes next. Reading more drops all before it."""

    def __init__(self, file: TextIO) -> None:
        file.seek(0)
        self._file = file
        self.text = ""
        self.at = 0
        self.line = 1  # that `at` is on
        self.is_last = False
        self._column = 0  # of the start of `text`

    def read_more(self, size: int = CHUNK) -> None:
        more = self._file.read(size)
        self.is_last = len(more) < size
        self._column = self.place(self.at)[1] - 1
        self.text, self.at = self.text[self.at :] + more, 0

    def move_to(self, at: int) -> None:
        self.line += self.text.count("\n", self.at, at)
        self.at = at

    def place(self, at: int) -> tuple[int, int]:
        """The line and the column of a character that is still to come."""
        start = self.text.rfind("\n", 0, at)
        column = at - start + (self._column if start < 0 else 0)
        return self.line + self.text.count("\n", self.at, at), column

    def peek(self) -> str:
        """Skips white space, and gives the next character, or "" at the end."""
        while True:
            space = _SPACE.match(self.text, self.at)
            assert space
            self.move_to(space.end())
            if self.at < len(self.text) or self.is_last:
                return self.text[self.at : self.at + 1]
            self.read_more()

    def take(self, mark: str) -> bool:
        if found := self.peek() == mark:
            self.at += 1
        return found

    def skip_line(self) -> str:
        """Gives the line's last character that is no white space."""
        last = ""
        while True:
            end = self.text.find("\n", self.at)
            rest = self.text[self.at : end if end >= 0 else None]
            last = rest.rstrip()[-1:] or last
            self.at += len(rest)
            if end >= 0 or self.is_last:
                return last
            self.read_more()
