"""Invalid input is rejected at every entry point of the library."""

from copy import deepcopy

import pytest
import torch
from torch import nn

import mhui_core as mh

INVALID_IMAGES = {
    "normalised": (lambda x: 4 * x - 2, r"span \[-.*normalise inside the model"),
    "levels": (lambda x: 255 * x, r"span \[.*divide by 255"),
    "NaN": (lambda x: x.index_fill(3, torch.tensor(0), torch.nan), "NaN"),
    "infinite": (lambda x: x / 0, "infinite"),
    "no batch": (lambda x: x[0], "batch × channels"),
    "channels last": (lambda x: x.permute(0, 2, 3, 1), "permute"),
    "empty": (lambda x: x[:0], "empty"),
}
INVALID_LABELS = {
    "too high": (lambda y: y + 1, "classes are 0 to 2"),
    "negative": (lambda y: y - 1, "classes are 0 to 2"),
    "too few": (lambda y: y[:5], "labels"),
}
ENTRY_POINTS = {
    "fgsm": lambda model, x, y: mh.attacks.fgsm(model, x, y, eps=0.1),
    "pgd": lambda model, x, y: mh.attacks.pgd(model, x, y, eps=0.1),
    "sweep": lambda model, x, y: mh.fgsm_sweep(model, x, y, epsilons=[0.1]),
    "fit": lambda model, x, y: mh.Detector(model, taps=["2"]).fit([(x, y)], epochs=1),
}


def build_classifier(scale=1):
    """In training mode, as a new module is."""
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(144, 3))
    model[-1].weight.data *= scale
    return model


def create_batch():
    return torch.rand(48, 3, 8, 8, generator=torch.manual_seed(1)), torch.arange(48) % 3


def fit_detector(model, method, preprocess=None):
    detector = mh.Detector(model, preprocess, method=method, taps=["2"])
    return detector.fit(create_batch()[0], epochs=1, evaluate=False)


@pytest.fixture(scope="module", params=["attack_head", "mhui"])
def detector(request):
    return fit_detector(build_classifier(), request.param)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("error_kind", INVALID_IMAGES)
def test_invalid_images_are_rejected(entry_point, error_kind):
    (images, labels), (transform, message) = create_batch(), INVALID_IMAGES[error_kind]
    with pytest.raises(ValueError, match=message):
        ENTRY_POINTS[entry_point](build_classifier(), transform(images), labels)


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
@pytest.mark.parametrize("error_kind", INVALID_LABELS)
def test_invalid_labels_are_rejected(entry_point, error_kind):
    (images, labels), (transform, message) = create_batch(), INVALID_LABELS[error_kind]
    with pytest.raises(ValueError, match=message):
        ENTRY_POINTS[entry_point](build_classifier(), images, transform(labels))


@pytest.mark.parametrize("entry_point", ENTRY_POINTS)
def test_probabilities_are_rejected(entry_point):
    with pytest.raises(ValueError, match="probabilities, not logits"):
        ENTRY_POINTS[entry_point](build_classifier().append(nn.Softmax(1)), *create_batch())


@pytest.mark.parametrize("error_kind", INVALID_IMAGES)
def test_invalid_images_are_not_scored(detector, error_kind):
    transform, message = INVALID_IMAGES[error_kind]
    for method in (detector.score, detector.predict, detector.examine):
        with pytest.raises(ValueError, match=message):
            method(transform(create_batch()[0]))


@pytest.mark.parametrize("shape", [(2, 3, 9, 8), (2, 1, 8, 8)])
def test_a_shape_other_than_the_fitted_one_is_rejected(detector, shape):
    with pytest.raises(ValueError, match=r"\(3, 8, 8\)"):
        detector.score(torch.rand(shape))


def test_a_nan_from_inside_the_model_is_an_error(detector):
    relative = fit_detector(
        build_classifier(), detector.method, lambda x: x / x.amax((1, 2, 3), keepdim=True)
    )
    with pytest.raises(ValueError, match="NaN"):
        relative.predict(torch.zeros(1, 3, 8, 8))


def test_zero_eps_gives_an_auroc_of_50(detector):
    images, labels = create_batch()
    adversarial = mh.attacks.pgd(detector.model, images, labels, eps=0)
    assert mh.auroc(detector.score(images), detector.score(adversarial)) == pytest.approx(50)


def test_a_model_in_training_mode_scores_independently_of_the_batch_and_stays_unchanged(detector):
    model, images = build_classifier(), create_batch()[0][:5]
    model[3].eval()
    before = deepcopy(model)
    score = fit_detector(model, detector.method).score
    alone = torch.cat([score(image[None]) for image in images])
    torch.testing.assert_close(alone, score(images), atol=1e-4, rtol=1e-4)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)


def test_huge_logits_give_finite_scores_and_gradients(detector):
    images = create_batch()[0].requires_grad_()
    actual = fit_detector(build_classifier(scale=10_000), detector.method).examine(images)
    assert actual.logits.abs().max() > 1000
    assert actual.score.isfinite().all()
    assert torch.autograd.grad(actual.score.sum(), images)[0].isfinite().all()


def test_a_detector_with_a_single_head_is_rejected():
    with pytest.raises(ValueError, match="taps"):
        mh.Detector(build_classifier(), method="mhui", taps=[]).fit([create_batch()])


def test_images_that_were_already_divided_by_255_are_rejected(colours):
    dark = mh.Images(colours.train.pixels / 255, colours.train.labels)
    with pytest.raises(ValueError, match="0 to 255"):
        mh.Detector(build_classifier(), taps=["2"]).fit(dark)
    with pytest.raises(ValueError, match="0 to 255"):
        mh.train_heads(mh.MultiHead(build_classifier(), 3, ["2"]), dark, mh.HeadRecipe(epochs=1))
