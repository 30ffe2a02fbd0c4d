"""Dirichlet prior network (Malinin and Gales, 2018), trained by the forward KL divergence.

    loss = KL(t ‖ α(x)) + γ·KL(1 ‖ α(x_ood)) + λ·cross-entropy

The target t is 1 for every wrong class and sums to max(100, 10·classes).
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhui_core.methods.base import Batch
from mhui_core.methods.prior_network import (
    PriorNetwork,
    compute_concentrations,
    compute_kl_divergence,
    create_target,
)


class DPN(PriorNetwork):
    """`ood_weight` is γ, and `cross_entropy_weight` is λ."""

    def __init__(
        self, backbone: nn.Module, *, ood_weight: float, cross_entropy_weight: float
    ) -> None:
        super().__init__(backbone)
        self.ood_weight = ood_weight
        self.cross_entropy_weight = cross_entropy_weight

    def loss(self, batch: Batch) -> Tensor:
        logits, ood_logits = self.compute_paired_logits(batch, batch.out_of_domain)
        alpha, ood_alpha = compute_concentrations(logits), compute_concentrations(ood_logits)
        class_count = logits.shape[1]
        target = create_target(alpha, batch.labels, max(100, 10 * class_count) - class_count)
        divergence = compute_kl_divergence(target, alpha) + self.ood_weight * compute_kl_divergence(
            torch.ones_like(alpha), ood_alpha
        )
        cross_entropy = F.cross_entropy(logits, batch.labels).to(alpha.device)
        return divergence.mean() + self.cross_entropy_weight * cross_entropy
