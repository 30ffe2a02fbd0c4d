import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import mhui_core as mh
from mhui_core.utils.contexts import use_seed
from mhui_detector.attack_head import sources as sources_module
from mhui_detector.attack_head.crops import CROP_ALIGNMENT, iterate_crop_batches, view_crops
from mhui_detector.attack_head.examples import iterate_examples
from mhui_detector.attack_head.post_processing import PRISTINE
from mhui_detector.attack_head.sources import Sources, create_sources
from mhui_detector.attack_head.training_attacks import (
    compute_perturbations,
    compute_rms,
    imitate_other_classifiers,
)


def build_linear_classifier(size):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * size**2, 3)).eval()


@pytest.mark.parametrize(("size", "attack_count"), [(16, 3), (96, 2)])
def test_perturbations_keep_pixels_valid_and_lower_the_margin(size, attack_count):
    classifier, images = build_linear_classifier(size), torch.rand(40, 3, size, size)
    adversarial = images[:, None] + compute_perturbations(classifier, images)
    assert adversarial.shape == (40, attack_count, 3, size, size)
    torch.testing.assert_close(adversarial, adversarial.clamp(0, 1))
    confidences, predictions = classifier(images).softmax(1).max(1)
    for attacked in adversarial.unbind(1):
        attacked_confidences = classifier(attacked).softmax(1)[torch.arange(40), predictions]
        assert (attacked_confidences < confidences).float().mean() > 0.8


@given(seed=st.integers(0, 1000), scale=st.sampled_from([1 / 255, 0.1]))
def test_imitation_is_smooth_and_within_its_budget(seed, scale):
    with use_seed(seed):
        imitations = imitate_other_classifiers(scale * torch.randn(16, 3, 16, 16))
    assert imitations.abs().max() <= 10 / 255
    correlations = imitations * imitations.roll(1, 3) / compute_rms(imitations) ** 2
    assert correlations.mean() > 0.05


@given(height=st.integers(1, 100), width=st.integers(1, 100))
def test_crops_start_on_the_grid(height, width):
    images = torch.arange(2 * 3 * height * width).view(2, 3, height, width)
    expected = images[:, :, ::CROP_ALIGNMENT, ::CROP_ALIGNMENT].permute(0, 2, 3, 1)
    corners = view_crops(images)[..., 0, 0]
    assert torch.equal(corners, expected[:, : corners.shape[1], : corners.shape[2]])


def test_both_crops_of_a_pair_get_the_same_post_processing():
    colors = torch.randint(60, 200, (20, 3, 1, 1)).expand(-1, -1, 16, 16).half()
    sources = Sources(colors, torch.zeros(10, 3, 3, 16, 16).half())
    pairs, kinds = next(iterate_crop_batches(sources, 64))
    assert pairs.shape == (64, 2, 3, 16, 16)
    assert len(kinds.unique()) > 5
    assert (pairs[:, 0] - pairs[:, 1]).mean((1, 2, 3)).abs().median() < 0.5 / 255


def test_failed_attacks_are_kept_only_as_lossless_files():
    images, perturbations = torch.full((30, 3, 8, 8), 128), 4 * torch.randn(30, 3, 3, 8, 8)
    sources = Sources(images.half(), perturbations.half())

    def compute_constant_statistics(images):
        return torch.zeros(len(images), 1), torch.tensor([1.0, 0]).expand(len(images), 2, 2)

    batches = iterate_examples(sources, compute_constant_statistics, 30, 10)
    _, _, kinds, is_adversarial, _ = map(torch.cat, zip(*batches, strict=True))
    assert kinds[is_adversarial].unique().tolist() == [PRISTINE]
    assert len(kinds[~is_adversarial].unique()) > 10


def test_sources_are_bounded_by_their_pixel_count(monkeypatch):
    monkeypatch.setattr(sources_module, "MAX_ATTACKED_PIXELS", 3 * 96**2)
    monkeypatch.setattr(sources_module, "MAX_SOURCE_PIXELS", 10 * 96**2)
    images = mh.Images(torch.randint(256, (20, 96, 96, 3)).byte(), torch.zeros(20).long())
    sources = create_sources(build_linear_classifier(96), images, attacked_count=20)
    assert (len(sources.images), len(sources.perturbations)) == (10, 3)
    assert torch.equal(sources.images, images.pixels[:10].permute(0, 3, 1, 2).half())
    assert sources.simulated_images.shape == sources.images.shape
    assert (sources.simulated_images != sources.images).flatten(1).any(1).all()
