import math

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

import mhui_core as mh
from mhui_core import scores
from mhui_core.data.synthetic import generate_synthetic_images
from mhui_core.methods.base import Batch
from mhui_core.methods.dsui import MixtureLayer
from mhui_core.methods.mc_dropout import compute_log_mean_softmax
from mhui_core.registry import BACKBONES, METHODS
from mhui_core.training.augmentation import augment_images

ALPHA = torch.tensor([[8.0, 2, 1]], dtype=torch.float64)
OTHER_ALPHA = torch.tensor([[2, 1, 0.5]], dtype=torch.float64)
# With an identity for a backbone, these "images" are the logits.
WORKED_BATCH = Batch(ALPHA.log(), torch.tensor([0]), out_of_domain=OTHER_ALPHA.log())


def build_method(name, backbone, **options):
    spec = METHODS[name]
    return spec.load()(backbone, **spec.options(**options).model_dump())


def compute_softmax_scores(logits):
    probs = logits.softmax(-1)[:, None]
    return [
        -scores.SOFTMAX_SCORES["max_probability"](probs).item(),
        scores.SOFTMAX_SCORES["entropy"](probs).item(),
    ]


def test_mc_dropout_worked_scores():
    samples = torch.tensor([[[0.7, 0.2, 0.1], [0.3, 0.6, 0.1]]])
    assert compute_softmax_scores(compute_log_mean_softmax(samples.log())) == pytest.approx(
        [0.5, 0.943348], abs=1e-5
    )


def test_mc_dropout_samples_but_runs_the_trunk_once():
    model, passes = (
        build_method("mc_dropout", mh.build_backbone("resnet18", 3, width=0.125)).eval(),
        [],
    )
    model.backbone.register_forward_hook(lambda _layer, _input, features: passes.append(features))
    logits = model(torch.rand(2, 3, 8, 8))
    assert len(passes) == 1
    assert len(model.masks.unique(dim=0)) == 100
    assert model.masks.mean() == pytest.approx(1, abs=0.05)
    assert not logits.allclose(model.fc(passes[0]).log_softmax(-1))


def test_prior_network_worked_scores():
    logits = build_method("dpn", nn.Identity())(ALPHA.log())
    assert compute_softmax_scores(logits) == pytest.approx([0.727273, 0.759547], abs=1e-5)


@pytest.mark.parametrize(("name", "loss"), [("dpn", 7.083748), ("rkl", 0.345527)])
def test_prior_network_worked_losses(name, loss):
    assert build_method(name, nn.Identity()).loss(WORKED_BATCH) == pytest.approx(loss, abs=1e-5)


def test_adversarial_rkl_worked_loss():
    model = build_method("rkl_adversarial", nn.Identity())
    model.get_other_images = lambda batch: batch.out_of_domain
    assert model.loss(WORKED_BATCH) == pytest.approx(0.377740, abs=1e-5)


def test_adversarial_rkl_trains_on_adversarial_images(sample):
    model, images = (
        build_method("rkl_adversarial", mh.load_pretrained("googlenet").backbone).eval(),
        sample.test[:50],
    )
    adversarial = model.get_other_images(Batch(images.floats(), images.labels))
    noisy = (
        images.floats() + (adversarial - images.floats()) * torch.randn_like(adversarial).sign()
    ).clamp(0, 1)
    correct_counts = [(model(x).argmax(1) == images.labels).sum() for x in (adversarial, noisy)]
    assert correct_counts[0] < correct_counts[1]


@pytest.fixture
def worked_dsui():
    model = build_method("dsui", mh.build_backbone("resnet18", 2, width=0.125))
    model.backbone, model.neck, model.mixture = nn.Identity(), nn.Identity(), MixtureLayer(2, 2, 2)
    model.mixture.means.data = torch.tensor([[[1, 0], [0.5, -1]], [[-1, 0], [0, 1]]])
    model.mixture.log_variances.data[0] = math.log(2)
    return model


