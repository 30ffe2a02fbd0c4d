"""A fit's measurement of itself, evaluation, calibration and resizing."""

import pytest
import torch

import mhui_core as mh
from mhui_core.data.images import hash_images
from mhui_detector import WeakDetectorError
from mhui_detector import detector as detector_module
from mhui_detector.validation import split_validation_images


@pytest.fixture(scope="module")
def images(sample):
    return sample.test[:40].floats()


def test_a_weak_baseline_warns_and_keeps_its_printed_table(googlenet, images, tmp_path, capsys):
    with pytest.warns(UserWarning, match="AUROC"):
        detector = mh.Detector(googlenet, method="softmax").fit(images)
    assert str(detector.evaluation) in capsys.readouterr().out
    assert {row.postprocessing for row in detector.evaluation.attacks} == {"lossless", "jpeg_90"}
    detector.save(tmp_path)
    assert mh.Detector.load(tmp_path, googlenet).evaluation == detector.evaluation


def test_a_weak_default_fit_fails_and_keeps_the_earlier_fit(googlenet, images, monkeypatch):
    monkeypatch.setattr(detector_module, "RECOMMENDED_METHODS", ["softmax"])
    detector = mh.Detector(googlenet, method="softmax").fit(images, evaluate=False)
    threshold = detector.threshold
    with pytest.raises(WeakDetectorError, match="min_auroc") as caught:
        detector.fit(images.flip(3))
    assert caught.value.evaluation.get_mean_auroc() < 85
    assert (detector.threshold, detector.evaluation) == (threshold, None)


def test_a_classifier_without_a_gradient_is_fitted_unmeasured(build_network, create_batch):
    with pytest.warns(UserWarning, match="gradient"):
        detector = mh.Detector(build_network(), torch.Tensor.detach, method="mhui")
        assert detector.fit(create_batch(40)[0]).evaluation is None


@pytest.mark.parametrize(("count", "expected"), [(20, 15), (21, 15), (300, 25), (2000, 64)])
def test_validation_images_are_bounded_and_not_fitted_on(count, expected):
    pixels = torch.randint(256, (count + 20, 4, 4, 1), dtype=torch.uint8)
    images = mh.Images(pixels, torch.zeros(count + 20, dtype=torch.int64))
    fitting, validation = split_validation_images(images[:count], images[count:])
    assert len(validation) == expected
    assert len(fitting) >= max(20, 0.9 * count)
    assert set(hash_images(fitting)).isdisjoint(hash_images(validation))


def test_evaluate_counts_the_detectors_false_alarms(build_network, create_batch):
    detector = mh.Detector(build_network(), false_alarm_rate=0.3, method="softmax")
    detector.fit(create_batch(40)[0], evaluate=False)
    images, _ = create_batch(20)
    summary = detector.evaluate(images, epsilons=[2 / 255])
    assert summary.false_alarms["clean"] == pytest.approx(5 * int(detector.predict(images).sum()))
    assert {row.epsilon for row in summary.attacks} == {2 / 255}


def test_calibrate_restores_the_rate_on_another_source(build_network, create_batch, tmp_path):
    detector = mh.Detector(build_network(), false_alarm_rate=0.1, method="gram")
    detector.fit(create_batch(200)[0], evaluate=False)
    calibration, test = torch.rand(2, 300, 1, 16, 16)
    scores = detector.score(test)
    assert detector.predict(test).float().mean() > 0.5
    with pytest.raises(ValueError, match="at least 9"):
        detector.calibrate(calibration[:8])
    detector.calibrate(calibration).save(tmp_path)
    loaded = mh.Detector.load(tmp_path, detector.model)
    assert 0.04 < loaded.predict(test).float().mean() < 0.18
    torch.testing.assert_close(loaded.score(test), scores)


def test_only_tensors_of_another_size_are_resized(build_network, tmp_path):
    classifier, images = build_network().eval(), torch.rand(40, 1, 20, 31)
    detector = mh.Detector(classifier, method="softmax", image_size=16)
    detector.fit(images, evaluate=False).save(tmp_path)
    loaded, resized = mh.Detector.load(tmp_path, classifier), detector.resizing.resize_batch(images)
    for batch in (images, resized):
        torch.testing.assert_close(loaded.examine(batch).logits, classifier(resized))
