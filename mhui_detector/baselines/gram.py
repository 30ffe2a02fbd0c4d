"""Deviations of Gram matrices from their range in the predicted class (Sastry and Oore, 2020).

The statistics are the row sums of (Fᵖ Fᵖᵀ)^(1/p) for a layer's feature maps F. A layer's deviation
is divided by its mean on held-out images. The scores equal those of pytorch-ood's Gram.
"""

import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_detector.baselines.features import FeatureMethod

# On calibration images, powers up to 5 or 10 detect no more on average, and take far longer.
POWERS = (1, 2)
VALIDATION_FRACTION = 0.1


class Gram(FeatureMethod):
    """The sum of all taps' deviations. A class with no fitting image gets the range of all."""

    def reduce_maps(self, maps: Tensor) -> Tensor:
        statistics = []
        for power in POWERS:
            powered = maps.float() ** power
            row_sums = (powered * powered.sum(1, keepdim=True)).sum((2, 3))
            statistics.append(row_sums.sign() * row_sums.abs().clamp_min(1e-30) ** (1 / power))
        return torch.cat(statistics, 1)

    def fit(self, classifier: nn.Module, images: Images) -> None:
        super().fit(classifier, images)
        layers, labels = self.collect_features(images), images.labels.cpu()
        class_count = self.classifier(images[:1].to(self.device).floats()).shape[1]
        is_validation = torch.zeros(len(labels), dtype=torch.bool)
        for label in labels.unique():
            members = (labels == label).nonzero()[:, 0]
            shuffled = members[torch.randperm(len(members))]
            is_validation[shuffled[: int(VALIDATION_FRACTION * len(members))]] = True

        def compute_bounds(features: Tensor, reduction: str) -> Tensor:
            features = features[~is_validation]
            overall = getattr(features, reduction)(0).expand(class_count, -1)
            index = labels[~is_validation, None].expand_as(features)
            bounds: Tensor = overall.scatter_reduce(
                0, index, features, reduction, include_self=False
            )
            return bounds.to(self.device)

        self.minima = [compute_bounds(features, "amin") for features in layers]
        self.maxima = [compute_bounds(features, "amax") for features in layers]
        held_out = [features[is_validation].to(self.device) for features in layers]
        means = self._compute_deviations(held_out, labels[is_validation].to(self.device)).mean(0)
        self.expected_deviations = torch.where(means > 0, means, 1)

    def score_features(self, features: list[Tensor], logits: Tensor) -> Tensor:
        deviations = self._compute_deviations(features, logits.argmax(1))
        return (deviations / self.expected_deviations).sum(1)

    def _compute_deviations(self, features: list[Tensor], classes: Tensor) -> Tensor:
        """Return how far `features` lie outside the range of their `classes`, (batch, taps)."""
        deviations = []
        for values, minima, maxima in zip(features, self.minima, self.maxima, strict=True):
            low, high = minima[classes], maxima[classes]
            below = (low - values).relu() / (low + 1e-6).abs()
            above = (values - high).relu() / (high + 1e-6).abs()
            deviations.append((below + above).sum(1))
        return torch.stack(deviations, 1)
