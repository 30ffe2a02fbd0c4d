"""Adversarial training (Madry et al., 2018): cross-entropy on clean images and their PGD copies."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhui_core.methods.base import Batch, Method
from mhui_core.utils.contexts import use_evaluation_mode


class AdversarialTraining(Method):
    """PGD takes `steps` steps within the L∞ budget `eps`, in pixel units."""

    def __init__(self, backbone: nn.Module, *, eps: float, steps: int) -> None:
        super().__init__(backbone)
        self.eps, self.steps = eps, steps

    def loss(self, batch: Batch) -> Tensor:
        batch = replace(batch, images=apply_random_filters(batch.images))
        images = torch.cat([batch.images, self.perturb_images(batch)])
        return F.cross_entropy(self.forward(images), batch.labels.repeat(2))

    def perturb_images(self, batch: Batch) -> Tensor:
        """Unlike `attacks.pgd`, this stays in the training precision and never synchronises."""
        low, high = (batch.images - self.eps).clamp(min=0), (batch.images + self.eps).clamp(max=1)
        images = low.lerp(high, torch.rand_like(low))
        with use_evaluation_mode(self):
            for _ in range(self.steps):
                loss = F.cross_entropy(self.forward(images.requires_grad_()), batch.labels)
                direction = torch.autograd.grad(loss, images)[0].sign()
                images = (images.detach() + 2 * self.eps / self.steps * direction).clamp(low, high)
        return images


def apply_random_filters(images: Tensor) -> Tensor:
    """Blur or sharpen a quarter of `images`, and change the brightness of a quarter.

    Otherwise ordinary filters would lower the network's confidence, and raise false alarms.
    """
    is_filtered, is_scaled, strength, gain = torch.rand(
        4, len(images), 1, 1, 1, dtype=images.dtype, device=images.device
    )
    padded = F.pad(images, [2] * 4, "replicate")
    blurred = F.avg_pool2d(F.avg_pool2d(padded, 3, stride=1), 3, stride=1)
    images = images.lerp(blurred, (is_filtered < 0.25) * (1.6 * strength - 0.6))
    gains: Tensor = 1 + (is_scaled < 0.25) * 0.8 * (gain - 0.5)
    return (images * gains).clamp(0, 1)
