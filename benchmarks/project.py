"""Benchmark cases that call the project's public functions."""

import subprocess
import sys
from functools import partial
from itertools import combinations

import torch

import mhui_core as mh
from benchmarks.timing import Task
from benchmarks.workloads import EPSILONS, HEAD_EPOCHS, HEAD_IMAGE_COUNT, Workload, load_images
from mhui_core.models.builders import attach_heads
from mhui_core.utils.hardware import get_inference_batch_size
from mhui_study.analysis.ablation import compute_subset_aurocs


def prepare_sweep(
    workload: Workload, bf16: bool, *, repeat_count: int = 1, class_count: int = 10, side: int = 32
) -> Task:
    device = torch.device(workload.device)
    data = load_images(workload.sweep_image_count, side).to(device)
    model = mh.load_pretrained(workload.backbone).to(device)
    if class_count != model.num_classes:
        backbone = workload.build_backbone(class_count)
        model = attach_heads(workload.backbone, backbone, class_count, hidden_units=128).eval()
        model.head_logits(data[:1].floats())
    batch_size = get_inference_batch_size(device)
    run_sweep = partial(mh.fgsm_sweep, model, batch_size=batch_size, reduced_precision=bf16)
    run_sweep(data[:batch_size].floats(), data[:batch_size].labels, epsilons=[0.1])
    return partial(run_sweep, data.floats(), data.labels, epsilons=EPSILONS * repeat_count)


def prepare_training(workload: Workload, bf16: bool) -> Task:
    recipe = mh.Recipe(
        epochs=1, batch_size=workload.batch_size, reduced_precision=bf16, cuda_graph=True
    )
    model, data = workload.build_backbone(), load_images(workload.training_image_count)
    mh.train_classifier(model, data[: workload.batch_size], recipe)
    return partial(mh.train_classifier, model, data, recipe)


def prepare_head_training(workload: Workload, bf16: bool) -> Task:
    recipe = mh.HeadRecipe(
        epochs=HEAD_EPOCHS, batch_size=workload.batch_size, reduced_precision=bf16
    )
    model = mh.load_pretrained(workload.backbone)
    data = load_images(round(workload.scale * HEAD_IMAGE_COUNT))
    mh.train_heads(model, data[:HEAD_IMAGE_COUNT], recipe)
    return partial(mh.train_heads, model, data, recipe)


def prepare_ablation(*, image_count: int = 10_000, class_count: int = 10) -> Task:
    clean, adversarial = 3 * torch.randn(2, image_count, 10, class_count)
    subsets = [subset for size in range(2, 11) for subset in combinations(range(1, 11), size)]
    return partial(compute_subset_aurocs, clean, [adversarial], subsets)


def prepare_command(*arguments: str, check: bool = False) -> Task:
    command = [sys.executable, "-m", "mhui_study", *arguments]
    return partial(subprocess.run, command, capture_output=True, check=check)
