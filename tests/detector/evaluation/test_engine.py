"""The engine, on a classifier and a detector whose outputs are known in closed form."""

import json
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score
from torch import nn

from mhui_core.data.images import Images
from mhui_detector.evaluation import (
    AttackCondition,
    Evaluation,
    EvaluationProtocol,
    EvaluationSummary,
    summarize_evaluation,
)
from mhui_detector.evaluation.corruptions import apply_corruption
from mhui_detector.evaluation.engine import Variant


class BrightnessClassifier(nn.Module):
    """Predicts class 1 if the mean value exceeds 0.5."""

    def forward(self, images):
        margin = 20 * (images.mean((1, 2, 3)) - 0.5)
        return torch.stack([-margin, margin], 1)


def compute_roughness(images):
    return images.diff(dim=3).abs().mean((1, 2, 3))


def create_evaluation(protocol, channel_count=3, image_count=24, seed=0):
    generator = torch.Generator().manual_seed(0)
    offsets = torch.linspace(-12, 12, image_count).view(-1, 1, 1, 1)
    noise = torch.randint(-6, 7, (image_count, 8, 8, channel_count), generator=generator)
    images = Images(127.5 + offsets + noise, (offsets.flatten() > 0).long())
    detectors = {"roughness": SimpleNamespace(score=compute_roughness, threshold=0.015)}
    return Evaluation(BrightnessClassifier(), detectors, images, protocol, seed=seed)


@settings(max_examples=12)
@given(
    attack=st.sampled_from(["fgsm", "pgd"]),
    levels=st.integers(1, 40),
    channel_count=st.sampled_from([1, 3]),
    seed=st.integers(0, 99),
)
def test_attack_is_reproducible_and_within_its_budget(attack, levels, channel_count, seed):
    condition = AttackCondition(attack, levels / 255)
    protocol = EvaluationProtocol([condition], attack_options={"pgd": {"steps": 1}})
    first, second = (create_evaluation(protocol, channel_count, seed=seed) for _ in range(2))
    pixels = first.compute_images(Variant(condition)).pixels
    assert torch.equal(pixels, second.compute_images(Variant(condition)).pixels)
    assert (pixels.int() - first.clean.pixels).abs().max() == levels


@pytest.mark.parametrize("postprocessing", ["lossless", "jpeg_75", "brighter"])
def test_success_and_negatives_are_taken_after_postprocessing(postprocessing):
    condition = AttackCondition("fgsm", 8 / 255)
    evaluation = create_evaluation(EvaluationProtocol([condition], [postprocessing], []))
    (actual,) = summarize_evaluation(evaluation).attacks

    clean, classifier = evaluation.clean, evaluation.classifier
    negatives, adversarial = (
        Images(apply_corruption(images.pixels, postprocessing), clean.labels).floats()
        for images in (clean, evaluation.compute_images(Variant(condition)))
    )
    is_correct = classifier(clean.floats()).argmax(1) == clean.labels
    positives = adversarial[is_correct & (classifier(adversarial).argmax(1) != clean.labels)]
    scores = compute_roughness(torch.cat([negatives, positives]))
    expected_auroc = 100 * roc_auc_score(torch.arange(len(scores)) >= len(clean), scores)
    expected_rate = 100 * (compute_roughness(positives) > 0.015).double().mean().item()
    assert 0 < actual.success_count == len(positives) < len(clean)
    assert actual.auroc == pytest.approx(expected_auroc, abs=1)  # Rounding breaks ties.
    assert actual.detection_rate == pytest.approx(expected_rate, abs=1e-3)


@pytest.mark.parametrize("channel_count", [1, 3])
def test_summary_round_trips_through_strict_json(channel_count):
    protocol = EvaluationProtocol.create_default((channel_count, 8, 8), epsilons=[16 / 255])
    summary = summarize_evaluation(create_evaluation(protocol, channel_count))
    text = json.dumps(summary.model_dump(), allow_nan=False)
    assert EvaluationSummary.model_validate_json(text) == summary
    assert not summary.warnings and len(summary.to_frame()) == 4
    assert summary.false_alarms["noise_8"] == 100 and summary.false_alarms["blur_1"] == 0


def test_summary_reports_that_too_few_attacks_succeeded():
    protocol = EvaluationProtocol.create_default((3, 8, 8), epsilons=[1 / 255], quick=True)
    summary = summarize_evaluation(create_evaluation(protocol, image_count=2))
    assert {(row.success_count, row.auroc) for row in summary.attacks} == {(0, None)}
    assert summary.get_mean_auroc() is None
    assert summary.warnings[0] in str(summary)
    json.dumps(summary.model_dump(), allow_nan=False)


@pytest.mark.parametrize(("size", "expected_levels"), [(32, {4, 8}), (224, {1, 4})])
def test_default_budgets_follow_the_image_size(size, expected_levels):
    conditions = EvaluationProtocol.create_default((3, size, size)).conditions
    assert {round(255 * epsilon) for _, epsilon in conditions} == expected_levels


@pytest.mark.parametrize(
    ("conditions", "postprocessing", "message"),
    [
        ([], ["lossless"], "conditions"),
        ([("pgd", 1 / 255)], ["jpeg"], "'jpeg'"),
        ([("pdg", 1 / 255)], ["lossless"], "'pdg'"),
        ([("pgd", 0.001)], ["lossless"], "levels"),
    ],
)
def test_invalid_protocol_is_rejected(conditions, postprocessing, message):
    with pytest.raises(ValueError, match=message):
        EvaluationProtocol(conditions, postprocessing)
