"""Activation checkpointing: the same weights in less memory, by recomputing activations."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mhui_core.models.adapter import adapt_classifier
from mhui_core.models.layouts import observe_layers

# On a CPU. A step needs up to twice the size of its activations, and must fit in 16 GB.
MAX_ACTIVATION_BYTES = 6 * 2**30


def exceeds_activation_budget(backbone: nn.Module, image: Tensor, batch_size: int) -> bool:
    """Return whether the activations of `batch_size` images exceed the device's budget.

    `image` is one sample input, (1, channels, height, width).
    """
    sizes = []
    leaves = {name: layer for name, layer in backbone.named_modules() if not layer._modules}
    with (
        observe_layers(leaves, lambda _, x: sizes.append(getattr(x, "nbytes", 0))),
        torch.no_grad(),
    ):
        adapt_classifier(backbone)(image)
    budget = (
        torch.cuda.mem_get_info(image.device)[1] * 3 // 8 if image.is_cuda else MAX_ACTIVATION_BYTES
    )
    return bool(sum(sizes) * batch_size > budget)


@contextmanager
def use_activation_checkpointing(backbone: nn.Module) -> Iterator[None]:
    """Keep only the input of each of `backbone`'s blocks for the backward pass."""
    blocks = list(dict.fromkeys(_iterate_blocks(backbone)))
    for block in blocks:
        contexts = partial(lambda block: (nullcontext(), _preserve_buffers(block)), block)
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, context_fn=contexts)
    try:
        yield
    finally:
        for block in blocks:
            del block.forward


def _iterate_blocks(network: nn.Module) -> Iterator[nn.Module]:
    """Yield the children that have layers, expanding lists and any child with most of them."""
    for child in network.children():
        is_wrapper = len(list(child.modules())) > 0.7 * len(list(network.modules()))
        if is_wrapper or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _iterate_blocks(child)
        elif child._modules and "forward" not in vars(child):
            yield child


@contextmanager
def _preserve_buffers(block: nn.Module) -> Iterator[None]:
    """Undo the second update of BatchNorm's running statistics by the recomputation."""
    saved_buffers = [buffer.clone() for buffer in block.buffers()]
    try:
        yield
    finally:
        for buffer, values in zip(block.buffers(), saved_buffers, strict=True):
            buffer.data.copy_(values)
