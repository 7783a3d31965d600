"""Where a project's embedded data lives."""

import hashlib
import os
import re
from pathlib import Path

from towpath.embedded import keeper
from towpath.errors import ConfigurationError

_OWNER = "project"  # a file that names the project whose data this is


def directory_of(project: Path) -> Path:
    """TOWPATH_DATA_DIR, or the project's own folder. Data that no project has claimed was made for
    a working directory, and is this project's if it has none and that is where it runs.
    """
    chosen = os.environ.get("TOWPATH_DATA_DIR")
    if chosen is not None:
        if not chosen.strip():
            raise ConfigurationError(
                "TOWPATH_DATA_DIR is set but empty. Name a folder or unset it."
            )
        return Path(os.path.abspath(os.path.expanduser(chosen)))
    own, here = _folder_for(project), _folder_for(Path.cwd())
    is_adopted = not has_data(own) and has_data(here) and not (here / _OWNER).exists()
    return here if is_adopted else own


def claim(directory: Path, project: Path) -> None:
    """Makes it the one that `directory_of` gives from anywhere."""
    if "TOWPATH_DATA_DIR" not in os.environ and not (directory / _OWNER).exists():
        if not os.path.lexists(own := _folder_for(project)):
            own.symlink_to(directory)
        (directory / _OWNER).write_bytes(bytes(project))


def has_data(directory: Path) -> bool:
    return os.path.exists(directory / keeper.DATA)


def _folder_for(project: Path) -> Path:
    shared = os.environ.get("XDG_DATA_HOME", "")
    if os.geteuid() == 0:
        shared = "/var/lib"  # The server's user cannot enter root's home.
    elif not os.path.isabs(shared):
        shared = os.path.expanduser("~/.local/share")
    name = re.sub(r"[^A-Za-z0-9_.]+", "-", project.name)[:40].strip("-.") or "project"
    return Path(shared, "towpath", f"{name}-{hashlib.sha256(bytes(project)).hexdigest()[:12]}")
