"""How documents and error texts look once a cipher has sealed them."""

import base64
import re
from hashlib import md5
from typing import Protocol

# A sealed document is a JSON string, so that it fits any column. It begins with an escape that no
# encoder writes, so that no value of an application's can be taken for one.
MARK = '"\\u0073ealed'
UNOPENED = f'{MARK}"'  # what stands for one that this process cannot open; it reads as "sealed"
NOTICE = ": sealed"  # follows an error's class, in place of its message
TOKEN = (
    r":([\w=-]*)(?:~\w*)?"  # the pattern of what follows the mark: the token, and a cursor's tag
)

_CLASS = re.compile(r"[\w.]+(?=[:\n]|$)")


class Cipher(Protocol):
    def encrypt(self, data: bytes, /) -> bytes: ...

    def decrypt(self, token: bytes, /) -> bytes: ...


def seal(cipher: Cipher, text: str) -> str:
    return f'{MARK}:{base64.urlsafe_b64encode(cipher.encrypt(text.encode())).decode()}"'


def tagged(cursor: str, tag: str) -> str:
    """For `seal_cursor`. Equal cursors get equal tags, by which the database knows that the second
    is no progress; see _cursor_mark in sql/work/fenced.sql.
    """
    return f"{cursor}\x1f{tag}"


def tag_of(stored: str) -> str:
    return stored[:-1].partition("~")[2] or md5(stored.encode(), usedforsecurity=False).hexdigest()


def seal_cursor(cipher: Cipher, cursor: str) -> str:
    text, _, tag = cursor.partition("\x1f")
    return f'{seal(cipher, text)[:-1]}~{tag}"' if tag else seal(cipher, text)


def seal_error(cipher: Cipher, error: str) -> str:
    """Its class stays readable, for the DLQ's groups and its filter."""
    kind = found[0] if (found := _CLASS.match(error)) else ""
    return error if kind == error else f"{kind}{NOTICE}\n{seal(cipher, error[len(kind) :])}"


def unseal(cipher: Cipher | None, token: bytes) -> str | None:
    """None if it cannot be opened, for whatever reason."""
    try:
        return cipher.decrypt(base64.urlsafe_b64decode(token)).decode() if cipher else None
    except Exception:
        return None


def is_unopened(text: str | None) -> bool:
    """Of a document, or of an event's, which is the last item of a list."""
    return text is not None and text.endswith((UNOPENED, f",{UNOPENED}]"))
