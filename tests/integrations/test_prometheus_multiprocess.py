"""The recipe of docs/guides/observability.md, with workers and a site in separate processes."""

import gc
import re
import weakref

from prometheus_client import CollectorRegistry

from towpath.api.core import core_of
from towpath.integrations.prometheus import instrument

from tests.support import PATIENCE, ROOT

APP = """
from towpath import Queue
from towpath.integrations import prometheus

queue = Queue()
queue.register("greet", lambda job: None)
prometheus.instrument(queue)
queue.sync.enqueue("greet")
queue.sync.run_worker(burst=True)
"""


def test_a_scrape_has_the_gauges_and_the_runs_of_every_process_once(url, processes, tmp_path):
    page = (ROOT / "docs/guides/observability.md").read_text()
    [recipe] = (b for b in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "MultiPro" in b)
    env = {"TOWPATH_DATABASE_URL": url, "PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}
    assert processes.start("-c", APP, env=env).wait(PATIENCE) == 0
    site = processes.start("-c", f"{APP}\n{recipe}\nscrape()\nprint(scrape().decode())", env=env)
    assert site.wait(PATIENCE) == 0
    lines = site.output().splitlines()
    assert 'towpath_jobs{queue="default",status="pending"} 0.0' in lines
    completed = [line for line in lines if re.match('towpath_runs_total.*"completed"', line)]
    assert [line.split()[-1] for line in completed] == ["2.0"]


def test_a_registry_for_each_scrape_leaves_nothing_behind(queue):
    instrument(queue, registry=CollectorRegistry())
    scraped = [weakref.ref(instrument(queue, registry=CollectorRegistry())) for _ in range(10)]
    gc.collect()
    assert [each() for each in scraped] == [None] * 10
    assert len(core_of(queue).registry.observers) == 1
