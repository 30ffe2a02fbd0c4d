from copy import deepcopy

import foolbox
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mhui_core as mh
from mhui_core.utils.contexts import use_seed

ATTACKS = [mh.attacks.fgsm, mh.attacks.pgd]


def build_classifier():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Flatten(), nn.Linear(16, 3)
    )


def create_batch():
    return torch.rand(6, 3, 4, 4), torch.arange(6) % 3


def test_fgsm_equals_foolbox(googlenet, sample):
    images, labels = sample.test[:50].floats(), sample.test[:50].labels
    expected = foolbox.attacks.FGSM()(
        foolbox.PyTorchModel(googlenet, (0, 1), device="cpu"), images, labels, epsilons=8 / 255
    )[1]
    actual = mh.attacks.fgsm(googlenet, images, labels, eps=8 / 255)
    assert ((actual - expected).abs() < 1e-6).float().mean() > 0.999


def test_pgd_succeeds_at_least_as_often_as_fgsm(googlenet, sample):
    images, labels = sample.test[:30].floats(), sample.test[:30].labels
    fgsm, pgd = (
        (googlenet(attack(googlenet, images, labels, eps=4 / 255)).argmax(1) != labels).sum()
        for attack in ATTACKS
    )
    assert 15 < fgsm <= pgd
    assert pgd >= 29


@pytest.mark.parametrize("attack", ATTACKS)
@given(eps=st.floats(0, 1))
def test_stays_within_eps_and_valid_pixels(attack, eps):
    images, labels = create_batch()
    adversarial = attack(build_classifier(), images, labels, eps=eps)
    assert (adversarial - images).abs().max() <= eps + 1e-6
    assert 0 <= adversarial.min() <= adversarial.max() <= 1


@pytest.mark.parametrize("attack", ATTACKS)
def test_zero_eps_changes_nothing(attack):
    images, labels = create_batch()
    assert attack(build_classifier(), images, labels, eps=0).equal(images)


@pytest.mark.parametrize("attack", ATTACKS)
@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_leaves_the_model_unchanged(attack, context):
    model = build_classifier()
    model[2].eval()
    before = deepcopy(model)
    with context():
        attack(model, *create_batch(), eps=0.1)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_an_overconfident_model_is_still_attacked():
    model = nn.Sequential(nn.Flatten(), nn.Linear(1, 3, bias=False))
    model[1].weight.data = torch.tensor([[2000.0], [0], [0]])
    adversarial = mh.attacks.fgsm(model, torch.full((1, 1, 1, 1), 0.5), torch.tensor([0]), eps=0.1)
    assert adversarial.item() == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x, y: (4 * x - 2, y), "normalise inside the model"),
        (lambda x, y: (255 * x, y), "divide by 255"),
        (lambda x, y: ((255 * x).byte(), y), "floats in"),
        (lambda x, y: (x * torch.nan, y), "NaN"),
        (lambda x, y: (x[0], y), "batch × channels"),
        (lambda x, y: (x[:0], y[:0]), "non-empty"),
        (lambda x, y: (x, y + 1), "classes are 0 to 2"),
        (lambda x, y: (x, y[:2]), "one per image"),
    ],
)
def test_rejects_invalid_input(transform, message):
    with pytest.raises(ValueError, match=message):
        mh.attacks.fgsm(build_classifier(), *transform(*create_batch()), eps=0.1)


def test_rejects_probabilities_and_eps_in_8_bit_levels():
    with pytest.raises(ValueError, match="probabilities, not logits"):
        mh.attacks.fgsm(build_classifier().append(nn.Softmax(1)), *create_batch(), eps=0.1)
    with pytest.raises(ValueError, match="8 / 255"):
        mh.attacks.fgsm(build_classifier(), *create_batch(), eps=8)


def test_fgsm_accepts_a_list_of_epsilons_and_pgd_does_not():
    model, (images, labels) = build_classifier(), create_batch()
    expected = [mh.attacks.fgsm(model, images, labels, eps=eps) for eps in (0.1, 0.2)]
    assert mh.attacks.fgsm(model, images, labels, eps=[0.1, 0.2]).equal(torch.stack(expected))
    with pytest.raises(TypeError, match="run_attack"):
        mh.attacks.pgd(model, images, labels, eps=[0.1, 0.2])


@pytest.mark.parametrize(
    ("name", "surrogate_name"), [("resnet18", "googlenet"), ("googlenet", "resnet18")]
)
def test_transferred_pgd_attacks_the_other_bundled_network(name, surrogate_name, sample):
    images, labels, outputs = sample.test[:1].floats(), sample.test.labels[:1], []
    for attack, model_name in [(mh.attacks.pgd_transfer, name), (mh.attacks.pgd, surrogate_name)]:
        backbone = mh.load_pretrained(model_name).backbone
        with use_seed(0):
            outputs.append(attack(backbone, images, labels, eps=4 / 255, steps=1))
    assert torch.equal(*outputs)
