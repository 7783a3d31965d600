"""A multi-tenant document service. README.md says how to run it.

It has no table of its own: towpath holds the order, its live output, its steps and its cost.
"""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

from cryptography.fernet import Fernet
from fastapi import Body, FastAPI, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse

from towpath import (
    Fatal,
    InvalidInput,
    JobKey,
    JobNotFound,
    Ordering,
    Queue,
    Quota,
    QuotaExhausted,
    Rate,
    Step,
    WrongStatus,
    current_job,
)
from towpath.integrations.starlette import follow_response

queue = Queue(cipher=Fernet(os.environ["DOCUMENTS_KEY"]))
model = Quota("model", requests=Rate(20, per=1))
SLOTS = {"acme": 6, "globex": 2}  # which are also their shares of the model


def budget_of(tenant: str) -> Quota:
    return Quota(f"budget:{tenant}", max_wait=0, pages=Rate(50, per=30 * 86_400))


async def charge(order: str) -> str:
    print(f"charged {order}", flush=True)
    return f"receipt for {order}"


@queue.task(name="refund")
async def refund(receipt: str) -> None:
    print(f"refunded the {receipt}", flush=True)


async def summarise(page: str) -> str:
    """Plays a model that streams its answer."""
    words = page.split()[:5]
    for word in words:
        await asyncio.sleep(0.02)
        await current_job().emit(word)
    return " ".join(words)


@queue.task(
    name="process",
    dedup=lambda tenant, order: f"{tenant}:{order}",
    ordering=lambda tenant: Ordering(f"tenant:{tenant}", SLOTS[tenant], strict=False),
    headers=lambda tenant: {"tenant": tenant},
)
async def process(tenant: str, order: str, pages: list[str]) -> list[str]:
    job, summaries = current_job(), []
    await job.step(Step("charge", undo=refund), charge, f"{tenant}:{order}")
    for number, page in enumerate(pages, 1):
        try:
            async with job.spend([model, budget_of(tenant)], requests=1, pages=1):
                summaries.append(await job.step(f"page {number}", summarise, page))
        except QuotaExhausted:
            raise Fatal("This month's budget is spent.") from None
        await job.progress(f"{number} of {len(pages)} pages")
    if not await job.wait_for("approval", timeout=3 * 86_400, type=bool):
        raise Fatal("It was turned down.")
    return summaries


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with queue:
        await queue.start_worker(concurrency=10)
        yield


app = FastAPI(lifespan=lifespan)


def job_of(tenant: str, order: str) -> JobKey:
    """A real service takes the tenant from its sign-in, and not from the address."""
    if tenant not in SLOTS:
        raise HTTPException(404, "There is no such tenant.")
    return process.key(f"{tenant}:{order}")


@app.exception_handler(JobNotFound)
@app.exception_handler(WrongStatus)
@app.exception_handler(InvalidInput)
async def refused(request: Request, error: Exception) -> Response:
    return JSONResponse({"detail": str(error)}, 404 if isinstance(error, JobNotFound) else 409)


@app.get("/")
async def page() -> Response:
    return FileResponse(Path(__file__).with_name("index.html"))


@app.post("/{tenant}/{order}")
async def upload(tenant: str, order: str, request: Request) -> int:
    job_of(tenant, order)
    text = (await request.body()).decode("utf-8-sig", errors="replace")
    return (await process.enqueue(tenant, order, text.replace("\r\n", "\n").split("\n\n"))).id


@app.get("/{tenant}/{order}/events")
async def events(tenant: str, order: str, request: Request) -> Response:
    return await follow_response(request, queue, job_of(tenant, order))


@app.post("/{tenant}/{order}/approval")
async def approve(tenant: str, order: str, approved: Annotated[bool, Body()]) -> bool:
    return await queue.send_event(job_of(tenant, order), "approval", approved)


@app.post("/{tenant}/{order}/rerun")
async def rerun(tenant: str, order: str, from_step: str | None = None) -> int:
    return (await queue.rerun(job_of(tenant, order), from_step)).id


@app.delete("/{tenant}")
async def erase(tenant: str) -> int:
    return await queue.erase(headers={"tenant": tenant})
