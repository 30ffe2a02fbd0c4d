"""`Detector.to_module` in PyTorch, through `torch.export`, and as an ONNX file."""

import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from torch import nn
from torchvision import models, transforms

import mhui_core as mh
from mhui_detector.registry import DETECTORS

DYNAMIC_BATCH = ({0: torch.export.Dim("batch")},)
# An interpreter with onnxruntime, which has no build for every Python that this project supports.
ONNXRUNTIME_PYTHON = (
    sys.executable if find_spec("onnxruntime") else os.environ.get("MHUI_ONNXRUNTIME_PYTHON")
)
ONNXRUNTIME_SCRIPT = """
import numpy as np, onnxruntime
session, images = onnxruntime.InferenceSession("detector.onnx"), np.load("images.npy")
outputs = [session.run(None, {"images": batch}) for batch in (images[:1], images[1:])]
np.savez("outputs.npz", *map(np.concatenate, zip(*outputs)))
"""


@pytest.fixture(scope="module", params=list(DETECTORS))
def exported(request, build_network, create_batch):
    torch.manual_seed(0)
    normalize = transforms.Normalize([0.5], [0.25])
    detector = mh.Detector(build_network(), normalize, 0.3, method=request.param)
    image_count = 440 if "mahalanobis" in request.param else 40
    detector.fit(create_batch(image_count)[0], epochs=1, evaluate=False)
    return detector, detector.to_module()


def assert_same_outputs(outputs, detector, images):
    (logits, scores, flags), expected = map(torch.as_tensor, outputs), detector.examine(images)
    torch.testing.assert_close(logits, expected.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(scores, expected.score, atol=1e-3, rtol=1e-3)
    assert torch.equal(flags, scores > detector.threshold)


def test_exported_program_has_the_same_scores_at_any_batch_size(exported, create_batch, tmp_path):
    (detector, module), (images, _) = exported, create_batch(9)
    program = torch.export.export(module.eval(), (images[:2],), dynamic_shapes=DYNAMIC_BATCH)
    torch.export.save(program, tmp_path / "detector.pt2")
    for function in (module, torch.export.load(tmp_path / "detector.pt2").module()):
        for batch in (images[:1], images):
            assert_same_outputs(function(batch), detector, batch)


@pytest.mark.skipif(not ONNXRUNTIME_PYTHON, reason="set MHUI_ONNXRUNTIME_PYTHON")
def test_onnx_runtime_has_the_same_scores_at_any_batch_size(exported, create_batch, tmp_path):
    (detector, module), (images, _) = exported, create_batch(9)
    path = tmp_path / "detector.onnx"
    torch.onnx.export(module, (images[:2],), path, dynamic_shapes=DYNAMIC_BATCH, verbose=False)
    np.save(tmp_path / "images.npy", images.numpy())
    subprocess.run([ONNXRUNTIME_PYTHON, "-c", ONNXRUNTIME_SCRIPT], cwd=tmp_path, check=True)
    with np.load(tmp_path / "outputs.npz") as outputs:
        assert_same_outputs(outputs.values(), detector, images)


def test_module_of_a_transformer_is_independent_of_the_classifier(create_batch):
    transformer = models.VisionTransformer(16, 4, 2, num_heads=2, hidden_dim=16, mlp_dim=16)
    nn.init.normal_(transformer.heads.head.weight)
    images, _ = create_batch(40, channel_count=3)
    detector = mh.Detector(transformer, method="mhui").fit(images, evaluate=False)
    module = detector.to_module()
    assert_same_outputs(expected := module(images), detector, images)
    assert transformer.training
    for weight in transformer.parameters():
        nn.init.zeros_(weight)
    torch.testing.assert_close(module(images), expected)


def test_nan_is_flagged(build_network, create_batch):
    detector = mh.Detector(build_network(), method="softmax")
    module = detector.fit(create_batch(40)[0], evaluate=False).to_module()
    assert module(torch.full((2, 1, 16, 16), torch.nan))[2].all()


def test_a_branch_on_pixel_values_is_rejected(build_network, create_batch):
    detector = mh.Detector(
        build_network(), lambda x: x if x.max() <= 1 else x / 2, method="softmax"
    )
    with pytest.raises(ValueError, match="export"):
        detector.fit(create_batch(40)[0], evaluate=False).to_module()
