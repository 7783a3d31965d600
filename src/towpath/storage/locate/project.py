"""The project that a Queue belongs to. Its `.env` and its embedded data are found from there, so a
script that cron starts in another folder still uses the same database.
"""

import os
import stat
import sysconfig
from dataclasses import dataclass
from pathlib import Path

_ROOT_MARKS = (".git", "pyproject.toml", "setup.py", "setup.cfg", "requirements.txt", "manage.py")


@dataclass(frozen=True)
class Project:
    folders: tuple[Path, ...]  # where `.env` may be, nearest first
    root: Path

    @classmethod
    def of(cls, file: str | None) -> "Project":
        """`file` has made the Queue. With none, or an installed one, it starts from here."""
        path = Path(os.path.realpath(file)) if file else None
        start = Path.cwd() if path is None or _is_installed(path) else path.parent
        folders = [start]
        for parent in start.parents:
            if (folders[-1] / ".git").exists() or not _may_hold_project(parent, start):
                break
            folders.append(parent)
        marked = (f for f in folders if any(os.path.exists(f / mark) for mark in _ROOT_MARKS))
        packages = (f for f in folders if not os.path.exists(f / "__init__.py"))
        return cls(tuple(folders), next(marked, None) or next(packages, start))


def _is_installed(file: Path) -> bool:
    return (
        not file.is_file()
        or bool({"site-packages", "dist-packages"}.intersection(file.parts))
        or file.is_relative_to(sysconfig.get_path("stdlib"))
    )


def _may_hold_project(folder: Path, start: Path) -> bool:
    """Not a home, which holds many, and not a folder where somebody else could leave a file."""
    found = folder.stat()
    return (
        folder not in (folder.parent, Path(os.path.expanduser("~")))
        and not found.st_mode & stat.S_IWOTH
        and found.st_uid == start.stat().st_uid
    )
