"""A metered provider on loopback, with uneven delays, called by three workers from three queues."""

import collections
import random
import sys
import threading
import time
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from towpath import NewJob, Queue, Quota, Rate

from tests.faults.fleet import kill, says
from tests.support import until_sync

WINDOW = 20
LIMITS = {"requests": 180, "tokens": 30_000}
QUOTA = Quota("llm", **{unit: Rate(most, WINDOW) for unit, most in LIMITS.items()})


class Provider(ThreadingHTTPServer):
    """Enforces both limits over a sliding window."""

    request_queue_size = 200

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Call)
        self.served, self.refused = [], 0
        self._window, self._lock = collections.deque(), threading.Lock()

    def admit(self, tokens):
        with self._lock:
            now = time.monotonic()
            while self._window and self._window[0][0] <= now - WINDOW:
                self._window.popleft()
            used = sum(tokens for _, tokens in self._window)
            if len(self._window) >= LIMITS["requests"] or used + tokens > LIMITS["tokens"]:
                self.refused += 1
                return False
            self._window.append((now, tokens))
            self.served.append((now, tokens))
            return True


class _Call(BaseHTTPRequestHandler):
    def do_GET(self):
        time.sleep(random.choice([0, 0, 0.02, 0.15, 0.4]))  # on its way in
        self.send_response(200 if self.server.admit(int(self.path[1:])) else 429)
        self.end_headers()

    def log_message(self, *arguments):
        pass


def work(url, port):
    queue = Queue(url, retry=0)
    web = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    @queue.register("ask")
    def ask(job):
        with job.sync.spend(QUOTA, requests=1, tokens=job.payload * 3 // 2) as spending:
            web.open(f"http://127.0.0.1:{port}/{job.payload}").close()
            spending.settle(tokens=job.payload)

    queue.sync.start_worker(concurrency=12, lease_duration=3, recovery_interval=0.25)
    print("working", flush=True)
    time.sleep(120)


def test_it_sends_no_429_and_nine_tenths_of_the_quota_is_used(queue, url, processes):
    sizes = random.Random(1).choices([40, 300, 900], [6, 3, 1], k=600)
    with Provider() as provider:
        threading.Thread(target=provider.serve_forever, daemon=True).start()
        workers = [processes.start("-m", __name__, url, provider.server_port) for _ in range(3)]
        for worker in workers:
            says(worker, "working")
        queue.sync.enqueue_many(NewJob("ask", n, queue="abc"[at % 3]) for at, n in enumerate(sizes))
        until_sync(lambda: len(provider.served) > 40)
        kill(workers[0])
        # From one burst to the third, so that the first does not flatter it.
        over_at = provider.served[0][0] + 1.9 * WINDOW
        until_sync(lambda: provider.served[-1][0] > over_at, timeout=90)
        span = min(at for at, _ in provider.served if at > over_at) - provider.served[0][0]
        for worker in workers[1:]:
            kill(worker)
        provider.shutdown()

    assert provider.refused == 0
    tokens = sum(tokens for at, tokens in provider.served if at < over_at)
    used = tokens / (LIMITS["tokens"] * span / WINDOW)
    print(f"{used:.1%} of the tokens were used")
    assert used >= 0.9
    assert queue.sync.stats().dlq == 0


if __name__ == "__main__":
    work(*sys.argv[1:])
