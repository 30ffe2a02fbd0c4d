"""The base of DPN and RKL, whose logits z parameterise a Dirichlet with α = exp(z)."""

import torch
from torch import Tensor
from torch.distributions import Dirichlet, kl_divergence
from torch.nn import functional as F

from mhui_core.methods.base import Batch, Method

LOGIT_LIMIT = 30


class PriorNetwork(Method):
    """Its scores use the Dirichlet's mean, α / α₀, which is the softmax."""

    max_gradient_norm = 10.0

    @torch.no_grad()
    def prepare_fine_tuning(self) -> None:
        """Divide the logits by 4, which changes no prediction.

        Cross-entropy leaves them near ±12, where the KL diverges; the targets lie in [0, 5].
        """
        for parameter in self.backbone.get_submodule("fc").parameters():
            parameter.div_(4)

    def compute_paired_logits(
        self, batch: Batch, other_images: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the logits of both batches from one pass, so that BatchNorm mixes them."""
        if other_images is None:
            raise ValueError(f"{type(self).__name__} needs out_of_domain images")
        logits, other_logits = self.forward(torch.cat([batch.images, other_images])).chunk(2)
        return logits, other_logits


def compute_concentrations(logits: Tensor) -> Tensor:
    """Return α = exp(`logits`) in float64, since the KL subtracts large log-gamma terms."""
    logits = logits.cpu() if logits.is_mps else logits  # MPS has no float64.
    return logits.double().clamp(-LOGIT_LIMIT, LOGIT_LIMIT).exp()


def create_target(alpha: Tensor, labels: Tensor, evidence: float) -> Tensor:
    """Return ones shaped like `alpha`, with `evidence` added at each image's label."""
    return 1 + evidence * F.one_hot(labels, alpha.shape[-1]).to(alpha)


def compute_kl_divergence(first: Tensor, second: Tensor) -> Tensor:
    """Return KL(Dir(`first`) ‖ Dir(`second`)), (batch,), for α of shape (batch, classes)."""
    return kl_divergence(*(Dirichlet(alpha, validate_args=False) for alpha in (first, second)))
