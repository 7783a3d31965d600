"""Handlers that a child process can import."""

import contextvars

from towpath import Quota, Rate, current_batch

LLM = Quota("llm", requests=Rate(2, per=3600), tokens=Rate(100, per=3600))


async def ask(job):
    async with job.spend(LLM, requests=1, tokens=50) as spending:
        spending.settle(tokens=job.payload, cents=0.1)


def plain_ask(job):
    def call():
        with job.sync.spend(LLM, requests=1, tokens=50) as spending:
            spending.settle(tokens=job.payload, cents=0.1)

    job.sync.step("ask", call)


QUICK = Quota("quick", calls=Rate(10, per=0.1))


async def many_calls(job):
    for _ in range(job.payload):
        async with job.spend(QUICK, calls=1):
            pass


def plain_many_calls(job):
    for _ in range(job.payload):
        with job.sync.spend(QUICK, calls=1):
            pass


tenant = contextvars.ContextVar("tenant", default=None)


def as_tenant(job):
    token = tenant.set(job.payload[0])
    yield
    tenant.reset(token)


async def as_tenant_async(job):
    tenant.set(job.payload[0])
    yield


def whose(items: list[str]) -> list[list[str | None]]:
    return [[tenant.get(), current_batch().key]] * len(items)


async def whose_async(items: list[str]) -> list[list[str | None]]:
    return whose(items)
