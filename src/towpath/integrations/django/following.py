"""Server-sent events from a view, under WSGI or ASGI."""

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse

from towpath.api.queue import Queue
from towpath.integrations import sse
from towpath.model.keys import JobRef
from towpath.runtime.blocking import run_blocking

__all__ = ["afollow_response", "follow_response"]


async def afollow_response(request: HttpRequest, queue: Queue, job: JobRef) -> HttpResponseBase:
    """Streams a job's updates to a browser's EventSource. Check first that its user may read it."""
    stream = await sse.open_stream(queue, job, request.headers.get("Last-Event-ID"))
    if stream.status != 200:
        return HttpResponse(status=stream.status)
    # Django reads the whole of the other kind of iterator before it sends any.
    chunks = stream.chunks() if isinstance(request, ASGIRequest) else stream.blocking_chunks()
    return StreamingHttpResponse(chunks, headers=sse.HEADERS)


def follow_response(request: HttpRequest, queue: Queue, job: JobRef) -> HttpResponseBase:
    """The same for a plain view."""
    return run_blocking(afollow_response(request, queue, job))
