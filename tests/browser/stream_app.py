"""A web process that streams one job to a page, and a worker for that job."""

import asyncio
import sys

import uvicorn
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Route

from towpath import JobKey, Queue
from towpath.integrations.starlette import follow_response

PAGE = """<p id="text"></p><p id="status"></p><script>
let kept = [];
const source = window.source = new EventSource("/events");
const on = (kind, act) => source.addEventListener(kind, (event) => {
  act(JSON.parse(event.data));
  document.getElementById("text").textContent = kept.map((it) => it.value).join(" ");
});
on("output", (it) => kept.push(it));
on("restarted", ({ step }) => (kept = kept.filter((it) => it.step !== step)));
on("ended", ({ value }) => (document.getElementById("status").textContent = value.status));
</script>"""

queue = Queue(sys.argv[1])


@queue.register("write")
async def write(job):
    async def words():
        for word in ("one", "two"):
            await job.emit(word)
        if job.runs == 0:
            await job.emit("lost")
            await asyncio.Event().wait()

    await job.step("words", words)
    await job.emit(await job.wait_for("last"))


async def events(request):
    return await follow_response(request, queue, JobKey("write", "k"))


if sys.argv[2:]:
    app = Starlette(routes=[Route("/", lambda _: HTMLResponse(PAGE)), Route("/events", events)])
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), ws="none")
else:
    queue.sync.run_worker(lease_duration=1, recovery_interval=0.1)
