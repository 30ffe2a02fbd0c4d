"""Prior networks trained by the reverse KL divergence (Malinin and Gales, 2019).

    loss = [KL(α(x) ‖ 1 + β·e_y) + γ·KL(α(x′) ‖ 1 + β′·e_y)] / max(β, β′)

In `RKL`, x′ is out of domain and β′ = 0. In `AdversarialRKL`, x′ is x after FGSM and β′ = 1.
"""

import torch
from torch import Tensor, nn

from mhui_core.attacks.base import compute_input_gradient
from mhui_core.methods.base import Batch
from mhui_core.methods.prior_network import (
    PriorNetwork,
    compute_concentrations,
    compute_kl_divergence,
    create_target,
)
from mhui_core.utils.contexts import use_evaluation_mode


class RKL(PriorNetwork):
    """`concentration` is β, and `ood_weight` is γ."""

    other_concentration = 0.0

    def __init__(self, backbone: nn.Module, *, concentration: float, ood_weight: float) -> None:
        super().__init__(backbone)
        self.concentration = concentration
        self.other_weight = ood_weight

    def loss(self, batch: Batch) -> Tensor:
        logits, other_logits = self.compute_paired_logits(batch, self.get_other_images(batch))
        divergence = _compute_reverse_kl(logits, batch.labels, self.concentration)
        other_divergence = _compute_reverse_kl(other_logits, batch.labels, self.other_concentration)
        scale = max(self.concentration, self.other_concentration)
        return (divergence + self.other_weight * other_divergence).mean() / scale

    def get_other_images(self, batch: Batch) -> Tensor | None:
        """Return x′, shaped like `batch.images`."""
        return batch.out_of_domain


class AdversarialRKL(RKL):
    """It trains on FGSM, the study's own attack, so it is reported apart from `RKL`.

    The adversarial images are clipped to valid pixels, like those that it is tested on.
    """

    other_concentration = 1.0

    def __init__(
        self, backbone: nn.Module, *, concentration: float, adversarial_weight: float
    ) -> None:
        super().__init__(backbone, concentration=concentration, ood_weight=adversarial_weight)

    def get_other_images(self, batch: Batch) -> Tensor:
        """Return FGSM images targeted at a random class, or untargeted if that is the label."""

        def compute_attack_loss(images: Tensor) -> Tensor:
            logits = self.forward(images)
            targets = torch.randint_like(batch.labels, logits.shape[1])
            distance = _compute_reverse_kl(logits, targets, self.concentration)
            return torch.where((targets == batch.labels).to(distance.device), distance, -distance)

        with use_evaluation_mode(self):
            direction = compute_input_gradient(compute_attack_loss, batch.images).sign()
        # The step sizes are in standard deviations of each colour channel.
        sizes = 0.004 + 0.15 * torch.randn_like(direction[:, :1, :1, :1]).abs()
        deviations = batch.images.std((0, 2, 3), keepdim=True)
        return (batch.images + sizes * deviations * direction).clamp(0, 1)


def _compute_reverse_kl(logits: Tensor, labels: Tensor, evidence: float) -> Tensor:
    alpha = compute_concentrations(logits)
    return compute_kl_divergence(alpha, create_target(alpha, labels, evidence))
