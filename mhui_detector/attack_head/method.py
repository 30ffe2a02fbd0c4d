"""The attack head as a detection method."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_core.models.adapter import adapt_classifier, create_probe_images
from mhui_detector.attack_head.examples import iterate_examples
from mhui_detector.attack_head.format_1 import Format1Network
from mhui_detector.attack_head.head_statistics import (
    SCALE_STATISTIC_COUNT,
    accepts_downscaled_images,
    compute_head_statistics,
    compute_scale_statistics,
    count_head_statistics,
    downscale_images,
)
from mhui_detector.attack_head.network import AttackNetwork
from mhui_detector.attack_head.sources import create_sources, get_batch_size
from mhui_detector.attack_head.training import KIND_COUNT, train_encoder, train_output
from mhui_detector.attack_head.training_attacks import is_large
from mhui_detector.method import ImageShape
from mhui_detector.mhui import MultiHeadMethod

# With more classes, a fit has too few images of each to train classification heads.
MAX_CLASSES_WITH_HEADS = 100
MAX_HEAD_IMAGES = 10_000


class AttackHead(MultiHeadMethod):
    """A network trained on attacks that `fit` generates, before and after codecs and filters.

    Its score is the log-odds of an attack, standardised for the image's kind of file. Without
    taps, a pass of the classifier over a downscaled image replaces the classification heads.
    """

    hidden_units = 64
    calibrates_post_processing = True
    network: AttackNetwork | Format1Network

    def select_taps(self, classifier: nn.Module, image_shape: ImageShape) -> list[str]:
        """Return no taps for large images or many classes, where heads cost more than they give."""
        class_count = adapt_classifier(classifier).probe(image_shape).shape[1]
        if is_large(image_shape) or class_count > MAX_CLASSES_WITH_HEADS:
            return []
        return super().select_taps(classifier, image_shape)

    def attach_heads(self) -> None:
        if self.taps:
            super().attach_heads()
        else:
            probe_images = create_probe_images(self.image_shape).to(self.device)
            self._keeps_size = not accepts_downscaled_images(self.classifier, probe_images)

    def fit(self, classifier: nn.Module, images: Images) -> None:
        super().fit(classifier, images)
        if self.taps:
            # The heads agree too well on their own training images, so the examples use the others.
            attacked_count = unseen_count = len(images) - min(len(images) // 2, MAX_HEAD_IMAGES)
            self.fit_heads(images[unseen_count:], epochs=10)
        else:
            attacked_count, unseen_count = len(images) // 3, len(images)
        sources = create_sources(self.classifier, images, attacked_count)
        network = AttackNetwork(self.image_shape[0], self._count_statistics(), KIND_COUNT)
        network.to(self.device).to(memory_format=torch.channels_last)
        train_encoder(network, sources, epochs=self.epochs, seed=self.seed)
        batch_size = get_batch_size(images, self.device)
        examples = iterate_examples(sources, self._compute_statistics, unseen_count, batch_size)
        train_output(network, examples, seed=self.seed)
        network.freeze()
        self.network = network

    def examine(self, images: Tensor) -> tuple[Tensor, Tensor]:
        statistics, logits = self._compute_statistics(images)
        return self.network(images, statistics), logits

    def score_warped(self, images: Tensor, warped_images: Tensor) -> Tensor:
        """Read the residual from the unwarped `images`, since interpolation changes it."""
        scores: Tensor = self.network(images, self._compute_statistics(warped_images)[0])
        return scores

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        sizes = self.image_shape[0], self._count_statistics()
        if (knots := state.get("network.alignment.knots")) is None:
            self.network = Format1Network(*sizes)
        else:
            self.network = AttackNetwork(*sizes, kind_count=len(knots))
        super().load_state_dict(state)
        self.network.freeze()

    def _count_statistics(self) -> int:
        return count_head_statistics(self._model.num_heads) if self.taps else SCALE_STATISTIC_COUNT

    def _compute_statistics(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the statistics, (batch, statistics), and the logits, (batch, heads, classes)."""
        if self.taps:
            head_logits = self._model.head_logits(images)
            return compute_head_statistics(head_logits), head_logits
        logits = self.classifier(images)
        downscaled_logits = self.classifier(downscale_images(images, keep_size=self._keeps_size))
        return compute_scale_statistics(downscaled_logits, logits), logits[:, None]
