"""`Evaluation`: the images, predictions and scores from which every table is computed."""

from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from mhui_core.attacks.base import run_attack
from mhui_core.data.images import Images
from mhui_core.models.adapter import ClassifierAdapter
from mhui_core.models.inference import fuse_for_inference
from mhui_core.registry import ATTACKS
from mhui_core.utils.contexts import disable_tf32, use_seed
from mhui_core.utils.hardware import get_model_device
from mhui_detector.evaluation.corruptions import LOSSLESS, apply_corruption
from mhui_detector.evaluation.protocol import AttackCondition, EvaluationProtocol
from mhui_detector.method import count_pixels, get_image_shape

# Pixels per batch. On a CPU they bound the memory of a backward pass; an accelerator needs
# enough of them to amortize its kernel launches.
CPU_BATCH_PIXELS, ACCELERATOR_BATCH_PIXELS = 2**18, 2**21


class CalibratedDetector(Protocol):
    """The part of `Detector` that an evaluation uses."""

    @property
    def threshold(self) -> float: ...
    def score(self, images: Tensor) -> Tensor: ...


class Variant(NamedTuple):
    """The test images after the attack `condition`, if any, and then after `corruption`."""

    condition: AttackCondition | None = None
    corruption: str = LOSSLESS


CLEAN = Variant()


class Evaluation:
    """The `protocol`'s attacks on `classifier`, scored by each of `detectors`.

    `classifier` maps images in [0, 1] to logits. `images` are clean, have the labels that the
    attacks move away from, and are rounded to 8 bits. `seed` fixes the attacks' random draws.
    Results are computed on first use; a subclass stores them by overriding `run_stage`.
    """

    def __init__(
        self,
        classifier: nn.Module,
        detectors: Mapping[str, CalibratedDetector],
        images: Images,
        protocol: EvaluationProtocol,
        *,
        seed: int = 0,
    ) -> None:
        images.validate()
        pixels = images.pixels.cpu()
        if pixels.dtype != torch.uint8:
            pixels = pixels.float().round().byte()
        self.classifier, self.detectors, self.protocol = classifier, detectors, protocol
        self.clean, self.seed = Images(pixels, images.labels.cpu()), seed
        self.device = get_model_device(classifier)
        self._results: dict[tuple[str, Variant, str | None], Tensor] = {}
        self._last_corrupted: dict[Variant, Tensor] = {}

    @property
    def batch_size(self) -> int:
        """The number of images per forward pass."""
        is_cpu = self.device.type == "cpu"
        batch_pixels = CPU_BATCH_PIXELS if is_cpu else ACCELERATOR_BATCH_PIXELS
        return max(2, batch_pixels // count_pixels(self.clean))

    def list_variants(self) -> list[Variant]:
        """Return every variant that the protocol scores, the clean ones first."""
        protocol = self.protocol
        corruptions = dict.fromkeys([LOSSLESS, *protocol.corruptions, *protocol.postprocessing])
        return [Variant(None, name) for name in corruptions] + [
            Variant(condition, name)
            for condition in protocol.conditions
            for name in protocol.postprocessing
        ]

    def compute_images(self, variant: Variant) -> Images:
        """Return the 8-bit images of `variant`. No detector takes part in the attack."""
        condition, corruption = variant
        if corruption != LOSSLESS:
            # Only the latest are kept, so that memory does not grow with the number of variants.
            if variant not in self._last_corrupted:
                source = self.compute_images(Variant(condition)).pixels
                corrupt = partial(apply_corruption, source, corruption)
                self._last_corrupted = {variant: self.run_stage("corrupted", corrupt, variant)}
            return Images(self._last_corrupted[variant], self.clean.labels)
        if condition is None:
            return self.clean
        pixels = self._memoize_stage("adversarial", partial(self._run_attack, condition), variant)
        return Images(pixels, self.clean.labels)

    def predict_classes(self, variant: Variant = CLEAN) -> Tensor:
        """Return the classifier's predictions for `variant`, (images,)."""
        return self._memoize_stage(
            "predictions",
            lambda: self._map_batches(lambda x: self.fused_classifier(x).argmax(1), variant),
            variant,
        )

    def compute_is_correct(self, variant: Variant = CLEAN) -> Tensor:
        """Return whether each image of `variant` is classified correctly, (images,)."""
        return self.predict_classes(variant) == self.clean.labels

    def compute_is_successful(self, variant: Variant) -> Tensor:
        """Return whether each correctly classified image is misclassified in `variant`."""
        return self.compute_is_correct() & ~self.compute_is_correct(variant)

    def compute_scores(self, name: str, variant: Variant = CLEAN) -> Tensor:
        """Return the scores of `variant` under the detector `name`, (images,)."""
        return self._memoize_stage(
            "scores", lambda: self._map_batches(self.detectors[name].score, variant), variant, name
        )

    def compute_threshold(self, name: str) -> float:
        """Return the threshold of the detector `name`, which no test image influences."""
        return self._memoize_stage(
            "threshold",
            lambda: torch.tensor(self.detectors[name].threshold, dtype=torch.float64),
            CLEAN,
            name,
        ).item()

    @cached_property
    def fused_classifier(self) -> ClassifierAdapter:
        """The classifier, fused for inference where that reproduces its logits."""
        return fuse_for_inference(self.classifier, get_image_shape(self.clean))

    def run_stage(
        self,
        stage: str,
        compute: Callable[[], Tensor],
        variant: Variant,
        detector: str | None = None,
        **inputs: Any,
    ) -> Tensor:
        """Return `compute()`, seeded and in full precision.

        The result of `stage` depends only on `variant`, the name `detector` and `inputs`.
        """
        with use_seed(self.seed), disable_tf32(), torch.autocast(self.device.type, enabled=False):
            return compute()

    def _get_attacked_model(self, attack: str) -> nn.Module:
        return self.fused_classifier

    def _memoize_stage(
        self,
        stage: str,
        compute: Callable[[], Tensor],
        variant: Variant,
        detector: str | None = None,
    ) -> Tensor:
        if (key := (stage, variant, detector)) not in self._results:
            self._results[key] = self.run_stage(stage, compute, variant, detector)
        return self._results[key]

    def _run_attack(self, condition: AttackCondition) -> Tensor:
        name, epsilon = condition
        spec, model = ATTACKS[name], self._get_attacked_model(name)
        attack = partial(spec.load(), **self.protocol.attack_options.get(name, {}))
        batch_size = self.batch_size
        # The built-in attacks' batch sizes suit a CPU only.
        if self.device.type == "cpu" or name not in ATTACKS.reserved_names:
            batch_size = min(batch_size, spec.batch_size)
        parts = []
        for images, labels in self.clean.iterate_batches(batch_size, self.device):
            (adversarial,) = run_attack(attack, model, images, labels, [epsilon])
            parts.append((255 * adversarial).round().byte().cpu())
        return torch.cat(parts).permute(0, 2, 3, 1).contiguous()

    @torch.no_grad()
    def _map_batches(self, function: Callable[[Tensor], Tensor], variant: Variant) -> Tensor:
        batches = self.compute_images(variant).iterate_batches(self.batch_size, self.device)
        return torch.cat([function(images) for images, _ in batches]).cpu()
