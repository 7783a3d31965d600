"""A MkDocs hook. The pages link to files of the repository that the site does not have."""

import posixpath
import re
from typing import Any


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def name_the_file(link: re.Match[str]) -> str:
        text, target = link.groups()
        path = posixpath.normpath(f"docs/{page.file.src_uri}/../{target}")
        if path.startswith("docs/"):
            return link[0]
        return f"`{path}`" if text == path else f"{text} (`{path}`)"

    return re.sub(r"\[([^][]+)\]\((\.\./[^)]+)\)", name_the_file, markdown)
