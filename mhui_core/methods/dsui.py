"""DS-UI (Xie et al., 2021): a last layer that is both a classifier and a Gaussian mixture.

    loss = cross-entropy(z) − q_y + ρ·Σ_{c≠y} q_c + γ·R

z are the classifier's logits, q is the mixture's posterior, and R keeps its variances from
shrinking. The first epoch uses the cross-entropy alone, and counts the labels for the priors.
The backbone keeps its ReLUs, so that every method gets the same one. Four more departures let it
converge in a short run on a narrow backbone: small initial means, `INITIAL_FEATURE_NORM`,
`PEAK_RATE` and `FULL_FEATURES`.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhui_core.methods.base import Batch, Method
from mhui_core.models.adapter import compute_logits
from mhui_core.models.layers import remove_classifier
from mhui_core.utils.hardware import call_in_float32

LOG_FLOOR = math.log(1e-8)
SLOPE = 0.2
# With BatchNorm's default gain of 1, every log-likelihood starts far below LOG_FLOOR, where the
# mixture has no gradient. This norm starts it near −5.
INITIAL_FEATURE_NORM = 4.5
# The authors' learning rate. Above it, Adam is unstable on these wide layers.
PEAK_RATE = 7.5e-4
# The authors' feature count. A narrower backbone gets a lower drop rate, so as many are kept.
FULL_FEATURES = 512


class MixtureLayer(nn.Module):
    """Diagonal Gaussians, `components` per class, whose means are also the classifier's weights."""

    label_counts: Tensor

    def __init__(self, features: int, classes: int, components: int) -> None:
        super().__init__()
        bound = (components * features) ** -0.5
        self.means = nn.Parameter(
            torch.empty(classes, components, features).uniform_(-bound, bound)
        )
        self.log_variances = nn.Parameter(torch.zeros(classes, components, features))
        self.weights = nn.Parameter(torch.ones(classes, components), requires_grad=components > 1)
        self.register_buffer("label_counts", torch.ones(classes))

    @property
    def priors(self) -> Tensor:
        """The class frequencies in the first epoch, (classes,)."""
        return self.label_counts / self.label_counts.sum()

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits z and each class's log-likelihood, both (batch, classes)."""
        # The Gaussians see the activated features too, as in the authors' released code.
        features = F.leaky_relu(features, SLOPE)
        logits = features @ (self.weights[..., None] * self.means).sum(1).T
        # The square (h − μ)² is expanded, so that no batch × classes × features tensor is made.
        precisions = (-self.log_variances).exp()
        exponents = (
            torch.einsum("bd,ckd->bck", features.square(), precisions)
            - 2 * torch.einsum("bd,ckd->bck", features, self.means * precisions)
            + (self.means.square() * precisions + self.log_variances).sum(-1)
        )
        return logits, (self.weights.log_softmax(1) - exponents / 2).logsumexp(-1)

    def compute_posterior_logits(self, log_likelihoods: Tensor) -> Tensor:
        """Return the logits of q, (batch, classes). Below `LOG_FLOOR`, q equals the priors."""
        return self.priors.log() + log_likelihoods.logaddexp(
            log_likelihoods.new_full((), LOG_FLOOR)
        )

    def compute_regularizer(self) -> Tensor:
        """Return R, a scalar that grows as the variances shrink."""
        component_priors = self.priors[:, None] * self.weights.softmax(1)
        return -(component_priors * self.log_variances.sum(-1)).sum() / 2


class DSUI(Method):
    """`negative_weight` is ρ, `variance_weight` is γ, and `components` counts per class."""

    def __init__(
        self,
        backbone: nn.Module,
        *,
        neck_units: int,
        drop_rate: float,
        components: int,
        negative_weight: float,
        variance_weight: float,
    ) -> None:
        super().__init__(backbone)
        replaced = remove_classifier(backbone)
        kept_count = (1 - drop_rate) * FULL_FEATURES
        self.neck = nn.Sequential(
            nn.BatchNorm1d(replaced.in_features),
            nn.Dropout(min(drop_rate, max(0, 1 - kept_count / replaced.in_features))),
            nn.Linear(replaced.in_features, neck_units),
            nn.BatchNorm1d(neck_units),
            nn.LeakyReLU(SLOPE),
            nn.Dropout(drop_rate),
            nn.Linear(neck_units, neck_units),
            output_norm := nn.BatchNorm1d(neck_units),
        )
        nn.init.constant_(output_norm.weight, INITIAL_FEATURE_NORM / neck_units**0.5)
        self.mixture = MixtureLayer(neck_units, replaced.out_features, components)
        self.negative_weight = negative_weight
        self.variance_weight = variance_weight

    def peak_rates(self) -> dict[nn.Module, float]:
        return {self.backbone: math.inf, self.neck: PEAK_RATE, self.mixture: PEAK_RATE}

    def _compute_outputs(self, images: Tensor) -> tuple[Tensor, Tensor]:
        return call_in_float32(
            self.mixture.forward, self.neck(compute_logits(self.backbone, images))
        )

    def forward(self, images: Tensor) -> Tensor:
        return self._compute_outputs(images)[0]

    def head_logits(self, images: Tensor) -> Tensor:
        """Return (batch, 2, classes): the mixture's logits, then the classifier's."""
        logits, log_likelihoods = self._compute_outputs(images)
        return torch.stack([self.mixture.compute_posterior_logits(log_likelihoods), logits], dim=1)

    def loss(self, batch: Batch) -> Tensor:
        mixture_logits, logits = self.head_logits(batch.images).unbind(1)
        cross_entropy = F.cross_entropy(logits, batch.labels)
        if batch.epoch == 0:
            self.mixture.label_counts += F.one_hot(batch.labels, logits.shape[1]).sum(0)
            return cross_entropy
        true_class_posterior = mixture_logits.softmax(1).gather(1, batch.labels[:, None]).mean()
        dual = -true_class_posterior + self.negative_weight * (1 - true_class_posterior)
        return cross_entropy + dual + self.variance_weight * self.mixture.compute_regularizer()

    def checks(self, images: Tensor, labels: Tensor) -> dict[str, Tensor]:
        logits, log_likelihoods = self._compute_outputs(images)
        return {
            "accuracy": logits.argmax(-1) == labels,
            "mixture_accuracy": self.mixture.compute_posterior_logits(log_likelihoods).argmax(-1)
            == labels,
            "at_floor": log_likelihoods.amax(-1) < LOG_FLOOR,
        }
