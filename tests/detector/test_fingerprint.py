"""A detector never scores with a stale copy of its classifier."""

from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune

import mhui_core as mh
from mhui_detector.fingerprint import _hash_on_device, compute_checksum


@pytest.fixture
def images(create_batch):
    return create_batch(40)[0]


@pytest.fixture
def detector(images):
    layers = [nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.LeakyReLU(), nn.Flatten()]
    classifier = nn.Sequential(*layers, nn.Linear(4 * 14 * 14, 2)).eval()
    return mh.Detector(classifier, method="softmax").fit(images, evaluate=False)


def run_fused_optimizer_step(detector):
    detector.model(torch.rand(2, 1, 16, 16)).sum().backward()
    torch.optim.AdamW(detector.model.parameters(), fused=True).step()


EDITS = {
    "fused optimizer": run_fused_optimizer_step,
    "one element of data": lambda d: d.model[4].weight.data[1, 500].add_(1e-4),
    "numpy view": lambda d: d.model[0].bias.detach().numpy().fill(0),
    "permutation": lambda d: setattr(d.model[4].weight, "data", d.model[4].weight.data.flip(0)),
    "pruning": lambda d: prune.l1_unstructured(d.model[0], "weight", 0.3),
    "parameter": lambda d: setattr(d.model[0], "bias", nn.Parameter(torch.zeros(4))),
    "layer": lambda d: d.model.__setitem__(4, nn.Linear(4 * 14 * 14, 2)),
    "activation": lambda d: d.model.__setitem__(2, nn.Tanh()),
    "attribute": lambda d: setattr(d.model[2], "negative_slope", 0.9),
    "tuple attribute": lambda d: vars(d.model[0]).update(dilation=(2, 2), padding=(1, 1)),
    "forward": lambda d: setattr(d.model[2], "forward", torch.tanh),
    "hook": lambda d: d.model[0].register_forward_hook(lambda *call: -call[2]),
    "running statistics": lambda d: d.model.train()(torch.rand(2, 1, 16, 16)),
    "model": lambda d: setattr(d, "model", nn.Sequential(nn.Flatten(), nn.Linear(256, 2))),
    "preprocess": lambda d: setattr(d, "preprocess", lambda images: 1 - images),
}


@pytest.mark.parametrize("edit", EDITS)
def test_changed_classifier_is_rejected(edit, detector, images):
    EDITS[edit](detector)
    for call in (detector.score, detector.predict, detector.examine):
        with pytest.raises(ValueError, match="changed"):
            call(images)


@pytest.mark.parametrize(
    "edit",
    [
        lambda d: d.model.load_state_dict(deepcopy(d.model.state_dict())),
        lambda d: setattr(d, "model", deepcopy(d.model)),
        lambda d: d.model.double(),
        lambda d: d.model.train(),
    ],
)
def test_equivalent_classifier_is_accepted(edit, detector, images):
    expected = detector.score(images)
    edit(detector)
    torch.testing.assert_close(detector.score(images), expected)


def test_restored_weights_are_accepted_again(detector, images):
    expected = detector.score(images)
    detector.model[0].weight.data.neg_()
    with pytest.raises(ValueError, match="changed"):
        detector.score(images)
    detector.model[0].weight.data.neg_()
    assert torch.equal(detector.score(images), expected)


def test_checksum_leaves_the_weights_resizable():
    layer = nn.BatchNorm1d(2)
    compute_checksum(layer)
    assert layer.running_mean.resize_(100).shape == (100,)


@given(st.integers(0, 9999), st.sampled_from([torch.float32, torch.bfloat16, torch.float64]))
def test_accelerator_hash_covers_every_element_and_its_position(index, dtype):
    tensors = [torch.tensor(3), torch.linspace(1, 2, 10_000).to(dtype)]
    original = _hash_on_device(tensors)
    assert _hash_on_device([tensors[0], tensors[1].flip(0)]) != original
    tensors[1][index] *= -1
    assert _hash_on_device(tensors) != original
