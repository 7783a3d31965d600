"""Reading a database's URL from a `.env` file."""

import io
import json
import os
import re
from pathlib import Path

from towpath.errors import ConfigurationError


def value_in(path: Path, name: str) -> str | None:
    """As the application's own loader would give it: the shell wins for a variable inside it."""
    if (text := _read(path)) is None:
        return None

    from dotenv.parser import parse_stream
    from dotenv.variables import Variable, parse_variables

    # Not dotenv_values, which would warn about other programs' lines.
    given = [(each.key, each.value) for each in parse_stream(io.StringIO(text)) if each.key]
    # A line that was meant to set it must not lead quietly to another database.
    meant = re.compile(rf"[^\w#]*((?i:export|set|env)\W+)?{name}\b")
    written = text.replace("\0", "").splitlines()  # PowerShell's >> appends in UTF-16
    lines = [n for n, line in enumerate(written, 1) if meant.match(line)]
    if len(lines) > sum(key == name for key, _ in given):
        raise ConfigurationError(
            f"{name} in {shown(path)} (line {' or '.join(map(str, lines))}) cannot be read. Write "
            f"it as {name}=postgresql://..., close every quote on that line and before it, and "
            "save the file as UTF-8."
        )
    values: dict[str, str | None] = {}
    for key, value in given:
        known, parts = {**values, **os.environ}, list(parse_variables(value or ""))
        for part in parts if key == name else ():
            if isinstance(part, Variable) and part.default is None and part.name not in known:
                raise ConfigurationError(
                    f"{name} in {shown(path)} uses ${{{part.name}}}, which is not set. Set it on "
                    "an earlier line, or in the shell."
                )
        values[key] = "".join(part.resolve(known) for part in parts)
    return values.get(name)


def shown(path: Path) -> str:
    return ".env" if path.parent == Path.cwd() else str(path)


def _read(path: Path) -> str | None:
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except (FileNotFoundError, IsADirectoryError):  # Some call their virtual environment .env.
        return None
    except UnicodeError:
        message = f"{shown(path)} is not valid UTF-8 or UTF-16. Save it as UTF-8."
        raise ConfigurationError(message) from None
    except OSError as error:
        # A service manager has read such a file for us, if the environment names a database.
        if isinstance(error, PermissionError) and "DATABASE_URL" in os.environ:
            return None
        raise ConfigurationError(
            f"Cannot read {shown(path)}: {error.strerror}. Correct that, or set "
            "TOWPATH_DATABASE_URL."
        ) from None
