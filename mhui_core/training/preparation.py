"""Bring any classifier into a trainable precision and the fastest memory layout."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_core.methods.base import Method
from mhui_core.models.adapter import ClassifierAdapter
from mhui_core.models.isolation import isolate_model
from mhui_core.utils.checks import check_labels, check_logits
from mhui_core.utils.contexts import use_seed


@contextmanager
def prepare_for_training(method: Method, images: Images) -> Iterator[None]:
    """Validate `method` on `images`, and make its weights float32 or float64 inside the block.

    Adam's updates are lost in half precision. Weights stay channels-last if the model allows it.
    """
    sample = images[:2].floats()
    with torch.no_grad():
        logits = ClassifierAdapter(method)(sample)
    check_logits(logits)
    check_labels(images.labels, len(images), logits.shape[1])

    tensors = [*method.parameters(), *method.buffers()]
    for tensor in filter(Tensor.is_inference, tensors):
        clone = tensor.detach().clone()
        if isinstance(tensor, nn.Parameter):
            clone = nn.Parameter(clone, tensor.requires_grad)
        torch.utils.swap_tensors(tensor, clone)
    half_dtypes = [(t, t.dtype) for t in tensors if t.dtype in (torch.float16, torch.bfloat16)]
    try:
        for tensor, _ in half_dtypes:
            tensor.grad, tensor.data = None, tensor.data.float()
        _convert_to_channels_last(method, sample)
        yield
    finally:
        for tensor, dtype in half_dtypes:
            tensor.grad, tensor.data = None, tensor.data.to(dtype)


@torch.no_grad()
def _convert_to_channels_last(method: Method, sample: Tensor) -> None:
    """Convert the weights, and undo that if a training pass then fails, as `view` does."""
    try:
        method.to(memory_format=torch.channels_last)
        with use_seed(0), isolate_model(method, may_write=True):
            method.train()(sample)
    except RuntimeError:
        method.to(memory_format=torch.contiguous_format)
