"""Build a registered backbone, untrained or with the bundled weights."""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from mhui_core.models.adapter import (
    ClassifierAdapter,
    are_logits_close,
    compute_logits,
    create_probe_images,
)
from mhui_core.models.layers import find_final_linear
from mhui_core.models.layouts import observe_layers
from mhui_core.models.multihead import MultiHead
from mhui_core.models.taps import select_taps
from mhui_core.registry import (
    ASSETS_DIRECTORY,
    BACKBONES,
    DEFAULT_POOL_SIZE,
    MAX_WIDTH,
    METHODS,
    PRETRAINED,
    BackboneSpec,
)
from mhui_core.utils.contexts import use_seed

DEFAULT_IMAGE_SIZE = (32, 32)


@torch.inference_mode(False)
def build_backbone(
    name: str,
    num_classes: int,
    *,
    width: float = 1.0,
    stem_stride: int = 1,
    image_size: tuple[int, int] = DEFAULT_IMAGE_SIZE,
    seed: int = 0,
) -> nn.Module:
    """Return an untrained classifier of RGB images in [0, 1], initialised from `seed`.

    `name` is `googlenet`, `resnet18`, a registered name, `timm/<architecture>` or
    `torchvision/<architecture>`. `width` multiplies the channel counts and `stem_stride` is the
    first convolution's stride; the defaults give the paper's size, and timm and torchvision
    architectures use neither. They use `image_size`, (height, width) in pixels.
    """
    if name not in BACKBONES:
        raise ValueError(
            f"unknown backbone {name!r}; choose from {', '.join(BACKBONES)}, "
            "timm/<architecture> or torchvision/<architecture>"
        )
    if not 0 < width <= MAX_WIDTH:
        raise ValueError(f"width must be above 0 and at most {MAX_WIDTH}, not {width}")
    if num_classes < 2 or stem_stride < 1:
        raise ValueError(
            "num_classes must be at least 2 and stem_stride at least 1, "
            f"not {num_classes} and {stem_stride}"
        )
    build = BACKBONES[name].load()
    options: dict[str, Any] = {
        "width": width,
        "stem_stride": stem_stride,
        "image_size": tuple(image_size),
    }
    options["architecture"] = name.partition("/")[2] or None
    declared = inspect.signature(build).parameters
    with use_seed(seed), _report_failure(f"cannot build {name!r} for image_size {image_size}"):
        backbone = build(num_classes, **{k: v for k, v in options.items() if v and k in declared})
    if not isinstance(backbone, nn.Module):
        raise ValueError(f"backbone {name!r} must be an nn.Module, not {type(backbone).__name__}")
    # Other backbones may call `view`, which fails on channels-last feature maps.
    return backbone.to(memory_format=torch.channels_last) if name in PRETRAINED else backbone


def attach_heads(
    name: str,
    backbone: nn.Module,
    num_classes: int,
    *,
    hidden_units: int = 1024,
    pool_size: int | None = None,
    image_size: tuple[int, int] = DEFAULT_IMAGE_SIZE,
) -> MultiHead:
    """Return `backbone` with untrained heads at the taps that are registered for `name`.

    `pool_size` overrides the registered pool sizes. Automatic taps depend on `image_size`.
    """
    spec = _complete_spec(BACKBONES[name], backbone, image_size)
    return MultiHead(
        backbone,
        num_classes,
        taps=list(spec.taps),
        pool_size=pool_size or list(spec.taps.values()),
        hidden_units=hidden_units,
        hidden_layers=spec.hidden_layers,
    )


def _complete_spec(
    spec: BackboneSpec, backbone: nn.Module, image_size: tuple[int, int]
) -> BackboneSpec:
    if spec.taps:
        return spec
    taps = select_taps(backbone, (3, *image_size))
    return replace(spec, taps=dict.fromkeys(taps, DEFAULT_POOL_SIZE))


