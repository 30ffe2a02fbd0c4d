import runpy
import sys
from functools import partial

import pytest
import torch
from torch import nn

import mhui_core as mh
from mhui_core.attacks.external import apgd, carlini_wagner, deepfool, square

EPS = 24 / 255
BOUNDED_ATTACKS = [partial(apgd, steps=10), partial(square, queries=200)]
ALL_ATTACKS = [carlini_wagner, deepfool, *(partial(attack, eps=EPS) for attack in BOUNDED_ATTACKS)]


@pytest.fixture
def attack_inputs():
    """A classifier in training mode, and images whose first label it gets wrong."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(48), nn.Linear(48, 3, bias=False))
    model[1].running_mean.fill_(0.5)
    model[1].running_var.fill_(0.01)
    images = torch.randint(96, 160, (12, 3, 4, 4)) / 255
    labels = model.eval()(images).argmax(1)
    labels[0] = (labels[0] + 1) % 3
    return model.train(), images, labels


@pytest.mark.parametrize("attack", ALL_ATTACKS)
def test_an_attack_succeeds_after_rounding_and_leaves_the_model_unchanged(attack, attack_inputs):
    model, images, labels = attack_inputs
    with torch.no_grad():
        adversarial = attack(model, images, labels)
    assert model.training and (model[1].running_mean == 0.5).all()
    assert torch.equal(adversarial[0], images[0])
    assert adversarial.min() >= 0 and adversarial.max() <= 1
    is_misclassified = model.eval()((255 * adversarial).round() / 255).argmax(1) != labels
    assert is_misclassified.sum() >= 11


@pytest.mark.parametrize("attack", BOUNDED_ATTACKS)
@pytest.mark.parametrize("eps", [0, EPS])
def test_a_bounded_attack_stays_within_epsilon(attack, eps, attack_inputs):
    perturbation = (attack(*attack_inputs, eps=eps) - attack_inputs[1]).abs().max()
    assert perturbation == pytest.approx(eps, abs=1e-6)


@pytest.mark.parametrize("attack", BOUNDED_ATTACKS)
def test_the_callers_seed_determines_the_result_and_is_not_reset(attack, attack_inputs):
    def run(seed):
        torch.manual_seed(seed)
        return attack(*attack_inputs, eps=EPS), torch.rand(())

    (first, next_first), (again, _), (other, next_other) = run(1), run(1), run(2)
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert next_first != next_other


def test_a_failed_cw_attack_returns_the_input(attack_inputs):
    assert torch.equal(
        carlini_wagner(*attack_inputs, steps=1, searches=1, confidence=50), attack_inputs[1]
    )


@pytest.mark.parametrize("attack", ALL_ATTACKS)
def test_invalid_input_is_an_error(attack, attack_inputs):
    model, images, labels = attack_inputs
    with pytest.raises(ValueError, match="divide by 255"):
        attack(model, 255 * images, labels)
    with pytest.raises(ValueError, match="probabilities"):
        attack(model.append(nn.Softmax(1)), images, labels)


def test_a_missing_library_names_the_extra(attack_inputs, monkeypatch):
    monkeypatch.setitem(sys.modules, "foolbox.attacks.deepfool", None)
    with pytest.raises(ModuleNotFoundError, match=r"foolbox is not installed.*\[attacks\]"):
        runpy.run_path(mh.attacks.external.__file__)["deepfool"](*attack_inputs)
