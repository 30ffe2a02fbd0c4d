"""MH-UI as a detection method: the entropy of the Dirichlet that is fitted to the heads."""

import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_core.models.adapter import create_probe_images
from mhui_core.models.layouts import FeatureLayout
from mhui_core.models.multihead import MultiHead
from mhui_core.models.taps import select_taps
from mhui_core.scores import MHUI_SCORES
from mhui_core.training.heads import train_heads
from mhui_core.training.recipes import HeadRecipe
from mhui_detector.method import ImageShape, SinglePassMethod, check_finite


class MultiHeadMethod(SinglePassMethod):
    """The base of the methods that put a classification head on every tap."""

    hidden_units: int

    def select_taps(self, classifier: nn.Module, image_shape: ImageShape) -> list[str]:
        return select_taps(classifier, image_shape)

    def attach(self, classifier: nn.Module, image_shape: ImageShape) -> None:
        super().attach(classifier, image_shape)
        self.attach_heads()

    def attach_heads(self) -> None:
        """Put an untrained head on each of `taps`."""
        probe_images = create_probe_images(self.image_shape).to(self.device)
        with torch.no_grad():
            class_count = self.classifier(probe_images).shape[1]
            self._model = MultiHead(
                self.classifier, class_count, self.taps or [], hidden_units=self.hidden_units
            ).eval()
            if not self.infers_layouts:
                self._model.layouts.update(dict.fromkeys(self._model.taps, FeatureLayout()))
            self._model.head_logits(probe_images)  # The lazy heads take their input sizes.
        self.heads = self._model.heads.requires_grad_(False)

    def fit_heads(self, images: Images, epochs: int) -> None:
        """Train new heads on `images` for `epochs`, and freeze them."""
        train_heads(self._model, images, HeadRecipe(epochs=epochs, batch_size=64), seed=self.seed)
        self.heads = self._model.heads.eval().requires_grad_(False)


class MHUI(MultiHeadMethod):
    """The paper's method. It needs no gradient of the classifier."""

    hidden_units = 128

    def fit(self, classifier: nn.Module, images: Images) -> None:
        super().fit(classifier, images)
        self.fit_heads(images, epochs=30)

    def examine(self, images: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._model.head_logits(images)
        check_finite(logits)
        return MHUI_SCORES["entropy"](logits.cpu().double().softmax(-1)).float(), logits
