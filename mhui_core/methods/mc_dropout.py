"""MC dropout (Gal and Ghahramani, 2016): the mean softmax of many thinned networks.

The backbones have no hidden linear layer, so dropout acts on the pooled features, and the trunk
runs once for all samples. The masks are drawn once and shared by all images: an image's score then
depends on nothing but the image, and an attack targets the same output that is scored.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhui_core.methods.base import Method
from mhui_core.models.adapter import compute_logits
from mhui_core.models.layers import remove_classifier
from mhui_core.utils.hardware import call_in_float32


class MCDropout(Method):
    """Averages `samples` dropout masks, each dropping a fraction `drop_rate` of the features."""

    masks: Tensor

    def __init__(self, backbone: nn.Module, *, drop_rate: float, samples: int) -> None:
        super().__init__(backbone)
        self.fc = remove_classifier(backbone)
        self.drop_rate = drop_rate
        self.register_buffer(
            "masks", F.dropout(torch.ones(samples, self.fc.in_features), drop_rate)
        )

    def forward(self, images: Tensor) -> Tensor:
        return call_in_float32(self._classify, compute_logits(self.backbone, images))

    def _classify(self, features: Tensor) -> Tensor:
        if self.training:
            return self.fc.forward(F.dropout(features, self.drop_rate))
        return compute_log_mean_softmax(self.fc(features[:, None] * self.masks))


def compute_log_mean_softmax(logits: Tensor) -> Tensor:
    """Return the log of the mean softmax: (batch, samples, classes) → (batch, classes)."""
    return logits.log_softmax(-1).logsumexp(1) - math.log(logits.shape[1])