@torch.no_grad()
def test_dsui_worked_values(worked_dsui):
    features = torch.tensor([[1, -0.5]])
    mixture, logits = worked_dsui.head_logits(features)[0]
    assert logits.tolist() == pytest.approx([1.6, -1.1])
    assert mixture.softmax(0)[0] == pytest.approx(0.654456, abs=1e-5)
    assert worked_dsui.mixture.compute_regularizer() == pytest.approx(-0.346574, abs=1e-5)
    losses = [worked_dsui.loss(Batch(features, torch.tensor([0]), epoch)) for epoch in (1, 0)]
    assert losses == pytest.approx([-0.243903, 0.065044], abs=1e-5)


def test_dsui_falls_back_on_its_priors_far_from_every_class(worked_dsui):
    far = torch.full((1, 2), 100.0)
    assert worked_dsui.head_logits(far)[0, 0].softmax(0).tolist() == pytest.approx([0.5, 0.5])
    assert worked_dsui.checks(far, torch.tensor([0]))["at_floor"].all()


def test_dsui_starts_above_its_floor_and_trains_its_mixture(colours):
    model = build_method("dsui", mh.build_backbone("resnet18", 3, width=0.125), neck_units=512)
    recipe = mh.Recipe(epochs=8, batch_size=30, optimizer="adamw", learning_rate=0.01)
    history = mh.train_classifier(model, colours.train, recipe, calibration=colours.test)
    assert history["at_floor"].iloc[-1] == 0
    assert history["mixture_accuracy"].iloc[-1] > 90


@pytest.mark.parametrize("name", METHODS)
def test_loss_and_augmentation_read_no_tensor_value_on_the_host(name):
    """A fake tensor raises an error where a real one would synchronise a CUDA graph."""
    with FakeTensorMode():
        backbone = BACKBONES["resnet18"].load()(3, width=0.125)
        images = mh.Images(torch.zeros(4, 8, 8, 3, dtype=torch.uint8), torch.zeros(4).long())
        pixels = augment_images(images, flip=True).floats()
        model = build_method(name, backbone)
        for epoch in (0, 1):
            model.loss(Batch(pixels, images.labels, epoch, pixels)).backward()
    assert next(model.parameters()).grad is not None


@pytest.mark.parametrize("backbone", BACKBONES)
@pytest.mark.parametrize("name", METHODS)
def test_every_method_learns_on_every_backbone(name, backbone, colours):
    options = {"dsui": {"neck_units": 32, "drop_rate": 0.1}, "adversarial_training": {"steps": 1}}
    model = build_method(name, mh.build_backbone(backbone, 3, width=0.15), **options.get(name, {}))
    recipe = mh.Recipe(epochs=12, batch_size=30, learning_rate=0.01, reduced_precision=False)
    ood_images = mh.Images(torch.randint_like(colours.train.pixels, 256), colours.train.labels)
    history = mh.train_classifier(
        model, colours.train, recipe, calibration=colours.test, out_of_domain=ood_images
    )
    assert history["accuracy"].iloc[-1] > 80

    images = colours.test.floats()
    torch.testing.assert_close(
        model.head_logits(images[:1]), model.head_logits(images)[:1], atol=1e-3, rtol=1e-3
    )
    torch.testing.assert_close(model.head_logits(images)[:, -1], model(images))


def test_synthetic_images_match_the_mean_color_and_lower_the_confidence(googlenet, sample):
    real, synthetic = sample.train[:200], generate_synthetic_images(sample.train[:200])
    assert synthetic.floats().mean() == pytest.approx(real.floats().mean().item(), abs=0.05)
    confidence = [
        googlenet(images.floats()).softmax(1).amax(1).mean() for images in (synthetic, real)
    ]
    assert confidence[0] < confidence[1] - 0.1


def test_adversarial_training_raises_the_loss_within_its_budget(sample):
    backbone, images = mh.load_pretrained("resnet18").backbone, sample.test[:16]
    model = build_method("adversarial_training", backbone, eps=4 / 255).train()
    adversarial = model.perturb_images(Batch(images.floats(), images.labels))
    assert model.training
    assert (adversarial - images.floats()).abs().max() <= 4 / 255 + 1e-6
    assert (model.eval()(adversarial).argmax(1) == images.labels).float().mean() < 0.3
