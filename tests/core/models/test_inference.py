import pytest
import torch
from torch import nn
from torchvision import models

import mhui_core as mh
from mhui_core.models.inference import copy_for_inference, fuse_for_inference


def update_statistics(model):
    model.train()(torch.rand(8, 3, 32, 32))
    return model.eval()


class SharedOutput(nn.Module):
    """Its convolution feeds the shortcut too, so folding the BatchNorm in would be wrong."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, images):
        maps = self.conv(images)
        return (maps + self.bn(maps)).mean((2, 3))


@pytest.mark.parametrize(
    ("build", "norm_count"),
    [
        (lambda: mh.build_backbone("googlenet", 4, width=0.1), 0),
        (lambda: models.resnet18(num_classes=4), 0),
        (SharedOutput, 1),
    ],
)
def test_an_inference_copy_has_the_same_logits_and_gradients(build, norm_count):
    model, images = update_statistics(build()), torch.rand(3, 3, 32, 32, requires_grad=True)
    copy = copy_for_inference(model)
    expected, actual = model(images), copy(images)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
    gradients = [torch.autograd.grad(logits.sum(), images)[0] for logits in (actual, expected)]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)
    assert sum(isinstance(layer, nn.BatchNorm2d) for layer in copy.modules()) == norm_count
    assert all(weight.requires_grad for weight in model.parameters())


def test_a_tapped_convolution_keeps_its_output():
    backbone = update_statistics(mh.build_backbone("resnet18", 4, width=0.125))
    model = mh.MultiHead(backbone, 4, taps=["layer1.0.conv1", "layer2.0.bn1"])
    images = torch.rand(3, 3, 32, 32)
    expected = model.head_logits(images)
    torch.testing.assert_close(
        copy_for_inference(model).head_logits(images), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["googlenet", "resnet18"])
def test_the_bundled_networks_are_fused(name):
    fused = fuse_for_inference(mh.load_pretrained(name), (3, 32, 32))
    assert fused.is_copy
    assert not any(isinstance(layer, nn.BatchNorm2d) for layer in fused.modules())


def test_a_copy_with_different_logits_is_discarded():
    class ReadsNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))

        def forward(self, images):
            return (self.block(images) + self.block[0](images)).mean((2, 3))

    model, images = update_statistics(ReadsNorm()), torch.rand(3, 3, 32, 32)
    fused = fuse_for_inference(model, (3, 32, 32))
    assert not fused.is_copy
    torch.testing.assert_close(fused(images), model(images))
