"""Runs jobs through kills, freezes, partitions, dropped connections and database restarts or
failovers, on a PostgreSQL of its own, and checks every one against a ledger. On any breach it
keeps the ledgers, and exits with 1.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

from tests.soak import patroni
from tests.soak.chaos import DECK
from tests.soak.network import namespaces
from tests.soak.soak import soak

_STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_KINDS = sorted({kind for kind, _ in DECK})


def parse():
    parser = argparse.ArgumentParser(prog="scripts/soak", description=__doc__)

    def add(name, kind, least, most, default, help):
        def number(text):
            if not least <= (value := kind(text)) <= most:
                raise argparse.ArgumentTypeError(f"must be from {least} to {most:,}, not {text}")
            return value

        shown = "" if default is None else f" (default: {default})"
        parser.add_argument(name, type=number, default=default, metavar="N", help=help + shown)

    add("--jobs", int, 100, 10**8, 30_000, "how many jobs to have acknowledged")
    add("--seed", int, 0, 2**32, None, "decides the jobs and the faults (default: at random)")
    add("--workers", int, 2, 32, 4, "worker processes")
    add("--producers", int, 1, 16, 2, "producer processes")
    add("--fault-every", float, 1, 600, 4, "seconds between faults, on average")
    add("--time-limit", float, 1, 10**6, None, "seconds until it gives up (default: by --jobs)")
    add("--plain", int, 0, 99, 0, "the percentage of jobs that are plain, and so cheap")
    parser.add_argument(
        "--faults",
        nargs="+",
        choices=_KINDS,
        metavar="KIND",
        help=f"deal only these, failovers apart: {', '.join(_KINDS)}",
    )
    parser.add_argument(
        "--cluster", action="store_true", help="use three nodes under Patroni and etcd"
    )
    add("--failovers", int, 1, 1000, None, "how often --cluster loses its primary (default: 3)")
    parser.add_argument(
        "--sql", type=Path, metavar="FILE", help="run this once the schema is installed"
    )
    parser.add_argument(
        "--hosts", action="store_true", help="give each worker a network namespace; needs root"
    )
    parser.add_argument(
        "--keep", type=Path, metavar="FOLDER", help="leave ledgers and logs here, even on a pass"
    )
    parser.add_argument("--network", help=argparse.SUPPRESS)  # the namespace that it is now in
    options = parser.parse_args()
    if options.seed is None:
        options.seed = random.randrange(10**6)
    _settle_cluster(parser, options)
    options.time_limit = options.time_limit or (
        120 + 12 * options.fault_every + options.jobs / 500 + 120 * options.failovers
    )
    try:
        options.sql = options.sql and options.sql.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        parser.error(f"--sql cannot read {options.sql}: {error}")
    if options.hosts and not (os.geteuid() == 0 and shutil.which("ip")):
        parser.error("--hosts needs Linux, root and the ip command (apt install iproute2)")
    if options.keep and not (options.hosts and not options.network):
        options.keep = options.keep.resolve()
        try:
            options.keep.mkdir(parents=True)
        except OSError as error:
            parser.error(f"--keep needs a new folder, but {options.keep}: {error.strerror}")
    return options


def _settle_cluster(parser, options):
    if not options.cluster:
        if options.failovers:
            parser.error("--failovers needs --cluster")
        options.failovers, options.faults = 0, options.faults or _KINDS
        return
    if not patroni.is_installed():
        parser.error("--cluster needs etcd, and Patroni 3.0.3 or newer")
    if "restart" in (options.faults or ()):
        parser.error("--cluster has failovers in place of restarts")
    options.faults = options.faults or [kind for kind in _KINDS if kind != "restart"]
    options.failovers = options.failovers or 3
    if options.jobs < 100 * options.failovers:
        parser.error(f"{options.failovers} failovers need --jobs {100 * options.failovers} or more")


def in_namespaces(hosts):
    """Runs this command again inside the database's namespace."""
    heard, inner = [], None

    def pass_on(number, frame):
        heard.append(number)
        if inner:
            inner.send_signal(number)

    _on_stop(pass_on)
    with namespaces(hosts) as network:
        command = [sys.executable, *sys.orig_argv[1:], "--network", network]
        inner = subprocess.Popen(["ip", "netns", "exec", network, *command])
        if heard:
            inner.send_signal(heard[0])
        status = inner.wait()
    return status if status >= 0 else 128 - status


def unwind(number, frame):
    _on_stop(signal.SIG_IGN)  # a second one must not cut the clean-up short
    raise SystemExit(128 + number)


def _on_stop(handler):
    for number in _STOPS:
        signal.signal(number, handler)


def main():
    options = parse()
    if options.hosts and not options.network:
        return in_namespaces(options.workers)
    _on_stop(unwind)
    print(f"Soaking {options.jobs:,} jobs with --seed {options.seed}", flush=True)
    return 0 if soak(options) else 1


if __name__ == "__main__":
    sys.exit(main())
