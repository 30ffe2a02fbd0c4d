"""The base of the baselines that read statistics of the classifier's feature maps."""

import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_core.models.adapter import adapt_classifier, create_probe_images
from mhui_core.models.layouts import get_network, infer_layouts
from mhui_core.models.taps import read_feature_maps, select_taps
from mhui_core.utils.hardware import get_model_device
from mhui_detector.method import ImageShape, SinglePassMethod

BATCH_SIZE = 100
# A wider layer is a flattened feature map, whose covariance no default sample can estimate.
MAX_CHANNELS = 4096


class FeatureMethod(SinglePassMethod):
    """A subclass implements `score_features`, and `reduce_maps` unless it uses channel means."""

    def select_taps(self, classifier: nn.Module, image_shape: ImageShape) -> list[str]:
        """Return every stage of a sequence of stages, and otherwise the ends of blocks."""
        model = get_network(classifier)
        children = {name: child for name, child in model.named_children() if [*child.parameters()]}
        stages = list(children)[:-1]
        is_staged = isinstance(model, nn.Sequential) and len(stages) > 1
        if is_staged and all([*children[name].children()] for name in stages):
            return stages
        taps = select_taps(classifier, image_shape)
        widths, _ = read_feature_maps(
            adapt_classifier(classifier),
            create_probe_images(image_shape).to(get_model_device(classifier)),
            infer_layouts(classifier, taps, image_shape),
            lambda _name, maps: maps.shape[1],
        )
        return [tap for tap, width in zip(taps, widths, strict=True) if width <= MAX_CHANNELS]

    def attach(self, classifier: nn.Module, image_shape: ImageShape) -> None:
        super().attach(classifier, image_shape)
        if not self.taps:
            raise ValueError(f"{type(self).__name__} needs at least one layer in taps")
        self._layouts = infer_layouts(self.classifier, self.taps, image_shape)

    def reduce_maps(self, maps: Tensor) -> Tensor:
        """Return (batch, features) statistics of one tap's `maps`, (batch, channels, h, w)."""
        return maps.float().mean((2, 3))

    def score_features(self, features: list[Tensor], logits: Tensor) -> Tensor:
        """Return the scores, (batch,), from each tap's `features` and from `logits`."""
        raise NotImplementedError

    def examine(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features, logits = self.read_features(images)
        return self.score_features(features, logits), logits[:, None]

    def read_features(self, images: Tensor) -> tuple[list[Tensor], Tensor]:
        """Return each tap's statistics and the logits of `images`, from one forward pass."""
        return read_feature_maps(
            self.classifier, images, self._layouts, lambda _name, maps: self.reduce_maps(maps)
        )

    @torch.no_grad()
    def collect_features(self, images: Images) -> list[Tensor]:
        """Return each tap's statistics of all `images`, (count, features), on the CPU."""
        batches = [
            [features.cpu() for features in self.read_features(batch)[0]]
            for batch, _ in images.iterate_batches(BATCH_SIZE, self.device)
        ]
        return [torch.cat(layer) for layer in zip(*batches, strict=True)]
