import pytest

from tests.support import until
from tests.waits.work import Work


@pytest.fixture
def work():
    return Work()


@pytest.fixture
def waits(queue):
    """Until the job waits for something whose description has these words."""

    async def waits(added, words=""):
        async def look():
            job = await queue.get_job(added.id)
            assert job.ended_at is None, job.last_error
            return job if job.waiting_for is not None and words in job.waiting_for else None

        return await until(look)

    return waits