def validate_backbone(
    name: str,
    num_classes: int,
    *,
    image_size: tuple[int, int] = DEFAULT_IMAGE_SIZE,
    width: float = 1.0,
    stem_stride: int = 1,
    methods: Iterable[str] = ("mhui",),
    method_options: Mapping[str, Mapping[str, Any]] | None = None,
) -> BackboneSpec:
    """Return the spec of backbone `name`, with its taps, after a dry run with each of `methods`.

    Raises `ValueError` if the backbone cannot be trained, attacked or scored at `image_size`.
    """
    spec = BACKBONES[name]
    if name in PRETRAINED:
        return spec
    backbone = build_backbone(
        name, num_classes, width=width, stem_stride=stem_stride, image_size=image_size
    )
    images = create_probe_images((3, *image_size))
    with use_seed(0), _report_failure(f"backbone {name!r} fails at image_size {image_size}"):
        logits = ClassifierAdapter(backbone).probe((3, *image_size))
        if logits.shape[1] != num_classes:
            raise ValueError(f"it returns {logits.shape[1]} logits for {num_classes} classes")
        inputs = images.clone().requires_grad_()
        torch.autograd.grad(compute_logits(backbone.train(), inputs).sum(), inputs)
    for method in methods:
        with use_seed(0), _report_failure(f"backbone {name!r} fails with method {method!r}"):
            if METHODS[method].has_heads:
                spec = _complete_spec(spec, backbone, image_size)
                model = attach_heads(name, backbone, num_classes, image_size=image_size)
            else:
                options = METHODS[method].options(**(method_options or {}).get(method, {}))
                model = METHODS[method].load()(deepcopy(backbone), **options.model_dump())
                _check_removed_layer(backbone, model.backbone, images)
            with torch.no_grad():
                model.eval().head_logits(images)
    return spec


@torch.no_grad()
def _check_removed_layer(backbone: nn.Module, modified: nn.Module, images: Tensor) -> None:
    """If a method has removed the final linear layer, check that this layer gave the logits."""
    if not (name := find_final_linear(backbone)) or find_final_linear(modified) == name:
        return
    outputs: list[Any] = []
    with observe_layers({name: backbone.get_submodule(name)}, lambda _, x: outputs.append(x)):
        logits = ClassifierAdapter(backbone)(images)
    if len(outputs) != 1 or not are_logits_close(outputs[0], logits):
        raise ValueError(f"its logits must come from its last nn.Linear layer, {name!r}")


@contextmanager
def _report_failure(context: str) -> Iterator[None]:
    """Turn an exception from third-party model code into a `ValueError` with `context`."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"{context}: {error}") from error


@torch.inference_mode(False)
def load_pretrained(name: str) -> MultiHead:
    """Return the bundled CIFAR-10 `googlenet` or `resnet18`, in evaluation mode on the CPU."""
    backbone, spec = load_pretrained_backbone(name), PRETRAINED[name]
    model = attach_heads(name, backbone, spec.classes, hidden_units=spec.head_units)
    model.heads.load_state_dict(_load_bundled_weights(name, "heads."))
    return model.eval()


def load_pretrained_backbone(name: str) -> nn.Module:
    """Return the backbone of `load_pretrained(name)`, without its heads."""
    if name not in PRETRAINED:
        raise ValueError(f"unknown bundled network {name!r}; choose from {list(PRETRAINED)}")
    spec = PRETRAINED[name]
    backbone = build_backbone(name, spec.classes, width=spec.width, stem_stride=spec.stem_stride)
    backbone.load_state_dict(_load_bundled_weights(name, "backbone."))
    return backbone.eval()


def _load_bundled_weights(name: str, prefix: str) -> dict[str, Tensor]:
    weights = load_file(ASSETS_DIRECTORY / f"{name}.safetensors")
    return {key.removeprefix(prefix): w for key, w in weights.items() if key.startswith(prefix)}
