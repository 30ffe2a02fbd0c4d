"""The contract that every detection method, built in or registered, meets inside `Detector`."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torchvision import transforms

import mhui_core as mh
from mhui_detector import DetectionMethod, register_detector
from mhui_detector.method import create_method
from mhui_detector.registry import DETECTORS

NORMALIZE = transforms.Normalize([0.5], [0.25])


@pytest.fixture(scope="module", params=list(DETECTORS))
def fit_result(request, build_network, create_batch):
    torch.manual_seed(0)
    classifier = build_network()
    original = deepcopy(classifier)
    detector = mh.Detector(classifier, NORMALIZE, 0.1, method=request.param)
    image_count = 340 if "mahalanobis" in request.param else 60
    detector.fit([create_batch(image_count)], [create_batch(200)], epochs=1, evaluate=False)
    return detector, original.eval()


def test_false_alarm_rate_holds(fit_result, create_batch):
    # A weak attack head flags fewer pristine images, to keep the rate after codecs and filters.
    min_rate = 0 if fit_result[0].method in ("attack_head", "robust") else 0.03
    assert min_rate <= fit_result[0].predict(create_batch(500)[0]).float().mean() < 0.18


def test_logits_are_the_classifiers(fit_result, create_batch):
    (detector, original), (images, _) = fit_result, create_batch(5)
    torch.testing.assert_close(detector.examine(images).logits, original(NORMALIZE(images)))


def test_score_is_differentiable_and_leaves_the_classifier_unchanged(fit_result, create_batch):
    (detector, original), images = fit_result, create_batch(20)[0].requires_grad_()
    detector.score(images).sum().backward()
    assert images.grad.isfinite().all()
    assert images.grad.any()
    torch.testing.assert_close(detector.model.state_dict(), original.state_dict(), atol=0, rtol=0)
    assert all(layer.training and not layer._forward_hooks for layer in detector.model.modules())
    assert all(
        weight.requires_grad and weight.grad is None for weight in detector.model.parameters()
    )


def test_score_is_independent_of_the_batch(fit_result, create_batch):
    score, (images, _) = fit_result[0].score, create_batch(300)
    torch.testing.assert_close(score(images[280:281]), score(images)[280:281], atol=1e-3, rtol=1e-3)


def test_save_and_load_preserve_scores(fit_result, create_batch, tmp_path):
    (detector, original), (images, _) = fit_result, create_batch(20)
    detector.save(tmp_path / "my detector")
    loaded = mh.Detector.load(tmp_path / "my detector", original, NORMALIZE)
    torch.testing.assert_close(loaded.score(images), detector.score(images))
    assert (loaded.threshold, loaded.taps) == (detector.threshold, detector.taps)
    assert (loaded.method, loaded.false_alarm_rate) == (detector.method, 0.1)


def test_method_works_without_a_detector(build_network, create_batch):
    images, labels = create_batch(400)
    method = create_method("multi_mahalanobis")
    method.fit(build_network(), mh.Images(255 * images.permute(0, 2, 3, 1), labels))
    assert method.score(torch.rand_like(images)).min() > method.score(images).max()


@pytest.fixture
def fit_custom(build_network, create_batch):
    """Return a function that registers a class, and fits a detector with it."""

    def fit(method_class):
        register_detector("custom")(method_class)
        return mh.Detector(build_network(), method="custom").fit([create_batch(60)], evaluate=False)

    yield fit
    DETECTORS.pop("custom", None)


class LogitDistance:
    def fit(self, classifier, images):
        logits = classifier(images.floats())
        self.classifier, self.mean, self.scale = classifier, logits.mean(0), logits.std().item()

    def score(self, images):
        return (self.classifier(images) - self.mean).norm(dim=1) / self.scale


class Projection(DetectionMethod):
    def __init__(self):
        self.layer = nn.Linear(2, 1)

    def score(self, images):
        return self.layer(self.classifier(images))[:, 0]


@pytest.mark.parametrize("method_class", [LogitDistance, Projection])
def test_registered_method_is_saved_and_loaded(method_class, fit_custom, create_batch, tmp_path):
    detector, (images, _) = fit_custom(method_class), create_batch(10)
    detector.save(tmp_path)
    loaded = mh.Detector.load(tmp_path, detector.model)
    assert torch.equal(loaded.examine(images).score, detector.score(images))
    del DETECTORS["custom"]
    with pytest.raises(ValueError, match="'custom'"):
        mh.Detector.load(tmp_path, detector.model)


def test_save_rejects_state_that_would_be_lost(fit_custom, tmp_path):
    class DictionaryState(DetectionMethod):
        def fit(self, classifier, images):
            self.statistics = {"mean": images.floats().mean()}

        def score(self, images):
            return images.mean((1, 2, 3)) - self.statistics["mean"]

    with pytest.raises(ValueError, match="statistics"):
        fit_custom(DictionaryState).save(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("compute_score", "message"),
    [(lambda images: images.mean(), "shape"), (lambda images: 0 / (0 * images[:, 0, 0, 0]), "NaN")],
)
def test_invalid_scores_are_rejected(compute_score, message, fit_custom):
    with pytest.raises(ValueError, match=message):
        fit_custom(type("Invalid", (), {"score": staticmethod(compute_score)}))
