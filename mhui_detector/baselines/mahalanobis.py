"""Mahalanobis distances to the nearest class mean, per layer (Lee et al., 2018).

    score = Σₗ ½ minₖ (zₗ − μₗₖ)ᵀ Sₗ⁻¹ (zₗ − μₗₖ)

zₗ is the channel mean of layer l, and Sₗ its within-class scatter matrix. The scores equal those of
pytorch-ood's MultiMahalanobis.
"""

import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_detector.baselines.features import FeatureMethod

RIDGE = 1e-6


class MultiMahalanobis(FeatureMethod):
    """The sum of all taps' distances, with equal weights."""

    def fit(self, classifier: nn.Module, images: Images) -> None:
        super().fit(classifier, images)
        layers = self.collect_features(images)
        classes, class_indices = images.labels.cpu().unique(return_inverse=True)
        min_count = max(features.shape[1] for features in layers) + len(classes)
        if len(images) < min_count:
            raise ValueError(
                f"the covariance of the widest tap needs {min_count} images, not {len(images)}; "
                "pass more images, or narrower taps"
            )
        self.whitenings, self.class_means = [], []
        for features in map(Tensor.double, layers):
            means = torch.stack([features[class_indices == k].mean(0) for k in range(len(classes))])
            residuals = features - means[class_indices]
            variances, directions = torch.linalg.eigh(residuals.T @ residuals)
            whitening = directions * (variances.clamp_min(0) + RIDGE).rsqrt()
            self.whitenings.append(whitening.float().to(self.device))
            self.class_means.append((means @ whitening).float().to(self.device))

    def compute_distances(self, features: list[Tensor]) -> Tensor:
        """Return half the squared distance to the nearest class, (batch, taps), of `features`."""
        distances = [
            torch.cdist(values @ whitening, means, compute_mode="donot_use_mm_for_euclid_dist")
            for values, whitening, means in zip(
                features, self.whitenings, self.class_means, strict=True
            )
        ]
        return torch.stack([distance.amin(1) for distance in distances], 1).square() / 2

    def score_features(self, features: list[Tensor], logits: Tensor) -> Tensor:
        return self.compute_distances(features).sum(1)
