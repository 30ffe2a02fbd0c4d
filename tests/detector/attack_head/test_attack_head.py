import pytest
import torch
from torch import nn
from torch.nn import functional as F

import mhui_core as mh
from mhui_detector.attack_head.method import AttackHead
from mhui_detector.attack_head.post_processing import KINDS, post_process_images
from mhui_detector.calibration import compute_calibration_scores
from mhui_detector.conformal import compute_threshold


def build_classifier(class_count=3):
    layers = [nn.Conv2d(3, 6, 3, 2), nn.ReLU(), nn.Conv2d(6, 6, 3), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, class_count))


def create_images(count):
    smooth = F.interpolate(torch.rand(count, 3, 3, 3), 16, mode="bilinear")
    return mh.Images((255 * smooth).round().byte().permute(0, 2, 3, 1), torch.zeros(count).long())


@pytest.fixture(scope="module")
def method():
    torch.manual_seed(0)
    method = AttackHead()
    method.epochs, method.taps = 4, []
    method.fit(build_classifier().eval(), create_images(400))
    return method


@pytest.fixture(scope="module")
def threshold(method):
    torch.manual_seed(1)
    scores = compute_calibration_scores(method, create_images(400), check_memorization=False)
    return compute_threshold(scores, 0.05)


def save_as(images, name):
    return post_process_images(images, torch.full((len(images),), list(KINDS).index(name)))


@pytest.mark.parametrize("name", KINDS)
def test_false_alarm_rate_holds_for_every_kind(name, method, threshold):
    scores = method.score(save_as(create_images(300).floats(), name))
    assert (scores > threshold).float().mean() < 0.14


@pytest.mark.parametrize("name", ["pristine", "jpeg_93_96", "weak_blur"])
def test_attack_is_detected_after_post_processing(name, method, threshold):
    images = create_images(100).floats()
    predictions = method.classifier(images).argmax(1)
    adversarial = mh.attacks.fgsm(method.classifier, images, predictions, eps=8 / 255)
    assert (method.score(save_as(adversarial, name)) > threshold).float().mean() > 0.6


@pytest.mark.parametrize(
    ("class_count", "size", "has_taps"), [(10, 32, True), (1000, 32, False), (10, 160, False)]
)
def test_heads_are_for_small_images_and_few_classes(class_count, size, has_taps):
    method = AttackHead()
    method.attach(build_classifier(class_count).eval(), (3, size, size))
    assert bool(method.taps) == has_taps


def test_state_without_taps_is_restored(method):
    restored, images = AttackHead(), create_images(5).floats()
    restored.taps = []
    restored.attach(method.classifier, method.image_shape)
    restored.load_state_dict(method.state_dict())
    scores, logits = restored.examine(images)
    torch.testing.assert_close(scores, method.score(images))
    torch.testing.assert_close(logits[:, 0], method.classifier(images))


def test_scoring_exports_with_a_dynamic_batch(method):
    class Scorer(nn.Module):
        def __init__(self):
            super().__init__()
            self.classifier, self.network = method.classifier, method.network

        def forward(self, images):
            return method.score(images)

    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(Scorer(), (create_images(3).floats(),), dynamic_shapes=shapes)
    images = create_images(7).floats()
    torch.testing.assert_close(program.module()(images), method.score(images))


def test_downscaled_images_are_padded_for_a_fixed_input_size():
    classifier = nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, 200)).eval()
    method = AttackHead()
    method.epochs = 1
    method.fit(classifier, create_images(30))
    images = create_images(4).floats()
    scores, logits = method.examine(images)
    assert len(scores.unique()) == 4
    torch.testing.assert_close(logits, classifier(images)[:, None])
