from copy import deepcopy
from functools import partial
from io import BytesIO

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import TensorDataset
from torchvision import models, transforms

import mhui_core as mh
from mhui_detector.calibration import compute_calibration_scores
from mhui_detector.method import SinglePassMethod
from mhui_detector.sampling import sample_images

NORMALIZE = transforms.Normalize([0.5], [0.25])


@pytest.fixture(scope="module")
def detector(build_network, create_batch):
    torch.manual_seed(0)
    batches = [create_batch(100) for _ in range(4)]
    return mh.Detector(build_network(), NORMALIZE, 0.1).fit(batches, epochs=2)


def test_attack_head_detects_pgd_within_the_false_alarm_rate(detector, create_batch):
    images, labels = create_batch(500)
    model = nn.Sequential(NORMALIZE, detector.model)
    assert (
        detector.predict(mh.attacks.pgd(model, images, labels, eps=4 / 255)).float().mean() > 0.95
    )
    # The rate is an upper bound: the threshold must also hold after codecs and filters.
    assert detector.predict(images).float().mean() < 0.2


def test_result_fields_are_consistent(detector, create_batch):
    images, _ = create_batch(100)
    result = detector.examine(images)
    assert torch.equal(result.flagged, result.p_value <= 0.1)
    assert torch.equal(result.flagged, detector.predict(images))
    assert result.head_probabilities.shape == (100, len(detector.taps) + 1, 2)


def test_logits_are_those_of_a_classifier_with_hooks(build_network, create_batch):
    class HookedNetwork(nn.Module):
        def __init__(self):
            super().__init__()
            self.network, self.outputs = build_network(), (outputs := [])
            self.network.conv1.register_forward_hook(lambda *call: outputs.append(call[2]))

        def forward(self, images):
            logits = self.network(images)
            return logits + self.outputs.pop().mean((2, 3))[:, :2]

    model, (images, labels) = HookedNetwork().eval(), create_batch(60)
    detector = mh.Detector(model, method="mhui").fit([(images, labels)], evaluate=False)
    torch.testing.assert_close(detector.examine(images).logits, model(images))


def prune_nothing(classifier):
    prune.l1_unstructured(classifier.conv2, "weight", 0.0)
    return classifier


@pytest.mark.parametrize(
    "wrap",
    [prune_nothing, nn.DataParallel, partial(torch.compile, backend="eager"), nn.Module.double],
)
def test_fit_accepts_wrapped_classifiers_and_torch_datasets(wrap, build_network, create_batch):
    classifier, batch = build_network().eval(), create_batch(60)
    expected = classifier(batch[0])
    detector = mh.Detector(wrap(classifier), method="mhui").fit(
        TensorDataset(*batch), evaluate=False
    )
    torch.testing.assert_close(detector.examine(batch[0]).logits.float(), expected)


@pytest.mark.parametrize(
    ("label", "check_memorization", "expected"), [(0, True, 1), (0, False, 0), (1, True, 0)]
)
def test_memorized_images_raise_the_threshold(label, check_memorization, expected, create_batch):
    class ConfidentMethod(SinglePassMethod):
        """It predicts class 0 with confidence, and scores 1 on warped images only."""

        device = torch.device("cpu")

        def examine(self, images):
            return torch.zeros(len(images)), torch.tensor([9.0, 0]).expand(len(images), 1, 2)

        def score_warped(self, images, warped_images):
            return (images != warped_images).flatten(1).any(1).float()

    images = mh.Images((255 * create_batch(20)[0]).permute(0, 2, 3, 1), torch.full((20,), label))
    scores = compute_calibration_scores(
        ConfidentMethod(), images, check_memorization=check_memorization
    )
    assert scores.tolist() == [expected] * 20


