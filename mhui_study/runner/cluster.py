"""Run jobs on Dask workers, which share the project and results directories."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from threading import Lock
from uuid import uuid4

import psutil
import torch
from distributed import Client, KilledWorker, LocalCluster, as_completed, get_worker

from mhui_study.config.grid import Job
from mhui_study.runner.run import Executor, Outcome, Task

LOOPBACK = "127.0.0.1"

# A worker that was started with several threads still runs one job at a time.
_worker_lock = Lock()


@contextmanager
def open_cluster(
    scheduler: str | None, worker_count: int | None, thread_count: int
) -> Iterator[Executor]:
    """Yield an executor on the cluster at `scheduler`, or on `worker_count` new local workers.

    `thread_count` is the number of threads of each job.
    """
    if worker_count and worker_count * thread_count > (psutil.cpu_count() or 1):
        print(f"{worker_count} workers × {thread_count} threads exceed the cores; try -p threads 1")
    with ExitStack() as stack:
        address = scheduler or stack.enter_context(_create_local_cluster(worker_count or 1))
        yield partial(_run_tasks, stack.enter_context(Client(address)), is_local=not scheduler)


def _create_local_cluster(worker_count: int) -> LocalCluster:
    return LocalCluster(
        n_workers=worker_count,
        threads_per_worker=1,
        memory_limit=0,
        host=LOOPBACK,
        # Dask always opens these HTTP ports, by default on every interface.
        dashboard_address=f"{LOOPBACK}:0",
        worker_dashboard_address=f"{LOOPBACK}:0",
        scheduler_kwargs={"dashboard": False},
    )


def _run_tasks(
    client: Client, tasks: Mapping[Job, Task], *, is_local: bool
) -> Iterator[tuple[Job, Outcome]]:
    jobs = {
        client.submit(_run_on_worker, task, is_local, key=f"{job}-{uuid4().hex}"): job
        for job, task in tasks.items()
    }
    print(f"Submitted {len(jobs)} jobs to the cluster", flush=True)
    for future in as_completed(jobs):
        try:
            yield jobs[future], future.result()
        except (KilledWorker, ImportError, OSError, ValueError) as error:
            yield jobs[future], {"error": f"the worker: {error!r}"}
        future.release()  # Or Dask would run the job again if its worker exits.


def _run_on_worker(task: Task, is_local: bool) -> Outcome:
    environment = {}
    if is_local and (gpu_count := torch.cuda.device_count()):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        gpus = visible.split(",") if visible else [str(index) for index in range(gpu_count)]
        environment["CUDA_VISIBLE_DEVICES"] = gpus[int(str(get_worker().name)) % gpu_count]
    with _worker_lock:
        return task.run(environment)
