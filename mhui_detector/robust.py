"""The method `robust`: the attack head and the robust head, combined by their p-values.

    score = max(−log(p_robust / w), −log(p_attack / (1 − w)))

An image must pass both heads, so a low score from one cannot offset a high score from the other.
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_core.models.adapter import adapt_classifier
from mhui_core.models.inference import fuse_for_inference
from mhui_core.utils.checks import check_positive
from mhui_detector import robust_head
from mhui_detector.attack_head.method import AttackHead
from mhui_detector.attack_head.training_attacks import is_large
from mhui_detector.method import ImageShape, count_pixels, get_chunk_size

# w, the robust head's part of the false alarms. Only it can resist an adaptive attacker.
ROBUST_WEIGHT = 0.75
# The attack head's score is a z-score. This tangent to its term passes through z = 2.24, where the
# term is −log 0.05; a fit to pristine images would be too steep for compressed ones.
ATTACK_SLOPE, ATTACK_INTERCEPT = 2.6, -2.83
# The robust head's p-values come from an exponential fit to this fraction of its clean scores.
TAIL_FRACTION = 0.1
MIN_TAIL_SCALE = 1e-3


class RobustMethod(AttackHead):
    """`fit` fine-tunes a copy of the classifier against PGD for `robust_epochs`.

    `eps` is that attack's L∞ budget in pixel units: 4/255 by default, and 1/255 from 96×96 pixels
    on. With `bundled_network`, the bundled CIFAR-10 network replaces the copy, and is not trained.
    """

    def __init__(
        self, *, eps: float | None = None, robust_epochs: int = 3, bundled_network: bool = False
    ) -> None:
        check_positive(robust_epochs=robust_epochs)
        if eps is not None and not 0 < eps < 1:
            raise ValueError(f"eps is in pixel units between 0 and 1, such as 4 / 255, not {eps}")
        if eps is not None and bundled_network:
            raise ValueError("eps has no effect with bundled_network=True; omit one of them")
        self._eps, self._robust_epochs, self._is_bundled = eps, robust_epochs, bundled_network
        # The (slope, intercept) that map the robust network's loss to its term.
        self.robust_tail = torch.tensor([1.0, 0])

    def attach(self, classifier: nn.Module, image_shape: ImageShape) -> None:
        super().attach(classifier, image_shape)
        if self._is_bundled:
            task = self.classifier.probe(image_shape).shape[1], tuple(image_shape)
            if task != (robust_head.BUNDLED_CLASSES, robust_head.BUNDLED_IMAGE_SHAPE):
                raise ValueError(
                    "bundled_network=True needs a CIFAR-10 classifier, "
                    "not one with {} classes and images of shape {}".format(*task)
                )
            self.robust_network = robust_head.load_bundled_network().to(self.device)
        else:
            self.robust_network = robust_head.TrainableCopy(adapt_classifier(classifier).original)

    def fit(self, classifier: nn.Module, images: Images) -> None:
        super().fit(classifier, images)
        if not self._is_bundled:
            eps = self._eps or (1 if is_large(self.image_shape) else 4) / 255
            robust_head.fine_tune_network(
                self.robust_network, images, eps=eps, epochs=self._robust_epochs, seed=self.seed
            )
        self._freeze_robust_network()

    @torch.no_grad()
    def calibrate(self, images: Images) -> None:
        """Fit the robust head's p-values to the held-out clean `images`."""
        chunk_size = get_chunk_size(self.device, count_pixels(images))
        losses = [
            _select_predicted(self._compute_losses(batch), self.classifier(batch))
            for batch, _ in images.iterate_batches(chunk_size, self.device)
        ]
        self.robust_tail = fit_exponential_tail(torch.cat(losses), ROBUST_WEIGHT)

    def examine(self, images: Tensor) -> tuple[Tensor, Tensor]:
        scores, logits = super().examine(images)
        robust_terms = _select_predicted(self.score_classes(images), logits[:, -1])
        return robust_terms.maximum(_compute_attack_terms(scores)), logits

    def score_classes(self, images: Tensor) -> Tensor:
        """Return the robust head's term, (batch, classes), for each possible prediction."""
        return self.robust_tail[0] * self._compute_losses(images) + self.robust_tail[1]

    def examine_terms(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return `score_classes`, the attack head's term, (batch,), and the classifier's logits."""
        scores, logits = super().examine(images)
        return self.score_classes(images), _compute_attack_terms(scores), logits[:, -1]

    def score_warped(self, images: Tensor, warped_images: Tensor) -> Tensor:
        attack_terms = _compute_attack_terms(super().score_warped(images, warped_images))
        logits = self.classifier(warped_images)
        return _select_predicted(self.score_classes(warped_images), logits).maximum(attack_terms)

    def score_post_processed(self, images: Tensor, former_predictions: Tensor) -> Tensor:
        """Omit the robust head where the codec or filter has changed the prediction.

        That head is there to flag such changes, whatever their cause. A blur changes so many
        predictions that a threshold which passes them would pass attacks too.
        """
        class_terms, attack_terms, logits = self.examine_terms(images)
        scores = _select_predicted(class_terms, logits).maximum(attack_terms)
        return scores.where(logits.argmax(1) == former_predictions, attack_terms)

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """The bundled detectors omit the robust network, which `attach` has loaded."""
        super().load_state_dict(state)
        self._freeze_robust_network()

    def _freeze_robust_network(self) -> None:
        self.robust_network.eval().requires_grad_(False)
        self._fused_network = fuse_for_inference(self.robust_network, self.image_shape)

    def _compute_losses(self, images: Tensor) -> Tensor:
        logits: Tensor = self._fused_network(images)
        return -logits.log_softmax(1)


def fit_exponential_tail(clean_scores: Tensor, weight: float) -> Tensor:
    """Return the (slope, intercept) that map a score to −log(p-value / `weight`).

    Unlike ranks, this has a gradient, and extends beyond the highest of `clean_scores`.
    """
    start = clean_scores.quantile(1 - TAIL_FRACTION)
    scale = (clean_scores[clean_scores >= start] - start).mean().clamp_min(MIN_TAIL_SCALE)
    return torch.stack([1 / scale, math.log(weight / TAIL_FRACTION) - start / scale])


def _compute_attack_terms(scores: Tensor) -> Tensor:
    return ATTACK_SLOPE * scores + ATTACK_INTERCEPT


def _select_predicted(class_scores: Tensor, logits: Tensor) -> Tensor:
    return class_scores.gather(1, logits.argmax(1, keepdim=True))[:, 0]
