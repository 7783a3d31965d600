"""For Starlette and FastAPI."""

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from towpath.api.queue import Queue
from towpath.integrations import sse
from towpath.model.keys import JobRef

__all__ = ["follow_response"]


async def follow_response(request: Request, queue: Queue, job: JobRef) -> Response:
    """Streams a job's updates to a browser's EventSource. Check first that its user may read it."""
    stream = await sse.open_stream(queue, job, request.headers.get("Last-Event-ID"))
    if stream.status != 200:
        return Response(status_code=stream.status)
    return StreamingResponse(stream.chunks(), headers=sse.HEADERS)
