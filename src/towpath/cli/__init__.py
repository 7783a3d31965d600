"""The `towpath` command.

`--help` and shell completion load every module here, so each leaves the queue, psycopg and rich
unimported. A command is given an `Operator`, which has all that it needs.
"""

import click

from towpath.admin.actions import ACTIONS
from towpath.admin.views import VIEWS
from towpath.cli import changes, dlq, enqueue, family, generic, jobs, setup, stats, worker
from towpath.cli.command import Group


@click.group(cls=Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="towpath", message="towpath %(version)s")
def main() -> None:
    """A job queue on plain PostgreSQL. To see it work, run `towpath demo`."""


main.add_to_section("Run", worker.worker, worker.scheduler, setup.dashboard, setup.demo)
main.add_to_section("Look", stats.stats, setup.doctor, jobs.jobs, jobs.job, jobs.count, dlq.dlq)
main.add_to_section("Look", *map(generic.listing_command, VIEWS))
main.add_to_section(
    "Change jobs",
    enqueue.enqueue,
    changes.cancel,
    changes.update,
    changes.run_now,
    changes.replay,
    changes.rerun,
    changes.purge,
    changes.erase,
    family.send_event,
)
for action in ACTIONS:
    main.add_to_section(action.section, generic.action_command(action))
main.add_to_section("Set up", setup.migrate, setup.reseal, setup.completion)
