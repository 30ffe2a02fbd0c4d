"""Compute an attack benchmark's stages in parallel: `python -m scripts.fill_attack_cache NAME`.

`mhui run NAME` then finds them in the cache. It runs one job per process, which leaves most of a
GPU and of its host's cores idle. Both commands can also run at the same time.
"""

import argparse
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache
from itertools import product
from multiprocessing import get_context
from time import perf_counter
from typing import Any

import torch

from mhui_detector.evaluation.protocol import ADAPTIVE_ATTACKS, AttackCondition
from mhui_study.config.attack_parameters import AttackParameters
from mhui_study.config.grid import Job
from mhui_study.config.loading import read_parameters
from mhui_study.config.project import find_parameter_file, find_project_directory
from mhui_study.experiments.attack_benchmark import AttackBenchmark
from mhui_study.experiments.context import JobContext
from mhui_study.experiments.study import prepare_study
from mhui_study.storage.provenance import configure_torch
from mhui_study.storage.runs import Study, get_scratch_directory

# A function of the job's benchmark, the job, and the function's further arguments.
Task = tuple[Callable[..., object], Job, tuple[Any, ...]]

_studies: list[Study] = []


def fit_detector(benchmark: AttackBenchmark, name: str) -> None:
    """Fit the detector `name`."""
    benchmark.compute_threshold(name)


def predict_variants(benchmark: AttackBenchmark, condition: AttackCondition | None) -> None:
    """Run the attack `condition`, if any, and post-process and classify its images."""
    for variant in benchmark.list_variants():
        if variant.condition == condition:
            benchmark.predict_classes(variant)


def score_variants(benchmark: AttackBenchmark, name: str) -> None:
    """Score every variant with the detector `name`."""
    for variant in benchmark.list_variants():
        benchmark.compute_scores(name, variant)


def search_adaptive(
    benchmark: AttackBenchmark, name: str, attack: str, eps: float, doubled: bool
) -> None:
    """Run one adaptive attack at one ε, if it applies to the detector `name`."""
    if attack in benchmark.adaptive.list_attacks(name):
        benchmark.adaptive.search(name, attack, eps, doubled=doubled)


def list_tasks(parameters: AttackParameters) -> list[Task]:
    """Return the tasks of all jobs, each after those that it waits for."""
    detectors = [
        (job, name) for job in parameters.jobs for name in parameters.get_detector_methods(job)
    ]
    tasks: list[Task] = [(fit_detector, job, (name,)) for job, name in detectors]
    tasks += [
        (predict_variants, job, (condition,))
        for job in parameters.jobs
        for condition in [None, *reversed(parameters.list_attack_conditions(job))]
    ]
    for doubled, (job, name), eps in product(
        (False, True), detectors, parameters.adaptive_epsilons
    ):
        if name in parameters.adaptive_detectors:
            attacks = parameters.adaptive_attacks.get(name, list(ADAPTIVE_ATTACKS))
            tasks += [(search_adaptive, job, (name, x, eps, doubled)) for x in reversed(attacks)]
    return tasks + [(score_variants, job, (name,)) for job, name in detectors]


def fill_cache(study: Study, worker_count: int) -> int:
    """Run the tasks of `study` in `worker_count` processes; return the number that failed."""
    if not isinstance(study.parameters, AttackParameters):
        raise ValueError(f"the parameters' kind must be 'attacks', not {study.parameters.kind!r}")
    start, failure_count = perf_counter(), 0
    with ProcessPoolExecutor(worker_count, get_context("spawn"), _start_worker, (study,)) as pool:
        futures = {pool.submit(_run_task, *task): task for task in list_tasks(study.parameters)}
        for number, future in enumerate(as_completed(futures), 1):
            function, job, arguments = futures[future]
            if error := future.exception():
                traceback.print_exception(error)
                failure_count += 1
            outcome = "FAILED" if error else f"{future.result():.1f} s"
            print(
                f"[{number}/{len(futures)}, {perf_counter() - start:.0f} s] {job}: "
                f"{function.__name__}({', '.join(map(str, arguments))}): {outcome}",
                flush=True,
            )
    return failure_count


def _start_worker(study: Study) -> None:
    configure_torch(1)
    _ = study.plugin_files  # Imports the plugins.
    _studies.append(study)


@cache
def _open_benchmark(job: Job) -> AttackBenchmark:
    (study,) = _studies
    return AttackBenchmark(JobContext(study, job, get_scratch_directory(study)))


def _run_task(function: Callable[..., object], job: Job, arguments: tuple[Any, ...]) -> float:
    start = perf_counter()
    try:
        function(_open_benchmark(job), *arguments)
    finally:
        torch.cuda.empty_cache()  # The workers share the device's memory.
    return perf_counter() - start


def main() -> int:
    """Parse the command line and fill the cache; return the exit status."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("params", help="a file in params/, or a path")
    parser.add_argument("--workers", type=int, default=4, help="the number of processes")
    parser.add_argument("--results", default="results", help="the directory of all results")
    parser.add_argument("-p", nargs=2, action="append", default=[], metavar=("KEY", "VALUE"))
    options, directory = parser.parse_args(), find_project_directory()
    parameters = read_parameters(find_parameter_file(options.params, directory), dict(options.p))
    study = prepare_study(parameters, directory, directory / options.results)
    return int(fill_cache(study, options.workers) > 0)


if __name__ == "__main__":
    sys.exit(main())
