"""A child process's copy of a queue connects where its worker's does, however it was made."""

import pytest

from towpath import Queue

from tests.support import PATIENCE

SHAPES = {
    "a cached factory": """
@functools.cache
def get_queue():
    return Queue()
""",
    "an attribute beside another": """
class Services:
    audit = Queue()
    jobs = Queue()
get_queue = lambda: Services.jobs
""",
    "one of a list": """
queues = [Queue() for _ in range(2)]
get_queue = lambda: queues[1]
""",
}
HANDLER = """
def handler(job):
    get_queue().sync.enqueue("from the child")
"""
MAIN = """
import sys, shop
if __name__ == "__main__":
    queue = shop.get_queue()
    queue.configure(sys.argv[1])
    with open("shop.py", "r+") as file:  # as a deploy in place would
        source = file.read()
        file.seek(0)
        file.write("# edited\\n" + source)
    queue.register("t", shop.handler, executor="process")
    queue.sync.enqueue("t", max_attempts=1)
    queue.sync.start_worker()
    queue.sync.wait(queue.sync.get_jobs(type="t")[0].id, 60)
    queue.sync.stop_worker()
"""
SCRIPT = """
import subprocess, sys, towpath
queue = towpath.Queue()
queue.register("t", lambda job: subprocess.check_call([sys.executable, "shop.py"]))
if __name__ == "__main__":
    queue.sync.enqueue("from the script", delay=600)
"""


@pytest.mark.parametrize("shape", SHAPES)
def test_a_queue_with_no_name_follows_configure(shape, url, empty_url, processes, tmp_path):
    source = f"import functools\nfrom towpath import Queue\n{SHAPES[shape]}{HANDLER}"
    (tmp_path / "shop.py").write_text(source)
    (tmp_path / "main.py").write_text(MAIN)
    process = processes.start("main.py", url, cwd=tmp_path, env={"TOWPATH_DATABASE_URL": empty_url})
    assert process.wait(PATIENCE) == 0, process.output()
    with Queue(url) as queue:
        assert queue.sync.count_jobs(type="from the child") == 1


def test_the_app_run_as_a_script_follows_the_workers_flags(url, processes, tmp_path):
    (tmp_path / "shop.py").write_text(SCRIPT)
    flags = "--burst", "--database-url", url, "--schema", "tenant"
    with Queue(url, schema="tenant") as queue:
        queue.sync.enqueue("t")
        process = processes.start("-m", "towpath", "worker", "shop", *flags, cwd=tmp_path)
        assert process.wait(PATIENCE) == 0, process.output()
        assert queue.sync.count_jobs(type="from the script") == 1


TWO_FROM_A_FACTORY = """
import functools
from towpath import Queue
named = functools.cache(lambda name: Queue())
def get_queue():
    return [named("jobs"), named("audit")][0]
def handler(job):
    named("audit").sync.enqueue("from the child")
"""


def test_a_queue_that_could_be_either_of_two_is_refused(url, empty_url, processes, tmp_path):
    (tmp_path / "shop.py").write_text(TWO_FROM_A_FACTORY)
    (tmp_path / "main.py").write_text(MAIN)
    process = processes.start("main.py", url, cwd=tmp_path, env={"TOWPATH_DATABASE_URL": empty_url})
    assert process.wait(PATIENCE) == 0, process.output()
    with Queue(url) as queue:
        [job] = queue.sync.get_jobs()
        assert "cannot tell which of them" in job.last_error


def test_other_queues_do_not_follow_the_workers_flags(url, processes, tmp_path):
    """One is beside the worker's queue, and one is in another file of the same name."""
    (tmp_path / "shop.py").write_text(
        SCRIPT.replace("towpath.Queue()", "towpath.Queue(); beside = towpath.Queue()")
        + """    from audit.shop import queue as other
    for each in (beside, other):
        each.sync.enqueue("elsewhere", delay=600)
"""
    )
    (tmp_path / "audit").mkdir()
    (tmp_path / "audit/shop.py").write_text(SCRIPT)
    flags = "--burst", "--database-url", url, "--schema", "tenant"
    with Queue(url, schema="tenant") as tenant, Queue(url) as plain:
        tenant.sync.enqueue("t")
        process = processes.start("-m", "towpath", "worker", "shop:queue", *flags, cwd=tmp_path)
        assert process.wait(PATIENCE) == 0, process.output()
        assert plain.sync.count_jobs(type="elsewhere") == 2
