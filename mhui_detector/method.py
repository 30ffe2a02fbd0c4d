"""The interface of a detection method: `fit(classifier, images)`, then `score(images)`."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_core.models.adapter import ClassifierAdapter
from mhui_core.models.inference import fuse_for_inference
from mhui_core.utils.hardware import get_model_device
from mhui_detector.registry import DETECTORS

ImageShape = tuple[int, int, int]
# Pixels per forward pass. On a CPU, few enough for the feature maps to stay in its cache.
CPU_CHUNK_PIXELS, ACCELERATOR_CHUNK_PIXELS = 2**16, 2**22
# `Detector` sets these attributes, so they are not part of a method's fitted state.
_SETTINGS = {"classifier", "image_shape", "taps", "seed", "epochs", "infers_layouts"}


class DetectionMethod:
    """An uncalibrated score. A subclass implements `score`, and `fit` if it learns anything.

    `self.classifier` maps images in [0, 1] to logits. Public attributes that are tensors, lists of
    tensors, numbers or modules are saved with the detector. Create modules in `__init__` or
    `attach`, so that they exist when it is loaded.
    """

    classifier: ClassifierAdapter
    image_shape: ImageShape
    taps: list[str] | None = None
    seed = 0
    epochs = 15
    infers_layouts = True
    calibrates_post_processing = False

    def fit(self, classifier: nn.Module, images: Images) -> None:
        """Learn from the clean, labelled `images` of `classifier`."""
        if classifier is not getattr(self, "classifier", None):
            self.attach(classifier, get_image_shape(images))

    def calibrate(self, images: Images) -> None:
        """Learn from the held-out clean `images`, before their scores set the threshold."""

    def score(self, images: Tensor) -> Tensor:
        """Return a score per image, (batch,); higher means adversarial.

        `images` has shape (batch, channels, height, width), in [0, 1], on the classifier's device.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement score(images)")

    def examine(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores of `images` and the logits, (batch, heads, classes).

        The classifier is the last head. `SinglePassMethod` saves the second forward pass.
        """
        return self.score(images), self.classifier(images)[:, None]

    def score_warped(self, images: Tensor, warped_images: Tensor) -> Tensor:
        """Return the scores of `images` when the classifier receives `warped_images` instead."""
        return self.score(warped_images)

    def score_post_processed(self, images: Tensor, former_predictions: Tensor) -> Tensor:
        """Return the scores that count as false alarms, for clean `images` after a codec or filter.

        `former_predictions`, (batch,), are the classifier's before that step.
        """
        return self.score(images)

    def select_taps(self, classifier: nn.Module, image_shape: ImageShape) -> list[str]:
        """Return the names of the layers of `classifier` that the method reads by default."""
        return []

    def attach(self, classifier: nn.Module, image_shape: ImageShape) -> None:
        """Bind to `classifier`, for images of (channels, height, width) `image_shape`.

        `Detector` calls it before `fit` and before `load_state_dict`.
        """
        if self.taps is None:
            self.taps = self.select_taps(classifier, image_shape)
        self.classifier = fuse_for_inference(classifier, image_shape, self.taps)
        self.image_shape = image_shape

    @property
    def device(self) -> torch.device:
        """The classifier's device."""
        return get_model_device(self.classifier)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the fitted state as named tensors."""
        state = {}
        for name, value in vars(self).items():
            if not _is_state_attribute(name):
                continue
            match value:
                case Tensor():
                    state[name] = value.detach()
                case nn.Module():
                    state |= value.state_dict(prefix=f"{name}.")
                case float():
                    state[f"{name}.item"] = torch.tensor(value, dtype=torch.float64)
                case int():
                    state[f"{name}.item"] = torch.tensor(value)
                case [*items] if all(isinstance(item, Tensor) for item in items):
                    state |= {f"{name}.{index}": item.detach() for index, item in enumerate(items)}
        return state

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Restore the output of `state_dict` on the classifier's device."""
        attributes: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in state.items():
            name, _, suffix = key.partition(".")
            if not _is_state_attribute(name):  # A file could otherwise replace the classifier.
                raise ValueError(f"the tensor {key!r} is not part of a method's fitted state")
            attributes[name][suffix] = tensor
        for name, tensors in attributes.items():
            value: Any = getattr(self, name, None)
            if isinstance(value, nn.Module):
                value.load_state_dict(tensors)
                value = value.to(self.device).eval()
            elif "" in tensors:
                value = tensors[""].to(self.device)
            elif "item" in tensors:
                value = tensors["item"].item()
            elif all(map(str.isdecimal, tensors)):
                value = [tensors[str(index)].to(self.device) for index in range(len(tensors))]
            else:
                raise ValueError(f"{type(self).__name__} has no module {name!r} before fit")
            setattr(self, name, value)


class SinglePassMethod(DetectionMethod):
    """A method that implements `examine` instead of `score`, and so also returns the logits."""

    def score(self, images: Tensor) -> Tensor:
        return self.examine(images)[0]

    def examine(self, images: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError(f"{type(self).__name__} must implement examine(images)")


def create_method(name: str, **options: Any) -> DetectionMethod:
    """Return an unfitted instance of the registered method `name`, constructed with `options`."""
    method_class = DETECTORS[name].load()
    if not isinstance(method_class, type) or not hasattr(method_class, "score"):
        raise TypeError(
            f"detector {name!r} must be a class with fit(classifier, images) and score(images)"
        )
    if not issubclass(method_class, DetectionMethod):
        method_class = type(method_class.__name__, (method_class, DetectionMethod), {})
    signature = inspect.signature(method_class)
    try:
        signature.bind(**options)
    except TypeError as error:
        names = ", ".join(signature.parameters) or "none"
        raise TypeError(f"method {name!r} {error}; its options: {names}") from None
    method: DetectionMethod = method_class(**options)
    return method


def examine_in_chunks(method: DetectionMethod, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return `method.examine(images)` on the device of `images`, checked, and without autocast."""
    device = method.device
    outputs = []
    with torch.autocast(device.type, enabled=False):
        for chunk in images.split(get_chunk_size(device, images[0, 0].numel())):
            scores, logits = method.examine(chunk.to(device, torch.float32))
            scores = torch.as_tensor(scores)
            if scores.shape != (len(chunk),):
                raise ValueError(
                    f"{type(method).__name__}.score must return shape ({len(chunk)},), "
                    f"not {tuple(scores.shape)}"
                )
            outputs.append((scores, logits))
    scores, logits = map(torch.cat, zip(*outputs, strict=True))
    check_finite(logits)
    check_finite(scores)
    is_double = scores.dtype == torch.float64 and not images.is_mps
    dtype = torch.float64 if is_double else torch.float32
    return scores.to(images.device, dtype), logits.to(images.device)


def get_chunk_size(device: torch.device, pixel_count: int) -> int:
    """Return the number of images of `pixel_count` pixels per forward pass on `device`."""
    chunk_pixels = CPU_CHUNK_PIXELS if device.type == "cpu" else ACCELERATOR_CHUNK_PIXELS
    return max(4, chunk_pixels // pixel_count)


def get_image_shape(images: Images) -> ImageShape:
    """Return (channels, height, width) of `images`."""
    _, height, width, channels = images.pixels.shape
    return channels, height, width


def count_pixels(images: Images) -> int:
    """Return height × width of `images`."""
    return images.pixels.shape[1] * images.pixels.shape[2]


def check_finite(values: Tensor) -> None:
    """Raise ValueError if the logits or scores `values` hold NaN, which no threshold would flag."""
    if not torch.compiler.is_exporting() and not values.isfinite().all():
        raise ValueError("the classifier or the score is NaN or infinite for these images")


def _is_state_attribute(name: str) -> bool:
    return name not in _SETTINGS and not name.startswith("_")
