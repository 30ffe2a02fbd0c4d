"""The networks and images that the project and its baselines are both timed on."""

from dataclasses import dataclass

import torch
from torch import nn

import mhui_core as mh
from mhui_core.registry import PRETRAINED

EPSILONS = [n / 40 for n in range(1, 21)]
HEAD_IMAGE_COUNT, HEAD_EPOCHS = 256, 10


@dataclass(frozen=True)
class Workload:
    """`scale` multiplies the number of images. A full-size network is the paper's."""

    backbone: str
    device: str = "cpu"
    is_full_size: bool = False
    scale: float = 1

    @property
    def batch_size(self) -> int:
        return 256 if self.is_full_size else 128

    @property
    def sweep_image_count(self) -> int:
        return round(self.scale * (100 if self.device == "cpu" else 2000))

    @property
    def training_image_count(self) -> int:
        return round(self.scale * (1280 if self.device == "cpu" else 25_600))

    def build_backbone(self, class_count: int = 10) -> nn.Module:
        size = PRETRAINED[self.backbone]
        width, stride = (1.0, 1) if self.is_full_size else (size.width, size.stem_stride)
        backbone = mh.build_backbone(self.backbone, class_count, width=width, stem_stride=stride)
        return backbone.to(self.device)


def load_images(count: int, side: int = 32) -> mh.Images:
    """Return `count` bundled images, repeated as needed and enlarged to `side` pixels."""
    images = mh.load_dataset("cifar10-sample").train
    images = images[torch.arange(count) % len(images)]
    pixels = images.pixels.repeat_interleave(side // 32, 1).repeat_interleave(side // 32, 2)
    return mh.Images(pixels, images.labels)
