"""Context managers that change a mode, a precision or the random seed, and then restore it."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn


@contextmanager
def use_evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Clear every layer's `training` flag inside the block, without calling `model.train`."""
    training_layers = [layer for layer in model.modules() if layer.training]
    for layer in training_layers:
        layer.training = False
    try:
        yield
    finally:
        for layer in training_layers:
            layer.training = True


@contextmanager
def disable_tf32() -> Iterator[None]:
    """Make CUDA compute float32 convolutions and matrix products in full precision."""
    cudnn: Any = torch.backends.cudnn
    matmul = torch.backends.cuda.matmul
    with ExitStack() as stack:
        # torch has two interfaces for this, and raises when a process mixes them.
        try:
            if cudnn.allow_tf32:
                stack.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        except RuntimeError:
            stack.callback(setattr, cudnn.conv, "fp32_precision", cudnn.conv.fp32_precision)
            cudnn.conv.fp32_precision = "ieee"
        try:
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                stack.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        except RuntimeError:
            stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        yield


@contextmanager
def use_float32_gradients(device: torch.device) -> Iterator[None]:
    """Enable autograd without autocast or TF32, which would flip the signs of small gradients."""
    no_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(False), torch.enable_grad(), no_autocast, disable_tf32():
        yield


@contextmanager
def use_seed(*seeds: int) -> Iterator[None]:
    """Make torch's random numbers inside the block depend on `seeds` alone."""
    with torch.random.fork_rng(devices=range(torch.cuda.device_count())):
        torch.manual_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))
        yield
