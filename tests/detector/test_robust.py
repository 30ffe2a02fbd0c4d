"""The method `robust`: how its two heads combine, and its options."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mhui_core as mh
from mhui_detector import calibration
from mhui_detector.evaluation import AttackCondition, Evaluation, EvaluationProtocol
from mhui_detector.evaluation.engine import Variant
from mhui_detector.robust import ATTACK_INTERCEPT, ATTACK_SLOPE, ROBUST_WEIGHT, fit_exponential_tail

PGD = AttackCondition("pgd", 8 / 255)


@pytest.fixture(scope="module")
def detector():
    return mh.Detector.pretrained("resnet18")


@given(st.floats(-50, 50), st.floats(0.1, 20), st.floats(0.1, 0.9))
def test_tail_gives_the_p_values_of_exponential_scores(location, scale, weight):
    p_values = torch.linspace(1e-4, 1, 10_000)
    slope, intercept = fit_exponential_tail(location - scale * p_values.log(), weight)
    term = slope * (location - scale * math.log(0.02)) + intercept
    assert term == pytest.approx(-math.log(0.02 / weight), abs=0.02)


@pytest.mark.parametrize("z_score", [2.0, 2.24, 2.5])
def test_attack_term_is_the_weighted_p_value_of_a_z_score(z_score):
    p_value = math.erfc(z_score / math.sqrt(2)) / 2
    expected = -math.log(p_value / (1 - ROBUST_WEIGHT))
    assert ATTACK_SLOPE * z_score + ATTACK_INTERCEPT == pytest.approx(expected, abs=0.05)


def test_tail_of_constant_scores_is_finite_and_increasing():
    tail = fit_exponential_tail(torch.full((30,), 2.0), 0.5)
    assert tail.isfinite().all()
    assert tail[0] > 0


def test_score_is_the_higher_of_both_terms(detector, sample):
    images = sample.test[:20].floats()
    class_terms, attack_terms, logits = detector.fitted_method.examine_terms(images)
    expected = class_terms[range(20), logits.argmax(1)].maximum(attack_terms)
    torch.testing.assert_close(detector.score(images), expected)


def test_robust_head_alone_flags_most_successful_attacks(detector, sample):
    batch = sample.test[:60]
    adversarial = mh.attacks.pgd(detector.model, batch.floats(), batch.labels, eps=4 / 255, steps=5)
    predictions = detector.examine(adversarial).logits.argmax(1)
    terms = detector.fitted_method.score_classes(adversarial)[range(60), predictions]
    assert (terms > detector.threshold)[predictions != batch.labels].float().mean() > 0.3


def test_a_saved_bundled_detector_holds_its_own_robust_network(detector, sample, tmp_path):
    detector.save(tmp_path / "detector")
    assert b"robust_network." in (tmp_path / "detector" / "detector.safetensors").read_bytes()
    loaded, images = mh.Detector.load(tmp_path / "detector", detector.model), sample.test[:4]
    torch.testing.assert_close(loaded.score(images.floats()), detector.score(images.floats()))


def test_fit_trains_a_copy_and_calibrate_refits_its_tail(build_network, create_batch):
    classifier = build_network()
    detector = mh.Detector(classifier, method="robust", eps=2 / 255, robust_epochs=1)
    method = detector.fit(create_batch(100)[0], epochs=1, evaluate=False).fitted_method
    assert not torch.equal(method.robust_network.model.fc.weight, classifier.fc.weight)
    tail = method.robust_tail
    detector.calibrate(create_batch(50)[0] / 2)
    assert not torch.equal(detector.fitted_method.robust_tail, tail)


def test_an_interrupted_calibration_keeps_the_scores(build_network, create_batch, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    images, _ = create_batch(50)
    detector = mh.Detector(build_network(), method="robust", robust_epochs=1)
    expected = detector.fit(images, epochs=1, evaluate=False).fitted_method.score_classes(images)
    monkeypatch.setattr(calibration, "score_post_processed", interrupt)
    with pytest.raises(KeyboardInterrupt):
        detector.calibrate(images / 2)
    assert torch.equal(detector.fitted_method.score_classes(images), expected)


@pytest.mark.parametrize(
    "options", [{"eps": 4}, {"eps": 0}, {"robust_epochs": 0}, {"eps": 0.1, "bundled_network": True}]
)
def test_invalid_options_are_rejected(options, build_network):
    with pytest.raises(ValueError, match=next(iter(options))):
        mh.Detector(build_network(), method="robust", **options)


def test_bundled_network_rejects_another_task(build_network, create_batch):
    detector = mh.Detector(build_network(), method="robust", bundled_network=True)
    with pytest.raises(ValueError, match="CIFAR-10"):
        detector.fit(create_batch(100)[0])


def test_calibration_omits_the_robust_head_where_a_filter_changed_the_prediction(detector, sample):
    method, images = detector.fitted_method, sample.test[:20].floats()
    _, attack_terms, logits = method.examine_terms(images)
    predictions = logits.argmax(1)
    unchanged_scores = method.score_post_processed(images, predictions)
    torch.testing.assert_close(unchanged_scores, detector.score(images))
    torch.testing.assert_close(method.score_post_processed(images, predictions + 1), attack_terms)


def test_bundled_detector_flags_pgd_after_jpeg(detector, sample):
    evaluation = Evaluation(
        detector.model,
        {"robust": detector},
        sample.test[:20],
        EvaluationProtocol([PGD], attack_options={"pgd": {"steps": 5}}),
    )
    is_flagged = evaluation.compute_scores("robust", Variant(PGD, "jpeg_95")) > detector.threshold
    assert (
        is_flagged[evaluation.compute_is_successful(Variant(PGD, "jpeg_95"))].float().mean() > 0.7
    )
