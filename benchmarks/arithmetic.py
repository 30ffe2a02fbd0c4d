"""The FLOP count of a task, and the CPU's peak rate in matrix products."""

from functools import partial
from timeit import repeat

import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.workloads import EPSILONS, Workload

MATRIX_SIZE = 2048


def measure_peak_flops(bf16: bool) -> float:
    """Return FLOP/s by the faster of BLAS and oneDNN, which differ widely on some CPUs."""
    matrix = torch.randn(MATRIX_SIZE, MATRIX_SIZE, dtype=torch.bfloat16 if bf16 else torch.float32)
    feature_maps = matrix.view(2, 32, 32, MATRIX_SIZE).permute(0, 3, 1, 2)
    products = (
        partial(torch.mm, matrix, matrix),
        partial(torch.conv2d, feature_maps, matrix[..., None, None]),
    )
    return (
        2 * MATRIX_SIZE**3 / min(min(repeat(product, number=1, repeat=6)) for product in products)
    )


def count_flops(part: str, workload: Workload) -> float:
    """A gradient of the input costs one more forward pass, and one of the weights another."""
    model = workload.build_backbone()
    with FlopCounterMode(display=False) as counter:
        model(torch.rand(1, 3, 32, 32))
    passes = {
        "sweep": workload.sweep_image_count * (3 + len(EPSILONS)),
        "training": workload.training_image_count * 3,
    }
    return float(passes[part] * counter.get_total_flops())
