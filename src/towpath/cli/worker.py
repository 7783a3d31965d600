"""The commands that run until they are stopped: worker and scheduler.

Another program can run either on a Queue of its own: `worker.main(arguments, obj=queue)`.
With --processes or --reload, that program's whole command line is run again for each worker.
"""

import contextlib
import sys
from typing import TYPE_CHECKING, Any, cast

import click

import towpath
from towpath.cli.command import Command
from towpath.cli.database import Callback, database_options, find_queue
from towpath.cli.values import DURATION, given

if TYPE_CHECKING:
    from towpath.model.policy import WorkerOptions


def log_options(command: Callback) -> Callback:
    levels = click.Choice(["debug", "info", "warning", "error"], case_sensitive=False)
    level = click.option("--log-level", type=levels, help="Default: info.")
    format = click.option(
        "--log-format", type=click.Choice(["text", "json"]), help="Default: text."
    )
    return level(format(command))


_recovery_interval = click.option(
    "--recovery-interval", type=DURATION, help="Between looks for abandoned jobs. Default: 5s."
)


@click.command(cls=Command)
@click.argument("app", required=False)
@click.option(
    "-q",
    "--queue",
    "--queues",
    "queues",
    multiple=True,
    metavar="NAME",
    help="A queue to serve. Repeat it, or separate names with commas. Default: all.",
)
@click.option("-c", "--concurrency", type=int, help="Jobs at once in each process. Default: 1.")
@click.option("--global-concurrency", type=int, help="Jobs at once in each queue, on all workers.")
@click.option("--processes", type=click.IntRange(1, 1024), help="Supervise this many workers.")
@click.option("--burst", is_flag=True, help="Exit when nothing is left to do.")
@click.option("--reload", is_flag=True, help="Restart when the code changes, for development.")
@click.option(
    "--shutdown-timeout", type=DURATION, help="Hand jobs back after draining for this long."
)
@click.option("--polling-interval", type=DURATION, help="Default: 1s.")
@click.option("--lease-duration", type=DURATION, help="Default: 30s.")
@click.option("--heartbeat-interval", type=DURATION, help="Default: a third of the lease.")
@_recovery_interval
@click.option(
    "--max-jobs-per-child", type=int, help='Before a child of executor="process" is replaced.'
)
@click.option("--max-child-memory-mb", type=int, help="Replace such a child past this size.")
@log_options
@click.option(
    "--probe-port",
    type=click.IntRange(1, 65535),
    help="Serve /livez and /readyz here. Each further process takes the next port.",
)
@click.option("--probe-host", default="127.0.0.1", metavar="HOST", help="Default: 127.0.0.1.")
@click.option("--metrics", is_flag=True, help="Serve Prometheus /metrics on the probe port too.")
@database_options
def worker(
    app: str | None,
    database_url: str | None,
    schema: str | None,
    processes: int | None,
    reload: bool,
    shutdown_timeout: float | None,
    log_level: str | None,
    log_format: str | None,
    probe_port: int | None,
    probe_host: str,
    metrics: bool,
    **flags: Any,
) -> None:
    """Run jobs with the handlers of APP.

    APP names a Queue: app:queue, or path/to/app.py:queue. SIGTERM or Ctrl-C waits for running
    jobs, and a second one hands them back.
    """
    from towpath.cli import logs, process
    from towpath.model import checks
    from towpath.worker.supervisor import Supervision, Supervisor

    if app is None and click.get_current_context().find_object(towpath.Queue) is None:
        raise click.UsageError("Name the Queue that has your handlers, as in app:queue.")
    options = _worker_options(flags)
    if shutdown_timeout is not None:
        checks.duration("--shutdown-timeout", shutdown_timeout)
    if probe_port is None and given(metrics=metrics, probe_host=probe_host):
        raise click.UsageError("--metrics and --probe-host need --probe-port.")
    if probe_port and probe_port + (processes or 1) > 65536:
        raise click.UsageError(f"--probe-port {probe_port} leaves no port for the last process.")

    supervision = Supervision.inherit()
    if supervision is None and (processes or reload):
        from towpath.cli.app import source_folders
        from towpath.worker.reload import run_reloading

        logs.configure(log_level, log_format)
        command = [sys.executable, *sys.orig_argv[1:]]
        supervisor = Supervisor(command, processes or 1, flags["burst"], shutdown_timeout)
        sys.exit(run_reloading(supervisor, source_folders(app)) if reload else supervisor.run())

    logs.show_warnings()
    queue = find_queue(app, database_url, schema)
    if database_url or schema:
        process.pass_on_flags(queue, database_url, schema)
    logs.configure(log_level, log_format)
    with contextlib.ExitStack() as stack:
        if probe_port:
            from towpath.integrations import probes

            port = probe_port + (supervision.number if supervision else 0)
            stack.enter_context(probes.serve(queue, host=probe_host, port=port, metrics=metrics))
        process.run_worker(queue, options, shutdown_timeout, supervision)


def _worker_options(flags: dict[str, Any]) -> "WorkerOptions":
    from towpath.model.policy import WorkerSettings

    options = cast("WorkerOptions", given(**flags))
    if flags["queues"]:
        options["queues"] = [name.strip() for names in flags["queues"] for name in names.split(",")]
    elif flags["global_concurrency"] is not None:
        raise click.UsageError("--global-concurrency is stored with a queue: name it with --queue.")
    WorkerSettings.check(options)
    return options


@click.command(cls=Command)
@click.argument("app", required=False)
@_recovery_interval
@log_options
@database_options
def scheduler(
    app: str | None,
    database_url: str | None,
    schema: str | None,
    log_level: str | None,
    log_format: str | None,
    **options: Any,
) -> None:
    """Recover jobs, fire schedules and prune, but run no jobs.

    Every worker does the same, so this is optional. With APP, as in app:queue, it takes that
    Queue's database, retention and schedules. Without APP it prunes only by the retention that
    workers have stored.
    """
    from towpath.cli import logs, process

    logs.show_warnings()
    with find_queue(app, database_url, schema) as queue:
        logs.configure(log_level, log_format)
        process.run_scheduler(towpath.Scheduler(queue, **given(**options)))
