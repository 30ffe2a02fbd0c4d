"""Validation of inputs that would otherwise give a silently wrong result."""

import math

import torch
from torch import Tensor

# Resizing and color transforms overshoot [0, 1] by rounding.
PIXEL_TOLERANCE = 1e-5


def check_images(images: Tensor) -> None:
    """Raise `ValueError` unless `images` are floats in [0, 1], (batch, channels, height, width)."""
    if not isinstance(images, Tensor) or images.ndim != 4 or len(images) == 0:
        actual = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise ValueError(
            f"images must be a non-empty tensor, batch × channels × height × width, not {actual}"
        )
    if images.shape[1] > 4 and images.shape[3] in (1, 3):
        raise ValueError(
            f"images of shape {tuple(images.shape)} have their channels last; "
            "pass images.permute(0, 3, 1, 2)"
        )
    if not images.is_floating_point():
        raise ValueError(f"images must be floats in [0, 1], not {images.dtype}; divide by 255")
    minimum, maximum = (bound.item() for bound in images.detach().aminmax())
    if not math.isfinite(maximum - minimum):
        raise ValueError("images contain NaN or infinite pixels")
    if minimum < -PIXEL_TOLERANCE or maximum > 1 + PIXEL_TOLERANCE:
        hint = "normalise inside the model instead, or in a Detector's preprocess"
        hint = "divide by 255" if minimum >= 0 and maximum > 4 else hint
        raise ValueError(
            f"pixels must lie in [0, 1], but span [{minimum:.4g}, {maximum:.4g}]; {hint}"
        )


def check_labels(labels: Tensor, image_count: int, class_count: int) -> None:
    """Raise `ValueError` unless `labels` are `image_count` indices below `class_count`."""
    if (
        not isinstance(labels, Tensor)
        or labels.shape != (image_count,)
        or labels.is_floating_point()
    ):
        raise ValueError(f"labels must be a tensor of {image_count} class indices, one per image")
    minimum, maximum = int(labels.min()), int(labels.max())
    if minimum < 0 or maximum >= class_count:
        raise ValueError(
            f"labels span {minimum} to {maximum}, but the classes are 0 to {class_count - 1}"
        )


def check_logits(logits: Tensor) -> None:
    """Raise `ValueError` unless `logits` are finite, (batch, classes), and not probabilities."""
    if not isinstance(logits, Tensor) or logits.ndim != 2 or logits.shape[1] < 2:
        actual = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise ValueError(f"the model must return logits, batch × two or more classes, not {actual}")
    if not logits.is_floating_point():
        raise ValueError(f"the model must return floating-point logits, not {logits.dtype}")
    if not logits.isfinite().all():
        raise ValueError("the model returns NaN or infinite logits")
    if _is_on_simplex(logits, tolerance=max(1e-4, torch.finfo(logits.dtype).eps)):
        raise ValueError("the model returns probabilities, not logits; remove its last softmax")


def check_epsilon(eps: float, name: str = "eps") -> None:
    """Raise `ValueError` unless `eps` lies in [0, 1]. The message calls it `name`."""
    if not 0 <= eps <= 1:
        raise ValueError(f"{name} is in pixel units, from 0 to 1 (8 levels are 8 / 255), not {eps}")


def check_positive(**counts: int) -> None:
    """Raise `ValueError`, naming the keyword, if any of `counts` is below 1."""
    for name, count in counts.items():
        if count < 1:
            raise ValueError(f"{name} must be at least 1, not {count}")


def validate_head_probabilities(probs: Tensor) -> Tensor:
    """Return `probs`, (..., heads, classes), in at least float32, which their variance needs."""
    if probs.ndim < 2 or probs.shape[-2] < 2:
        raise ValueError(
            "a Dirichlet needs at least two heads, shaped (..., heads, classes), "
            f"not {tuple(probs.shape)}"
        )
    probs = promote_to_float32(probs)
    if not torch.compiler.is_exporting() and not _is_on_simplex(probs, tolerance=1e-2):
        raise ValueError("each head's probabilities must be ≥ 0 and sum to 1; apply softmax first")
    return probs


def validate_concentrations(alpha: Tensor) -> Tensor:
    """Return `alpha` in at least float32. Raise `ValueError` if it is negative or not finite."""
    is_checkable = not torch.compiler.is_exporting() and alpha.numel()
    if is_checkable and not 0 <= alpha.min() <= alpha.max() < math.inf:
        raise ValueError("alpha must be finite and not negative, as dirichlet.fit returns it")
    return promote_to_float32(alpha)


def promote_to_float32(values: Tensor) -> Tensor:
    """Return `values` in float32, or unchanged if they are float64."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _is_on_simplex(values: Tensor, tolerance: float) -> bool:
    return bool((values >= 0).all() and ((values.sum(-1) - 1).abs() < tolerance).all())
