import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from distributed import LocalCluster

from mhui_study.runner.cluster import open_cluster

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and file limits")

# It logs each epoch, and blocks in epoch N while the file `block<N>` exists.
BLOCKING_PLUGIN = """
import time
from pathlib import Path

import mhui_core as mh

@mh.register_method("blocking")
class Blocking(mh.Method):
    epoch = None

    def loss(self, batch):
        while Path(f"block{batch.epoch}").exists():
            Path(f"blocked{batch.epoch}").touch()
            time.sleep(0.05)
        if self.epoch != batch.epoch:
            self.epoch = batch.epoch
            with Path("epochs.log").open("a") as log:
                print(batch.epoch, file=log)
        return super().loss(batch)
"""
OPTIONS = ("-p", "plugins", "blocking.py", "-p", "methods", "blocking")


@pytest.fixture
def expected_tables(project):
    """Install the plugin, and return the tables of an uninterrupted run."""
    (project.directory / "blocking.py").write_text(BLOCKING_PLUGIN)
    project.skip_figures()
    # A kernel would spend most of its time on figures.
    for name in ("1_training", "2_sweep"):
        project.edit_notebook(name, context="from unittest.mock import Mock\nplots = Mock()")
    project.command("run", "tiny", *OPTIONS, "--results", "reference")
    (project.directory / "epochs.log").unlink()
    return project.read_tables(*project.directory.glob("reference/tiny/*"))


def read_epochs(project):
    return list(map(int, re.findall(r"\d+", (project.directory / "epochs.log").read_text())))


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def interrupt_run(project, epoch, signal_number):
    """Return the exit status of a run that receives `signal_number` at the start of `epoch`."""
    (project.directory / f"block{epoch}").touch()
    # A test run in the background would pass on an ignored SIGINT.
    run = project.start(
        "run", "tiny", *OPTIONS, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    )
    project.wait_until((project.directory / f"blocked{epoch}").exists)
    (kernel,) = psutil.Process(run.pid).children()
    run.send_signal(signal_number)
    output = run.communicate()[0]
    project.wait_until(lambda: has_exited(kernel))
    (project.directory / f"block{epoch}").unlink()
    assert "Traceback" not in output
    return run.returncode


def test_a_killed_run_leaves_no_kernel_and_resumes_from_its_last_epoch(project, expected_tables):
    assert interrupt_run(project, 1, signal.SIGINT) == 130
    assert interrupt_run(project, 2, signal.SIGKILL) == -9
    run_directory, _ = project.run(*OPTIONS)
    assert read_epochs(project) == [0, 1, 2, 3]
    assert project.read_tables(run_directory) == expected_tables


def test_a_full_disk_fails_the_run_and_leaves_no_partial_file(project, expected_tables):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
    try:
        _, output = project.run(*OPTIONS, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "OSError" in output
    assert [path.name for path in project.directory.glob("results/.cache/*/*")] == [".run_id"]
    assert project.read_tables(project.run(*OPTIONS)[0]) == expected_tables


def test_two_concurrent_runs_train_once_and_both_finish(project, expected_tables):
    """The run in this process holds the lock first, so only the other run needs a kernel."""
    (project.directory / "block1").touch()

    def run_concurrently():
        try:
            project.wait_until((project.directory / "blocked1").exists)
            run = project.start("run", "tiny", *OPTIONS)
            is_waiting = any("backbone-" in line for line in run.stdout)
        finally:
            (project.directory / "block1").unlink()
        return is_waiting, run.communicate()[0], run.returncode

    with ThreadPoolExecutor() as executor:
        second_run = executor.submit(run_concurrently)
        project.run(*OPTIONS)
    is_waiting, output, status = second_run.result()
    assert is_waiting and status == 0, output
    assert read_epochs(project) == [0, 1, 2, 3]
    assert list(map(project.read_tables, project.list_run_directories())) == [expected_tables] * 2


def test_another_dask_worker_resumes_the_job_of_a_killed_one(project, expected_tables):
    """Only the worker that is killed is a subprocess; its replacement is a thread."""
    (project.directory / "block2").touch()
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}

    def replace_worker():
        try:
            project.wait_until((project.directory / "blocked2").exists)
            (kernel,) = psutil.Process(worker.pid).children()
            worker.kill()
            project.wait_until(lambda: has_exited(kernel))
        finally:
            worker.kill()
            (project.directory / "block2").unlink()
            cluster.scale(1)

    with (
        LocalCluster(
            n_workers=0,
            processes=False,
            protocol="tcp",
            worker_dashboard_address="127.0.0.1:0",
            **options,
        ) as cluster,
        project.start(
            *(cluster.scheduler_address, "--no-nanny"),
            *(f"--{key.replace('_', '-')}={value}" for key, value in options.items()),
            module="distributed.cli.dask_worker",
        ) as worker,
        ThreadPoolExecutor() as executor,
    ):
        replacement = executor.submit(replace_worker)
        run_directory, _ = project.run(*OPTIONS, "--scheduler", cluster.scheduler_address)
        replacement.result()
    assert read_epochs(project) == [0, 1, 2, 3]
    assert project.read_tables(run_directory) == expected_tables


def test_a_local_cluster_listens_on_loopback_only():
    with open_cluster(None, 1, 1):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [item for process in processes for item in process.net_connections()]
    assert {item.laddr.ip for item in connections if item.status == "LISTEN"} == {"127.0.0.1"}
