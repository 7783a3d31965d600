"""Enqueueing a file of any size: all of it is checked, and then stored in one transaction."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, Any, BinaryIO

import click
import msgspec
from rich.progress import Progress

from towpath.admin.database import in_one_transaction
from towpath.api.queue import Queue
from towpath.cli import output, text
from towpath.cli.payloads import PayloadFile
from towpath.cli.source import CHUNK, spooled
from towpath.errors import InvalidInput
from towpath.model import words
from towpath.model.options import NewJob

_BATCH_JOBS = 5000
_BATCH_BYTES = 1024 * 1024


def enqueue_file(
    client: Queue,
    file: BinaryIO,
    model: NewJob,
    check: Callable[[Any], object],
    as_json: bool,
) -> None:
    name = text.escape(str(getattr(file, "name", "<stdin>")))
    hidden = not sys.stderr.isatty()
    progress = Progress(console=output.console(stderr=True), transient=True, disable=hidden)
    # The ids mean nothing before the commit, so they wait on disk.
    with tempfile.TemporaryFile() as results:
        with progress, spooled(file, name) as spool:
            step = progress.add_task("Checking", total=None)
            count = sum(1 for _ in PayloadFile(spool, name, check))
            progress.update(step, description=f"Storing {words.counted(count, 'job')}", total=count)
            batches = _batches(PayloadFile(spool, name), model)
            created = _store(
                client, batches, results if as_json else None, lambda n: progress.advance(step, n)
            )
        if as_json:
            results.seek(1)  # past the first comma
            click.echo("[", nl=False)
            while chunk := results.read(CHUNK):
                click.echo(chunk.decode(), nl=False)
            click.echo("]")
            return
    line = f"Enqueued {words.counted(created, 'job')}."
    if duplicates := count - created:
        line += f" Left out {words.counted(duplicates, 'duplicate')}."
    output.say(line)


def _batches(payloads: PayloadFile, model: NewJob) -> Iterator[list[NewJob]]:
    options = {key: value for key, value in vars(model).items() if key not in ("type", "payload")}
    batch: list[NewJob] = []
    size = 0
    for payload in payloads:
        batch.append(NewJob(model.type, payload, **options))
        if len(batch) == _BATCH_JOBS or (size := size + payloads.size) > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _store(
    client: Queue,
    batches: Iterator[list[NewJob]],
    results: IO[bytes] | None,
    advance: Callable[[int], object],
) -> int:
    """Returns how many jobs were created."""
    created, done, committing = 0, 0, False
    try:
        with in_one_transaction(client) as connection:
            for batch in batches:
                try:
                    added = client.sync.enqueue_many(batch, connection=connection)
                except InvalidInput as error:
                    if not done:
                        raise
                    raise InvalidInput(f"{error} Count from record {done + 1:,}.") from None
                created += sum(each.created for each in added)
                done += len(batch)
                if results:
                    results.write(b"," + msgspec.json.encode(added)[1:-1])
                advance(len(batch))
            committing = True
    except KeyboardInterrupt:
        raise click.ClickException(
            "Interrupted while the jobs were being committed: either all of them are enqueued or "
            "none. Look at `towpath jobs` before you try again."
            if committing
            else "Interrupted. Nothing was enqueued."
        ) from None
    return created
