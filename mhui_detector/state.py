"""What a fit produces, and its conversion to and from named tensors."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from mhui_core.models.adapter import ClassifierAdapter, are_logits_close, create_probe_images
from mhui_core.utils.contexts import use_seed
from mhui_core.utils.hardware import get_model_device
from mhui_detector.fingerprint import compute_checksum
from mhui_detector.method import DetectionMethod, create_method, examine_in_chunks
from mhui_detector.serialization import METHOD_PREFIX, Metadata


@dataclass(frozen=True)
class FittedState:
    """A fitted `method` with its calibration, and what identifies its classifier."""

    metadata: Metadata
    method: DetectionMethod
    calibration_scores: Tensor
    probe_logits: Tensor


def serialize_state(state: FittedState) -> dict[str, Tensor]:
    """Return the tensors of `state`, or raise ValueError if they would not restore its scores."""
    method_tensors = state.method.state_dict()
    _check_restorable(state, method_tensors)
    tensors = {METHOD_PREFIX + name: tensor for name, tensor in method_tensors.items()}
    return tensors | {
        "calibration_scores": state.calibration_scores,
        "probe_logits": state.probe_logits,
    }


@torch.inference_mode(False)
def restore_state(
    metadata: Metadata, tensors: Mapping[str, Tensor], classifier: ClassifierAdapter, mismatch: str
) -> FittedState:
    """Invert `serialize_state`. `mismatch` is the error if `classifier` is not the fitted one."""
    method_tensors = {name.removeprefix(METHOD_PREFIX): tensor for name, tensor in tensors.items()}
    scores, logits = method_tensors.pop("calibration_scores"), method_tensors.pop("probe_logits")
    try:
        with use_seed(0):
            method = create_method(metadata.method, **metadata.options)
    except TypeError as error:
        raise ValueError(f"the saved detector cannot be restored: {error}") from error
    state = FittedState(metadata, method, scores, logits)
    _attach_classifier(state, method_tensors, classifier, mismatch)
    return state


@torch.inference_mode(False)
def reattach_state(state: FittedState, classifier: ClassifierAdapter) -> FittedState:
    """Return `state` bound to `classifier`, which may have moved to another device."""
    moved = replace(state, method=copy(state.method))
    mismatch = "the classifier has changed since the fit; call fit again"
    _attach_classifier(moved, state.method.state_dict(), classifier, mismatch)
    return moved


def _attach_classifier(
    state: FittedState, tensors: Mapping[str, Tensor], classifier: ClassifierAdapter, mismatch: str
) -> None:
    if compute_checksum(classifier.classifier) != state.metadata.classifier_checksum:
        raise ValueError(f"{mismatch} (the checksum of the weights differs)")
    with torch.autocast(get_model_device(classifier).type, enabled=False):
        if not are_logits_close(classifier.probe(state.metadata.image_shape), state.probe_logits):
            raise ValueError(
                f"{mismatch} (the logits differ; the same preprocess and hooks are required)"
            )
        _restore_method(state.method, state.metadata, classifier, tensors)


def _restore_method(
    method: DetectionMethod,
    metadata: Metadata,
    classifier: nn.Module,
    tensors: Mapping[str, Tensor],
) -> None:
    with use_seed(0):  # Initialising modules must not advance the caller's generator.
        method.taps, method.infers_layouts = metadata.taps, metadata.infers_layouts
        method.attach(classifier, metadata.image_shape)
        method.load_state_dict(tensors)


@torch.inference_mode(False)
@torch.no_grad()
def _check_restorable(state: FittedState, tensors: Mapping[str, Tensor]) -> None:
    """Raise ValueError unless a new instance of the method scores the same with `tensors`."""

    def compute_probe_scores(method: DetectionMethod) -> Tensor:
        with use_seed(0):
            return examine_in_chunks(method, create_probe_images(state.metadata.image_shape))[0]

    expected = compute_probe_scores(state.method)
    restored = create_method(state.metadata.method, **state.metadata.options)
    try:
        _restore_method(restored, state.metadata, state.method.classifier, tensors)
        torch.testing.assert_close(compute_probe_scores(restored), expected, rtol=1e-2, atol=1e-3)
    except (AssertionError, AttributeError, TypeError, ValueError) as error:
        raise ValueError(
            f"method {state.metadata.method!r} cannot be saved: keep its fitted state in public "
            f"tensor attributes, and call the classifier as self.classifier ({error})"
        ) from error
