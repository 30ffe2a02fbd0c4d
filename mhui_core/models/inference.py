"""Faster copies of a classifier, for inference and attacks."""

from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from copy import copy as shallow_copy
from copy import deepcopy
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import fuse_conv_bn_weights

from mhui_core.models.adapter import (
    ClassifierAdapter,
    adapt_classifier,
    are_logits_close,
    create_probe_images,
)
from mhui_core.models.isolation import has_hooks, isolate_model, list_layers
from mhui_core.models.layouts import get_layer, observe_layers
from mhui_core.models.multihead import MultiHead
from mhui_core.utils.contexts import disable_tf32
from mhui_core.utils.hardware import autocast, call_in_float32, get_model_device

# Blocks in which a BatchNorm that is listed after a convolution is the only reader of its output.
SEQUENTIAL_BLOCKS = {
    "torch.nn.modules.container.Sequential",
    "torchvision.models.googlenet.BasicConv2d",
    "torchvision.models.resnet.BasicBlock",
    "torchvision.models.resnet.Bottleneck",
    "torchvision.models.resnet.ResNet",
    "torchvision.ops.misc.Conv2dNormActivation",
    "timm.models.resnet.BasicBlock",
    "timm.models.resnet.Bottleneck",
    "timm.models.resnet.ResNet",
}


@torch.inference_mode(False)
@torch.no_grad()
def fuse_for_inference(
    model: nn.Module, image_shape: tuple[int, ...], taps: Collection[str] = ()
) -> ClassifierAdapter:
    """Return an adapter for a channels-last `copy_for_inference`, or else for `model` itself.

    The copy is used only if it reproduces the model's logits for images of `image_shape`,
    (channels, height, width). The result's `is_copy` tells which it is.
    """
    original = adapt_classifier(model)
    if original.is_copy:
        return original
    network, device = original.classifier, get_model_device(original)
    images = create_probe_images(image_shape)[:2].to(device)
    with disable_tf32(), torch.autocast(device.type, enabled=False):
        original.validate(images)
        expected = original.head_logits(images)
        # A copied hook would still refer to the original, and fusing rounds half precision anew.
        if original.dtype.itemsize < 4 or any(map(has_hooks, list_layers(network))):
            return original
        for memory_format in (torch.channels_last, torch.contiguous_format):
            with suppress(Exception), isolate_model(network):  # Any failure rules out this copy.
                copy = copy_for_inference(network, taps).to(memory_format=memory_format)
                fused, original_calls = original.adopt_copy(copy), []
                layers = dict(network.named_modules())
                # A closure in the copy may call the original's layers.
                with observe_layers(layers, lambda name, _: original_calls.append(name)):  # noqa: B023
                    actual = fused.head_logits(images)
                if not original_calls and are_logits_close(actual, expected, tolerance=1e-3):
                    return fused
    return original


def copy_for_inference(model: nn.Module, taps: Collection[str] = ()) -> nn.Module:
    """Return an unverified frozen copy of `model`, with BatchNorm folded into convolutions.

    The layers in `taps`, and those that a `MultiHead` taps, keep their outputs.
    """
    with isolate_model(model):
        weights = (weight for weight in model.parameters() if not is_lazy(weight))
        copy = deepcopy(
            model, {id(weight): nn.Parameter(weight.clone(), False) for weight in weights}
        )
    tapped = [get_layer(copy, name) for name in taps]
    for block in list(copy.modules()):
        if isinstance(block, MultiHead):
            tapped += [get_layer(block.backbone, name) for name in block.taps]
        for convolution_name, norm_name in _find_foldable_pairs(block):
            convolution, norm = getattr(block, convolution_name), getattr(block, norm_name)
            if convolution not in tapped:
                setattr(block, convolution_name, _fold_batch_norm(convolution, norm))
                setattr(block, norm_name, nn.Identity().eval())
        match block:
            case nn.MaxPool2d(kernel_size=3, stride=1, padding=1, dilation=1, return_indices=False):
                if type(block) is nn.MaxPool2d:
                    block.__class__ = _InceptionMaxPool
    return copy.requires_grad_(False)


def create_predictor(model: nn.Module, *, reduced_precision: bool) -> Callable[[Tensor], Tensor]:
    """Return a function from images to float32 logits, (batch, heads, classes), on the CPU.

    With `reduced_precision`, a fused copy convolves in bfloat16 where the hardware supports it.
    """

    @cache
    def get_fused(image_shape: tuple[int, ...]) -> ClassifierAdapter:
        fused = fuse_for_inference(model, image_shape)
        if reduced_precision:
            for layer in fused.modules():  # Empty unless the classifier is a private copy.
                if type(layer) is nn.Linear:
                    layer.__class__ = _Float32Linear
        return fused

    @torch.no_grad()
    def predict(images: Tensor) -> Tensor:
        fused = get_fused(tuple(images.shape[1:]))
        with autocast(images.device, reduced_precision and fused.is_copy):
            return fused.head_logits(images).float().cpu()

    return predict


def _find_foldable_pairs(block: nn.Module) -> Iterable[tuple[str, str]]:
    """Return the names of each convolution and of the BatchNorm that can be folded into it."""
    if f"{type(block).__module__}.{type(block).__name__}" not in SEQUENTIAL_BLOCKS:
        return []
    return [
        (convolution_name, norm_name)
        for (convolution_name, convolution), (norm_name, norm) in pairwise(block._modules.items())
        if type(convolution) is nn.Conv2d
        and type(norm) is nn.BatchNorm2d
        and norm.track_running_stats
        and not (has_hooks(convolution) or has_hooks(norm))
    ]


def _fold_batch_norm(convolution: nn.Conv2d, norm: Any) -> nn.Conv2d:
    """Equivalent to `fuse_conv_bn_eval`, without its slow deep copy."""
    folded = shallow_copy(convolution)
    folded._parameters = {}
    statistics = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    folded.weight, folded.bias = fuse_conv_bn_weights(
        convolution.weight, convolution.bias, *statistics
    )
    return folded


class _Float32Linear(nn.Linear):
    """Ignores autocast, because logits with 8 significant bits would tie many images' scores."""

    def forward(self, input: Tensor) -> Tensor:
        return call_in_float32(super().forward, input)


class _InceptionMaxPool(nn.MaxPool2d):
    """A 3×3 max-pool of stride 1. On a CPU, torch's is slower because it computes indices."""

    def forward(self, input: Tensor) -> Tensor:
        if input.requires_grad or not input.is_cpu:
            return torch.max_pool2d(input, 3, stride=1, padding=1)
        maps = input
        for axis in (2, 3):
            source, maps, length = maps, maps.clone(), maps.shape[axis] - 1
            for start in (0, 1):
                maps.narrow(axis, start, length).clamp_min_(source.narrow(axis, 1 - start, length))
        return maps
