"""Baselines that read only the classifier's logits."""

import torch
from torch import Tensor

from mhui_core.methods.prior_network import compute_concentrations
from mhui_detector.method import SinglePassMethod


class MaxSoftmax(SinglePassMethod):
    """1 − the maximum softmax probability (Hendrycks and Gimpel, 2017)."""

    def examine(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classifier(images)
        # A float32 softmax would tie the most confident images at 1.
        return (1 - logits.cpu().double().softmax(-1).amax(-1)).float(), logits[:, None]


class MutualInformation(SinglePassMethod):
    """The mutual information of label and class probabilities (Malinin and Gales, 2019).

    It reads exp(logits) as a Dirichlet's concentrations, so it suits prior networks such as RKL.
    """

    def examine(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.classifier(images)
        alpha = compute_concentrations(logits)
        precision = alpha.sum(-1, keepdim=True)
        mean = alpha / precision
        terms = torch.digamma(alpha + 1) - torch.digamma(precision + 1) - mean.log()
        return (mean * terms).sum(-1).float(), logits[:, None]