def test_mhui_scores_the_dirichlet_entropy_in_inference_mode(build_network, create_batch):
    batch = create_batch(60)
    with torch.inference_mode():
        detector = mh.Detector(build_network(), method="mhui", taps=["conv1", "conv2"]).fit([batch])
    result = detector.examine(batch[0])
    expected = mh.dirichlet.entropy(mh.dirichlet.fit(result.head_probabilities))
    torch.testing.assert_close(result.score, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("options", "create_loader", "message"),
    [
        ({"false_alarm_rate": 0.001}, lambda x, y: [(x, y)], "999"),
        ({"method": "grahm"}, lambda x, y: [(x, y)], "'gram'"),
        ({"taps": ["conv3"]}, lambda x, y: [(x, y)], "'conv3'"),
        ({"taps": ["conv3"], "method": "gram"}, lambda x, y: [(x, y)], "'conv3'"),
        ({"taps": [], "method": "gram"}, lambda x, y: [(x, y)], "taps"),
        ({}, lambda x, y: [(x, y + 5)], "labels"),
        ({}, lambda x, y: [(NORMALIZE(x), y)], r"\[0, 1\]"),
        ({}, lambda x, y: [(x, y), (x[:, :, 1:], y)], "shape"),
        ({}, lambda x, y: [{"image": x}], r"\(images, labels\)"),
        ({}, lambda x, y: [], "no images"),
        ({}, lambda x, y: [(x[:, :, 4:], y)], "preprocess"),
        ({"preprocess": torch.round}, lambda x, y: [(x, y)], "gradient"),
        ({"preprocess": torch.Tensor.detach}, lambda x, y: [(x, y)], "gradient"),
        ({"preprocess": nn.functional.dropout}, lambda x, y: [(x, y)], "stochastic"),
    ],
)
def test_fit_rejects_invalid_input(options, create_loader, message, build_network, create_batch):
    with pytest.raises(ValueError, match=message):
        mh.Detector(build_network(), **options).fit(create_loader(*create_batch(60)))


def test_fit_rejects_calibration_images_that_it_fits_on(build_network, create_batch):
    batch = create_batch(60)
    with pytest.raises(ValueError, match="duplicates"):
        mh.Detector(build_network(), method="softmax").fit([batch], [batch])


@pytest.mark.parametrize("method", ["mhui", "multi_mahalanobis", "gram"])
def test_fit_accepts_a_vision_transformer_with_unobserved_classes(method, create_batch):
    transformer = models.VisionTransformer(16, 4, 3, num_heads=2, hidden_dim=16, mlp_dim=16)
    nn.init.normal_(transformer.heads.head.weight)
    images, _ = create_batch(50, channel_count=3)
    detector = mh.Detector(transformer, method=method).fit(images, evaluate=False)
    assert "encoder.layers.encoder_layer_1" in detector.taps
    result = detector.examine(images)
    assert result.logits.shape == (50, 1000)
    assert len(result.score.unique()) > 1


def test_seed_determines_the_fit(build_network, create_batch):
    classifier, batch = build_network(), create_batch(60)
    first, second, third = (
        mh.Detector(deepcopy(classifier), method="mhui", seed=seed).fit([batch]).score(batch[0])
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, second)
    assert not torch.equal(first, third)


def test_sampling_is_uniform_over_a_loader_sorted_by_class():
    loader = ((torch.full((100, 1, 2, 2), n / 9), torch.full((100,), n)) for n in range(10))
    sample = sample_images(loader, 200)
    assert len(sample) == 200
    assert sample.labels.bincount().min() >= 10
    assert len(sample.labels[:50].unique()) == 10
    torch.testing.assert_close(sample.floats()[:, 0, 0, 0], sample.labels / 9)


def compress_jpeg(pixels):
    Image.fromarray(pixels).save(buffer := BytesIO(), "JPEG", quality=75)
    return transforms.functional.to_tensor(Image.open(buffer))


@pytest.mark.parametrize("name", ["googlenet", "resnet18"])
def test_bundled_detector_flags_pgd_but_not_jpeg(name, sample):
    detector, test = mh.Detector.pretrained(name), sample.test[:100]
    images, labels = test.floats(), test.labels
    adversarial = mh.attacks.pgd(detector.model, images[:10], labels[:10], eps=4 / 255, steps=5)
    assert detector.predict(adversarial).float().mean() >= 0.9
    assert detector.predict(images).float().mean() < 0.12
    compressed = torch.stack([compress_jpeg(pixels) for pixels in test.pixels.numpy()])
    assert detector.predict(compressed).float().mean() < 0.15
