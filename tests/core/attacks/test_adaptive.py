from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mhui_core.attacks.adaptive import adaptive_pgd
from mhui_core.attacks.gradient import fgsm

GRAY_IMAGES = torch.full((3, 1, 2, 2), 128) / 255
LABELS = torch.zeros(3, dtype=torch.long)


def classify(images):
    """Class 1 wins once the top row is 5 levels brighter in all."""
    brightness = (255 * images[:, 0, 0] - 128).sum(1)
    return torch.stack([torch.full_like(brightness, 4.5), brightness], 1)


def examine(images):
    """The detector reads only the first pixel, so an attack can use the second."""
    return SimpleNamespace(logits=classify(images), score=255 * images[:, 0, 0, 0] - 128)


@pytest.mark.parametrize("orthogonal", [False, True])
def test_evades_a_detector_that_flags_fgsm(orthogonal):
    model = torch.nn.Module()
    model.forward = classify
    assert (examine(fgsm(model, GRAY_IMAGES, LABELS, eps=8 / 255)).score > 7).all()
    actual = examine(adaptive_pgd(examine, GRAY_IMAGES, LABELS, eps=8 / 255, orthogonal=orthogonal))
    assert (actual.logits.argmax(1) == 1).all()
    assert (actual.score < 0.5).all()


@settings(max_examples=15)
@given(st.integers(0, 40), st.integers(1, 12), st.booleans())
def test_results_are_8_bit_images_within_epsilon_and_misclassified_or_unchanged(
    levels, steps, variant
):
    images = torch.randint(110, 140, (8, 1, 2, 2)) / 255
    labels = classify(images).argmax(1)
    with torch.inference_mode():
        adversarial = adaptive_pgd(
            examine, images, labels, eps=levels / 255, steps=steps, orthogonal=variant
        )
    assert (adversarial - images).abs().max() <= levels / 255 + 1e-6
    torch.testing.assert_close(adversarial, (255 * adversarial).round() / 255)
    is_misclassified = classify(adversarial).argmax(1) != labels
    assert torch.equal(adversarial[~is_misclassified], images[~is_misclassified])


def test_stops_once_every_score_is_below_the_threshold():
    calls = []

    def examine_and_count(images):
        calls.append(len(images))
        return examine(images)

    adversarial = adaptive_pgd(
        examine_and_count, GRAY_IMAGES, LABELS, eps=8 / 255, steps=50, threshold=100
    )
    assert (classify(adversarial).argmax(1) == 1).all()
    assert len(calls) < 5


def test_a_score_without_a_gradient_is_rejected():
    def examine_detached(images):
        return SimpleNamespace(logits=classify(images), score=examine(images).score.detach())

    with pytest.raises(ValueError, match="differentiable"):
        adaptive_pgd(examine_detached, GRAY_IMAGES, LABELS, eps=8 / 255)


def test_a_detector_is_equivalent_to_its_examine_method():
    actual, expected = (
        adaptive_pgd(target, GRAY_IMAGES, LABELS, eps=8 / 255)
        for target in (SimpleNamespace(examine=examine), examine)
    )
    assert actual.equal(expected)
