"""`python -m benchmarks [PART ...]` times the project beside its baselines, on an idle machine."""

import argparse
import os
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import pandas as pd
import torch

from benchmarks import arithmetic, baselines, project
from benchmarks.timing import BenchmarkCase, run_benchmark
from benchmarks.workloads import Workload
from mhui_core.registry import PRETRAINED
from mhui_core.utils.hardware import has_native_bf16
from mhui_study.storage.provenance import collect_provenance
lazy from benchmarks import detectors

Rows = Iterator[dict[str, object]]
COMPARISONS = {
    "sweep": (baselines.prepare_foolbox_sweep, project.prepare_sweep),
    "training": (baselines.prepare_plain_training, project.prepare_training),
    "heads": (baselines.prepare_sequential_head_training, project.prepare_head_training),
}
CUDA_PARTS = ["sweep", "training"]


def compare_with_baseline(part: str, device: str, round_count: int) -> Rows:
    prepare_baseline, prepare_project = COMPARISONS[part]
    precisions = {"fp32": False} | ({"bf16": True} if has_native_bf16(torch.device(device)) else {})
    has_peak = device == "cpu" and part != "heads"
    peaks = {n: arithmetic.measure_peak_flops(bf16) for n, bf16 in precisions.items() if has_peak}
    sizes = (False, True) if (part, device) == ("training", "cuda") else (False,)
    for is_full_size, backbone in product(sizes, PRETRAINED):
        workload = Workload(backbone, device, is_full_size)
        cases: dict[str, BenchmarkCase] = {"baseline": partial(prepare_baseline, workload)}
        cases |= {n: partial(prepare_project, workload, bf16) for n, bf16 in precisions.items()}
        timings = run_benchmark(cases, round_count)
        for case, timing in timings.items():
            row = {"network": backbone + ", full size" * is_full_size, "case": case}
            measured = {"seconds": timing.seconds, "peak GB": timing.peak_gb}
            measured["speedup"] = timing.compute_speedup(timings["baseline"])
            if case in peaks:
                flops = arithmetic.count_flops(part, workload) / timing.seconds
                measured["% of peak"] = 100 * flops / peaks[case]
            yield {**row, **measured}


def time_scoring(round_count: int) -> Rows:
    for backbone, batch_size in product(PRETRAINED, (256, 1)):
        cases: dict[str, BenchmarkCase] = {
            name: partial(detectors.prepare_scoring, build_scorer, backbone, batch_size)
            for name, build_scorer in detectors.SCORERS.items()
        }
        timings = run_benchmark(cases, round_count)
        for case, timing in timings.items():
            row = {"network": backbone, "batch": batch_size, "case": case}
            row |= {"seconds": timing.seconds, "peak GB": timing.peak_gb}
            yield row | {"detector's speedup": timings["detector"].compute_speedup(timing)}


def time_detection(_round_count: int) -> Rows:
    for backbone in PRETRAINED:
        cases: dict[str, BenchmarkCase] = {
            f"{backbone}: fit, 10,000 images": partial(detectors.prepare_fit, backbone),
            f"{backbone}: detect, 10,000 files": partial(
                detectors.prepare_detect_command, backbone
            ),
        }
        yield from _time_separately(cases, round_count=1)


def time_startup(round_count: int) -> Rows:
    cases: dict[str, BenchmarkCase] = {
        "mhui --help": partial(project.prepare_command, "--help"),
        "a parameter error": partial(project.prepare_command, "run", "-p", "epoch", "1"),
    }
    for row in _time_separately(cases, round_count):
        yield {key: row[key] for key in ("case", "seconds")}


def time_scaling(_round_count: int) -> Rows:
    base, tenfold, tenth = (Workload("googlenet", scale=scale) for scale in (1, 10, 0.1))
    sweep = partial(project.prepare_sweep, bf16=True)
    cases: dict[str, BenchmarkCase] = {
        "sweep": partial(sweep, base),
        "sweep, 10× images": partial(sweep, tenfold),
        "sweep, 10× ε": partial(sweep, base, repeat_count=10),
        "sweep, 10× classes": partial(sweep, base, class_count=100),
        "sweep, 224×224, 1/10 of the images": partial(sweep, tenth, side=224),
        "training": partial(project.prepare_training, base, True),
        "training, 10× images": partial(project.prepare_training, tenfold, True),
        "heads": partial(project.prepare_head_training, base, True),
        "heads, 10× images": partial(project.prepare_head_training, tenfold, True),
        "ablation": project.prepare_ablation,
        "ablation, 10× images": partial(project.prepare_ablation, image_count=100_000),
        "ablation, 10× classes": partial(project.prepare_ablation, class_count=100),
    }
    return _time_separately(cases, round_count=1)


def _time_separately(cases: dict[str, BenchmarkCase], round_count: int) -> Rows:
    for name, case in cases.items():
        timing = run_benchmark({name: case}, round_count)[name]
        yield {"case": name, "seconds": timing.seconds, "peak GB": timing.peak_gb}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda: this machine has no CUDA device")
    parts: dict[str, Callable[[int], Rows]] = {
        part: partial(compare_with_baseline, part, options.device) for part in COMPARISONS
    }
    parts |= {"scoring": time_scoring, "detection": time_detection}
    parts |= {"startup": time_startup, "scaling": time_scaling}
    available = CUDA_PARTS if options.device == "cuda" else list(parts)
    if unknown := set(options.parts) - set(available):
        parser.error(f"{unknown.pop()} is none of the parts {', '.join(available)}")

    os.environ["TQDM_DISABLE"] = "1"
    print(collect_provenance(options.device, torch.get_num_threads()))
    for part in options.parts or available:
        table = pd.DataFrame(parts[part](options.rounds))
        print(f"\n{part}\n{table.round(2).to_string(index=False, na_rep='')}", flush=True)


if __name__ == "__main__":
    main()
