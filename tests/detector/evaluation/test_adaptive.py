"""The adaptive attacks, on a linear detector whose exact robustness is known."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from mhui_core.data.images import Images
from mhui_detector.evaluation import AttackCondition, Evaluation, EvaluationProtocol
from mhui_detector.evaluation.adaptive import AdaptiveEvaluation
from mhui_detector.evaluation.adaptive_attacks import AdaptiveAttacker, SearchEffort
from mhui_detector.evaluation.protocol import ADAPTIVE_ATTACKS, WORST_CASE, WORST_CASE_DOUBLED

# Image i needs REQUIRED_LEVELS[i] on the robust head's pixels, and 1 or 2 on the other terms'.
REQUIRED_LEVELS = torch.tensor([1, 2, 3, 5, 7, 9])


class RowClassifier(nn.Module):
    """Reads row 0: class 1 or 2 wins once pixel 1 or 2 exceeds 129.5 levels."""

    def forward(self, images):
        return (255 * images[:, 0, 0] - 129.5) * torch.tensor([0.0, 1, 1])


class TwoTermMethod:
    """The robust term reads row 1 and can only pass class 2. The other term reads row 2."""

    classifier = RowClassifier()

    def score_classes(self, images):
        return (127.5 - 255 * images[:, 0, 1]) + torch.tensor([-99, 99, 0])

    def examine_terms(self, images):
        image_score = 255 * images[:, 0, 2, 0] - 127.5
        return self.score_classes(images), image_score, self.classifier(images)

    def examine(self, images):
        class_scores, image_score, logits = self.examine_terms(images)
        predicted_score = class_scores.gather(1, logits.argmax(1, keepdim=True))[:, 0]
        return predicted_score.maximum(image_score), logits[:, None]


def create_images():
    pixels = torch.full((len(REQUIRED_LEVELS), 3, 3, 1), 128, dtype=torch.uint8)
    pixels[:, 1, 2, 0] = 128 - REQUIRED_LEVELS
    return Images(pixels, torch.zeros(len(pixels), dtype=torch.int64))


def run_attack(name, levels):
    images, effort = create_images(), SearchEffort(steps=10, restarts=2, queries=150)
    attacker = AdaptiveAttacker(TwoTermMethod(), 0, torch.tensor([-4.0]), effort)
    return attacker.run(name, images.floats(), images.labels, levels / 255)


def create_adaptive_evaluation(method, effort, image_count=9):
    detector = SimpleNamespace(
        fitted_method=method, threshold=0, score=lambda images: method.examine(images)[0]
    )
    protocol = EvaluationProtocol([AttackCondition("fgsm", 1 / 255)])
    evaluation = Evaluation(RowClassifier(), {"linear": detector}, create_images(), protocol)
    return AdaptiveEvaluation(evaluation, [2 / 255, 4 / 255, 16 / 255], image_count, effort)


@settings(max_examples=20)
@given(name=st.sampled_from(list(ADAPTIVE_ATTACKS)), levels=st.integers(1, 10))
def test_no_attack_claims_an_impossible_success(name, levels):
    assert not run_attack(name, levels)[levels < REQUIRED_LEVELS].any()


@pytest.mark.parametrize("name", ["multi_target_pgd", "joint_apgd", "joint_square"])
@pytest.mark.parametrize("levels", [2, 5])
def test_attack_finds_every_possible_success(name, levels):
    assert torch.equal(run_attack(name, levels), levels >= REQUIRED_LEVELS)


def test_attack_on_the_robust_head_alone_is_granted_the_prediction():
    assert run_attack("multi_target_pgd", 1)[0] and not run_attack("joint_apgd", 1).any()


def test_worst_case_is_exact_and_bounds_every_attack():
    adaptive = create_adaptive_evaluation(TwoTermMethod(), SearchEffort(4, 1, 4))
    rates = adaptive.tabulate("linear").pivot(index="epsilon", columns="attack", values="success")
    assert set(rates) == {*ADAPTIVE_ATTACKS, WORST_CASE, WORST_CASE_DOUBLED}
    for name in (WORST_CASE, WORST_CASE_DOUBLED):
        assert rates[name].tolist() == pytest.approx([100 / 3, 50, 100], abs=1e-3)
    assert rates.le(rates[WORST_CASE], axis=0).all(axis=None)
    assert all(rates[name].is_monotonic_increasing for name in rates)


def test_method_without_class_scores_gets_the_other_attacks():
    method = SimpleNamespace(examine=TwoTermMethod().examine)
    table = create_adaptive_evaluation(method, SearchEffort(4, 2, 4), 2).tabulate("linear")
    assert set(ADAPTIVE_ATTACKS) - set(table["attack"]) == {"multi_target_pgd"}
    assert set(table["images"]) == {2} and table["success"].iloc[-1] == 100


def test_each_search_runs_once(monkeypatch):
    calls = []

    def record_failure(attacker, name, images, labels, eps):
        calls.append((name, eps, attacker.effort))
        return torch.zeros(len(images), dtype=torch.bool)

    monkeypatch.setattr(AdaptiveAttacker, "run", record_failure)
    adaptive = create_adaptive_evaluation(TwoTermMethod(), SearchEffort(4, 1, 4))
    adaptive.tabulate("linear")
    assert len(calls) == len(set(calls)) == 2 * len(ADAPTIVE_ATTACKS) * len(adaptive.epsilons)
