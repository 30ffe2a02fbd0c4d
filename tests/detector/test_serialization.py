"""Detectors that one release saved must load, with the same scores, in every later release."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torchvision.ops import Permute

import mhui_core as mh
from mhui_detector.serialization import FORMAT_VERSION, read_detector, write_detector

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
STORED_DETECTORS = sorted(path.parent for path in STORED_DIRECTORY.glob("*/*/detector.json"))


def sample_uniform(*shape, seed):
    """RandomState's stream, unlike torch's, is the same in every release."""
    return torch.from_numpy(np.random.RandomState(seed).rand(*shape)).float()


def build_classifier():
    layers = [nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(64, 3))
    for seed, weights in enumerate(model.parameters()):
        weights.data = sample_uniform(*weights.shape, seed=seed) - 0.5
    return model


@pytest.fixture
def directory(tmp_path):
    return shutil.copytree(STORED_DIRECTORY / "detector-format-1" / "mhui", tmp_path / "copy")


def test_every_format_has_stored_examples():
    expected = {f"detector-format-{version}" for version in range(1, FORMAT_VERSION + 1)}
    assert {path.parent.name for path in STORED_DETECTORS} == expected


@pytest.mark.parametrize("path", STORED_DETECTORS, ids=lambda path: "/".join(path.parts[-2:]))
def test_stored_detector_keeps_its_scores(path):
    expected = json.loads((path.parent / "expected.json").read_bytes())[path.name]
    detector = mh.Detector.load(path, build_classifier())
    scores = detector.score(sample_uniform(5, 3, 8, 8, seed=100))
    assert scores.tolist() == pytest.approx(expected["scores"], abs=1e-3, rel=1e-3)
    assert detector.threshold == pytest.approx(expected["threshold"])


def test_format_2_keeps_its_options_resizing_and_evaluation():
    path = STORED_DIRECTORY / "detector-format-2" / "robust"
    detector = mh.Detector.load(path, build_classifier())
    assert detector.options == {"eps": 2 / 255, "robust_epochs": 1}
    assert detector.resizing.crop_size == (8, 8)
    assert detector.evaluation.get_mean_auroc() == pytest.approx(97.2, abs=0.1)


@pytest.mark.parametrize("method", ["attack_head", "mhui"])
def test_format_1_migrates_to_the_tensors_that_save_writes(method, tmp_path):
    source = STORED_DIRECTORY / "detector-format-1" / method
    mh.Detector.load(source, build_classifier()).save(tmp_path)
    assert json.loads((tmp_path / "detector.json").read_bytes())["format_version"] == FORMAT_VERSION
    torch.testing.assert_close(read_detector(tmp_path)[1], read_detector(source)[1], atol=0, rtol=0)


def test_format_1_keeps_reading_a_channels_last_tap_as_channels_first(tmp_path):
    def build_channels_last_classifier():
        to_channels_last = Permute([0, 2, 3, 1])
        layers = [nn.Conv2d(3, 5, 3), to_channels_last, nn.Linear(5, 5), nn.Flatten()]
        model = nn.Sequential(*layers, nn.Linear(180, 3))
        for seed, weights in enumerate(model.parameters()):
            weights.data = sample_uniform(*weights.shape, seed=seed) - 0.5
        return model

    source = STORED_DIRECTORY / "channels-last-detector-format-1"
    expected = json.loads((source / "expected.json").read_bytes())
    mh.Detector.load(source, build_channels_last_classifier()).save(tmp_path)
    for path in (source, tmp_path):
        detector = mh.Detector.load(path, build_channels_last_classifier())
        scores = detector.score(sample_uniform(5, 3, 8, 8, seed=100))
        assert scores.tolist() == pytest.approx(expected, abs=1e-4)


def test_load_rejects_another_classifier_or_preprocess(directory):
    with pytest.raises(ValueError, match="checksum"):
        mh.Detector.load(directory, build_classifier()[:-1].append(nn.Linear(64, 3)))
    with pytest.raises(ValueError, match="preprocess"):
        mh.Detector.load(directory, build_classifier(), lambda images: 1 - images)


@pytest.mark.parametrize(
    ("filename", "content", "message"),
    [
        ("detector.safetensors", "truncated", "damaged"),
        ("detector.json", "{", "damaged"),
        ("detector.json", json.dumps({"format_version": FORMAT_VERSION + 1}), "upgrade"),
    ],
)
def test_load_rejects_unreadable_files(filename, content, message, directory):
    (directory / filename).write_text(content)
    with pytest.raises(ValueError, match=message):
        mh.Detector.load(directory, build_classifier())


@pytest.mark.parametrize("attribute", ["classifier", "_model"])
def test_load_rejects_tensors_that_would_replace_the_classifiers_weights(attribute, directory):
    method = mh.Detector.load(directory, build_classifier()).fitted_method
    weights = getattr(method, attribute).state_dict(prefix=f"method.{attribute}.")
    metadata, tensors = read_detector(directory)
    write_detector(directory, metadata, tensors | {key: -value for key, value in weights.items()})
    with pytest.raises(ValueError, match="fitted state"):
        mh.Detector.load(directory, build_classifier())


def test_load_rejects_an_unknown_option(directory):
    metadata, tensors = read_detector(directory)
    write_detector(directory, metadata.model_copy(update={"options": {"depth": 3}}), tensors)
    with pytest.raises(ValueError, match="depth"):
        mh.Detector.load(directory, build_classifier())
