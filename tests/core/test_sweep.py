import pytest
import torch
from torch import nn

import mhui_core as mh
from mhui_core.models.inference import create_predictor
from mhui_core.registry import ATTACKS
from mhui_core.sweep import compute_sweep_logits


@pytest.fixture
def batch(sample):
    return sample.test[:30].floats(), sample.test[:30].labels


def test_equals_attacking_and_scoring_one_eps_at_a_time(googlenet, batch):
    def compute_entropy(images):
        with torch.no_grad():
            probs = googlenet.head_logits(images).double().softmax(-1)
        return mh.dirichlet.entropy(mh.dirichlet.fit(probs))

    table = mh.fgsm_sweep(googlenet, *batch, epsilons=[0, 0.03, 0.5]).query("score == 'entropy'")
    adversarial = [mh.attacks.fgsm(googlenet, *batch, eps=eps) for eps in table["epsilon"]]
    expected = [
        mh.auroc(compute_entropy(batch[0]), compute_entropy(images)).item()
        for images in adversarial
    ]
    assert table["auroc"].tolist() == pytest.approx(expected, abs=0.1)
    assert table["auroc"].iloc[0] == pytest.approx(50)
    assert 60 < table["auroc"].iloc[1] < table["auroc"].iloc[2]


def test_takes_one_gradient_for_all_eps():
    model, gradients = nn.Sequential(nn.Flatten(), nn.Linear(3, 2)), []
    model.register_full_backward_hook(lambda *_: gradients.append(1))
    table = mh.fgsm_sweep(
        model, torch.rand(4, 3, 1, 1), torch.arange(4) % 2, epsilons=[0.1, 0.2, 0.3]
    )
    assert len(gradients) == 1
    assert len(table) == 6


def test_an_unsuccessful_attack_has_a_count_and_no_auroc(googlenet, batch):
    table = mh.fgsm_sweep(googlenet, *batch, epsilons=[0])
    assert (table["fooled"] == 0).all()
    assert table["auroc_fooled"].isna().all()


def test_neither_batch_size_nor_training_mode_matters(batch):
    model = mh.load_pretrained("googlenet")
    expected = mh.fgsm_sweep(model, *batch, epsilons=[0.03])
    actual = mh.fgsm_sweep(model.train(), *batch, epsilons=[0.03], batch_size=7)
    assert actual["auroc"].tolist() == pytest.approx(expected["auroc"].tolist(), abs=0.1)
    assert all(module.training for module in model.modules())


def test_fgsm_on_all_heads_lowers_shallow_accuracy_most(googlenet, batch):
    def compute_shallow_accuracy(attack):
        predicted = googlenet.head_logits(attack(googlenet, *batch, eps=0.02)).argmax(-1)
        return (predicted[:, :4] == batch[1][:, None]).float().mean()

    heads_accuracy, plain, noise = map(
        compute_shallow_accuracy, [mh.attacks.fgsm_heads, mh.attacks.fgsm, mh.attacks.noise]
    )
    assert heads_accuracy < plain < noise


@torch.no_grad()
def test_the_predictor_returns_the_models_logits(googlenet, batch):
    expected = googlenet.head_logits(batch[0])
    actual = create_predictor(googlenet, reduced_precision=False)(batch[0])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)
    reduced = create_predictor(googlenet, reduced_precision=True)(batch[0])
    assert (reduced.softmax(-1) - expected.softmax(-1)).abs().mean() < 0.005


@pytest.mark.parametrize("name", ATTACKS)
def test_every_registered_attack_works_in_a_sweep_and_stays_within_epsilon(name):
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(32, 10)]
    model, images = mh.MultiHead(nn.Sequential(*layers), 10, ["1"]), torch.rand(4, 3, 4, 4)
    layers[-1].weight.data *= 30
    labels, attack, epsilons = model(images).argmax(1), ATTACKS[name].load(), [0.2, 0.4]
    (logits,) = compute_sweep_logits(model, [(images, labels)], [(attack, epsilons)])
    assert logits.shape == (4, 3, 2, 10)
    assert not logits[:, 0].allclose(logits[:, 2])
    results = mh.attacks.run_attack(attack, model, images, labels, epsilons)
    for adversarial, eps in zip(results, epsilons, strict=True):
        assert (adversarial - images).abs().max() <= eps + 1e-6
