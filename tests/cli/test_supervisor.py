import os
import signal
import subprocess

from towpath import NewJob

from tests.support import PATIENCE, until_sync


def pids(queue, count):
    """Those of the workers that have registered, once there are this many. Newest first."""
    until_sync(lambda: len(queue.sync.get_workers()) >= count)
    return [worker.pid for worker in queue.sync.get_workers()]


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True)
    return state.stdout.strip()[:1] not in ("", "Z")


def test_a_dead_worker_is_replaced_and_none_outlives_the_supervisor(towpath, write_app, queue):
    write_app("")
    supervisor = towpath("worker", "app", "--processes", 2)
    victim, survivor = pids(queue, 2)
    os.kill(victim, signal.SIGKILL)
    replacement = pids(queue, 3)[0]
    assert f"Worker process {victim} was ended by signal 9" in supervisor.output()
    assert is_running(survivor)
    supervisor.kill()
    until_sync(lambda: not is_running(survivor) and not is_running(replacement))


def test_a_signal_to_every_process_counts_once(towpath, write_app, queue, tmp_path):
    write_app("""
        @queue.register("wait")
        async def wait(job):
            print("Begun")
            while not os.path.exists("go"):
                await asyncio.sleep(0.01)
    """)
    queue.sync.enqueue_many([NewJob("wait")] * 2)
    supervisor = towpath("worker", "app", "--processes", 2)
    # A job that is claimed and has not begun would be handed back.
    until_sync(lambda: supervisor.output().count("Begun") == 2)
    os.killpg(supervisor.pid, signal.SIGTERM)
    until_sync(lambda: supervisor.output().count("Waiting for 1 running job") == 2)
    (tmp_path / "go").touch()
    assert supervisor.wait(PATIENCE) == 0
    assert queue.sync.stats().completed == 2


def test_workers_that_cannot_start_are_reported_once(towpath):
    supervisor = towpath("worker", "missing:queue", "--processes", 3)
    assert supervisor.wait(PATIENCE) == 1
    assert supervisor.output().count("There is no module 'missing'") == 1


def test_a_burst_ends_when_every_worker_has(towpath, write_app, queue):
    write_app("queue.register('t', lambda job: None)")
    queue.sync.enqueue_many([NewJob("t")] * 5)
    assert towpath("worker", "app", "--processes", 2, "--burst").wait(PATIENCE) == 0
    assert queue.sync.stats().completed == 5
    assert [worker.online for worker in queue.sync.get_workers()] == [False, False]


def test_a_burst_in_which_a_worker_died_fails(towpath, write_app, queue):
    write_app("""
        @queue.register("t")
        def die_once(job):
            if not os.path.exists("died"):
                open("died", "w").close()
                os._exit(3)
    """)
    queue.sync.enqueue("t", lease_duration=0.5)
    supervisor = towpath("worker", "app", "--processes", 1, "--burst")
    assert supervisor.wait(PATIENCE) == 1
    assert "exited with code 3" in supervisor.output()


def test_reloading_follows_the_code_through_a_mistake(towpath, write_app, queue):
    write_app("queue.register('t', lambda job: 1)")
    supervisor = towpath("worker", "app", "--reload")
    assert queue.sync.wait(queue.sync.enqueue("t").id, PATIENCE).result == 1
    write_app("def broken(")
    until_sync(lambda: "Waiting for a change" in supervisor.output())
    assert "SyntaxError" in supervisor.output()
    write_app("queue.register('t', lambda job: 2)")
    assert queue.sync.wait(queue.sync.enqueue("t").id, PATIENCE).result == 2
    supervisor.terminate()
    assert supervisor.wait(PATIENCE) == 0
