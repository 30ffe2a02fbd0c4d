"""Architectures from timm and torchvision as backbones, with random weights.

Each gets the input scaling of the built-in backbones, and a final linear layer named `fc`.
"""

from collections import OrderedDict
from contextlib import suppress
from difflib import get_close_matches

import torch
import torchvision
from torch import nn
lazy import timm

from mhui_core.models.adapter import ClassifierAdapter
from mhui_core.models.layers import CenterPixels, find_final_linear, remove_classifier

# For architectures that classify with a convolution, whose outputs then serve as features.
CONVOLUTION_FEATURES = 512


def build_timm_backbone(
    num_classes: int, *, architecture: str, image_size: tuple[int, int]
) -> nn.Sequential:
    """Return timm's `architecture` for images of `image_size`, (height, width)."""
    try:
        _check_architecture("timm", architecture.partition(".")[0], timm.list_models())
    except ModuleNotFoundError as error:
        raise ValueError(f"timm/{architecture} needs timm: pip install 'mhui[timm]'") from error
    network = None
    with suppress(TypeError):  # Only architectures with a fixed input size accept `img_size`.
        size = image_size[0] if image_size[0] == image_size[1] else image_size
        network = timm.create_model(architecture, num_classes=0, img_size=size)
    if network is None:
        network = timm.create_model(architecture, num_classes=0)
    return _attach_classifier(network, num_classes, image_size)


def build_torchvision_backbone(
    num_classes: int, *, architecture: str, image_size: tuple[int, int]
) -> nn.Sequential:
    """Return torchvision's `architecture` for images of `image_size`, (height, width)."""
    models = torchvision.models
    _check_architecture("torchvision", architecture, models.list_models(models))
    options: dict[str, object] = {}
    if architecture in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True}
    elif architecture.startswith("vit_"):
        options = {"image_size": image_size[0]}
    elif architecture.startswith("maxvit_"):
        options = {"input_size": image_size}
    network = models.get_model(architecture, num_classes=CONVOLUTION_FEATURES, **options)
    if find_final_linear(network):
        remove_classifier(network)
    return _attach_classifier(network, num_classes, image_size)


def _check_architecture(library: str, architecture: str, names: list[str]) -> None:
    if architecture not in names:
        similar = ", ".join(get_close_matches(architecture, names)) or "none"
        raise ValueError(f"{library} has no classifier {architecture!r}; similar names: {similar}")


@torch.no_grad()
def _attach_classifier(
    network: nn.Module, num_classes: int, image_size: tuple[int, int]
) -> nn.Sequential:
    features = ClassifierAdapter(network)(torch.zeros(2, 3, *image_size))
    classifier = nn.Linear(features.shape[1], num_classes)
    return nn.Sequential(OrderedDict(center=CenterPixels(), network=network, fc=classifier))
