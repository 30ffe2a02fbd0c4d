"""The interface through which training and sweeps use a method."""

import math
from dataclasses import dataclass

from torch import Tensor, nn
from torch.nn import functional as F

from mhui_core.models.adapter import compute_logits


@dataclass(frozen=True)
class Batch:
    """The input of one training step: `images` (batch, channels, height, width) in [0, 1]."""

    images: Tensor
    labels: Tensor
    epoch: int = 0
    out_of_domain: Tensor | None = None
    """Shaped like `images`, for the methods that train on out-of-domain images."""


class Method(nn.Module):
    """A backbone trained by cross-entropy, as MH-UI's is. Other methods override what differs."""

    max_gradient_norm: float | None = None

    def __init__(self, backbone: nn.Module) -> None:
        super().__init__()
        self.backbone = backbone

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits, (batch, classes), which classify `images` and which attacks target."""
        return compute_logits(self.backbone, images)

    def head_logits(self, images: Tensor) -> Tensor:
        """Return every output that is scored, (batch, outputs, classes), with `forward`'s last."""
        return self.forward(images)[:, None]

    def peak_rates(self) -> dict[nn.Module, float]:
        """Return the upper limit of the learning rate for each part of the model."""
        return {self: math.inf}

    def prepare_fine_tuning(self) -> None:
        """Adapt a backbone that was pretrained with cross-entropy, before training starts."""

    def loss(self, batch: Batch) -> Tensor:
        """Return the scalar training loss of `batch`."""
        return F.cross_entropy(self.forward(batch.images), batch.labels)

    def checks(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """Return named boolean tensors, (batch,), whose means are logged after every epoch."""
        return {"accuracy": self.forward(images).argmax(-1) == labels}
