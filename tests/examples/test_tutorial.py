"""The tutorial, followed from top to bottom in an empty folder, as a reader would."""

import os
import re
import subprocess

from tests.support import PATIENCE, ROOT

BLOCK = re.compile(r"^```(python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def test_each_command_prints_what_the_page_says(url, server_url, tmp_path):
    env = os.environ | {"TOWPATH_DATABASE_URL": url, "TOWPATH_TEST_DATABASE_URL": server_url}
    job_id, printed = "", ""
    for kind, body in BLOCK.findall((ROOT / "docs/tutorial.md").read_text()):
        if kind == "python":
            with (tmp_path / body.split()[1]).open("a") as file:  # its first line names the file
                file.write(body)
            continue
        for step in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
            command, *expected = step.splitlines()
            output = subprocess.check_output(
                ["sh", "-c", command.replace("ID", job_id)],
                cwd=tmp_path,
                env=env,
                text=True,
                timeout=PATIENCE,
            )
            printed += output
            if command.startswith("towpath enqueue"):
                job_id = re.search(r"\d+", output)[0]
            for line in expected:
                parts = line.replace("ID", job_id).split("...")
                assert re.search(".*".join(re.escape(part.strip()) for part in parts), output)
    assert printed.count("Charging") == 1
