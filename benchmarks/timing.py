"""Time benchmark cases alternately, each in its own process so that peak memory is per case."""

import resource
import sys
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from time import perf_counter

import numpy as np
import torch

Task = Callable[[], object]
BenchmarkCase = Callable[[], Task]
"""Sets up and warms up, untimed, and returns the task to be timed."""

_prepared_tasks: list[Task] = []


@dataclass(frozen=True)
class Timing:
    round_seconds: np.ndarray
    peak_gb: float

    @property
    def seconds(self) -> float:
        return float(np.median(self.round_seconds))

    def compute_speedup(self, baseline: Timing) -> float:
        """Return the median of the per-round ratios, which is least sensitive to drift."""
        return float(np.median(baseline.round_seconds / self.round_seconds))


def run_benchmark(cases: Mapping[str, BenchmarkCase], round_count: int) -> dict[str, Timing]:
    """Prepare all `cases`, then time one after another in each of `round_count` rounds."""
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, get_context("spawn"))) for _ in cases]
        for pool, case in zip(pools, cases.values(), strict=True):
            pool.submit(_prepare_task, case).result()
        seconds = [[pool.submit(_time_task).result() for pool in pools] for _ in range(round_count)]
        return {
            name: Timing(round_seconds, pool.submit(_get_peak_gb).result())
            for name, pool, round_seconds in zip(cases, pools, np.transpose(seconds), strict=True)
        }


def _prepare_task(case: BenchmarkCase) -> None:
    _prepared_tasks.append(case())
    _synchronize_device()


def _time_task() -> float:
    start = perf_counter()
    _prepared_tasks[0]()
    _synchronize_device()
    return perf_counter() - start


def _synchronize_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _get_peak_gb() -> float:
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated() / 2**30
    if sys.platform == "linux":  # There, getrusage would include the parent's peak.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30
