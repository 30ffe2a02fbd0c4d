import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pytorch_ood import detector as pytorch_ood
from scipy.ndimage import median_filter
from torch import nn

import mhui_core as mh
from mhui_core.models.builders import load_pretrained_backbone
from mhui_detector.baselines.gram import POWERS
from mhui_detector.baselines.squeezing import apply_median_filter
from mhui_detector.method import create_method

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def classifier():
    def build_stage(input_channels):
        return nn.Sequential(nn.Conv2d(input_channels, 6, 3, 2), nn.LeakyReLU(0.2))

    torch.manual_seed(0)
    head = nn.Sequential(nn.Flatten(), nn.Linear(6 * 7 * 7, 10))
    return nn.Sequential(build_stage(3), build_stage(6), head).eval()


@pytest.mark.parametrize(
    ("name", "build_reference"),
    [
        ("multi_mahalanobis", lambda stages, _head: pytorch_ood.MultiMahalanobis(stages)),
        ("gram", lambda stages, head: pytorch_ood.Gram(head, stages, 10, list(POWERS))),
    ],
)
def test_scores_match_pytorch_ood(name, build_reference, classifier, sample):
    *stages, head = classifier
    images, method = sample.train[:300], create_method(name)
    reference = build_reference(stages, head).to(CPU)
    torch.manual_seed(1)
    reference.fit([(images.floats().contiguous(), images.labels)])
    torch.manual_seed(1)
    method.fit(classifier, images)
    inputs = torch.cat([sample.test[:20].floats(), torch.rand(5, 3, 32, 32).round()])
    torch.testing.assert_close(method.score(inputs), reference(inputs), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize(("name", "stage_count"), [("resnet18", 5), ("googlenet", 10)])
def test_feature_baselines_read_every_stage_of_a_backbone(name, stage_count):
    backbone = mh.build_backbone(name, 10, width=0.125)
    assert len(create_method("gram").select_taps(backbone, (3, 32, 32))) == stage_count


@pytest.mark.parametrize("name", ["softmax", "feature_squeezing", "mahalanobis_regression"])
def test_baseline_detects_fgsm(name, sample):
    model, method = load_pretrained_backbone("resnet18"), create_method(name)
    images, labels = sample.test[:30].floats(), sample.test.labels[:30]
    method.fit(model, sample.train[:400])
    adversarial = mh.attacks.fgsm(model, images, labels, eps=16 / 255)
    assert mh.auroc(method.score(images), method.score(adversarial)) > 60


def test_mutual_information_matches_the_flat_dirichlet():
    method = create_method("mutual_information")
    method.classifier = lambda images: torch.zeros(len(images), 2)
    # For α = (1, 1), it is log 2 minus the expected entropy, 1/2.
    assert method.score(torch.rand(1, 3, 32, 32)).item() == pytest.approx(0.193147, abs=1e-6)


def test_feature_baselines_skip_flattened_feature_maps():
    layers = [nn.Conv2d(3, 8, 1), nn.Conv2d(8, 8, 1), nn.Flatten(), nn.Linear(8 * 32 * 32, 10)]
    assert create_method("gram").select_taps(nn.Sequential(*layers), (3, 32, 32)) == ["0"]


def test_mahalanobis_rejects_a_singular_covariance(classifier, sample):
    with pytest.raises(ValueError, match="covariance"):
        create_method("multi_mahalanobis").fit(classifier, sample.train[:6])


@settings(max_examples=15)
@given(st.integers(1, 6), st.integers(1, 6))
def test_median_filter_matches_scipy(height, width):
    images = torch.rand(2, 3, height, width)
    expected = torch.from_numpy(median_filter(images, size=(1, 1, 2, 2)))
    assert torch.equal(apply_median_filter(images), expected)
