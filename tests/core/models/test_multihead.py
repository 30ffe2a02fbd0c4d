from copy import deepcopy

import pytest
import torch
from torch import nn
from torchvision.models import resnet18

import mhui_core as mh
from mhui_core.models.builders import attach_heads
from mhui_core.registry import BACKBONES


@pytest.mark.parametrize(("name", "heads"), [("googlenet", 10), ("resnet18", 8)])
def test_the_papers_heads_come_from_one_pass(name, heads):
    model = attach_heads(name, mh.build_backbone(name, 7, width=0.125), 7, hidden_units=8).eval()
    images, passes = torch.rand(2, 3, 32, 32), []
    model.backbone.stem.register_forward_hook(lambda *_: passes.append(1))
    logits = model.head_logits(images)
    assert len(passes) == 1
    assert logits.shape == (2, heads, 7) == (2, BACKBONES[name].num_heads, 7)
    assert logits[:, -1].equal(model(images))


def test_full_width_resnet_has_the_usual_size():
    assert sum(p.numel() for p in mh.build_backbone("resnet18", 10).parameters()) == 11_173_962


def test_taps_any_module_and_leaves_no_hook():
    backbone = resnet18(num_classes=4).eval()
    model = mh.MultiHead(backbone, num_classes=4, taps=["layer1.0", "layer3"])
    assert model.head_logits(torch.rand(3, 3, 64, 48)).shape == (3, 3, 4)
    assert not any(module._forward_hooks for module in backbone.modules())


def test_a_later_in_place_activation_does_not_change_a_tap():
    backbone = nn.Sequential(
        nn.Flatten(), nn.Linear(3, 50), nn.ReLU(inplace=True), nn.Linear(50, 2)
    )
    (tap,), _ = mh.MultiHead(backbone, 2, ["1"]).features(torch.rand(1, 3, 1, 1))
    assert tap.min() < 0


def test_an_invalid_tap_is_an_error():
    with pytest.raises(ValueError, match="no layer 'layer9'"):
        mh.MultiHead(resnet18(), 1000, ["layer9"])
    with pytest.raises(ValueError, match="once per forward pass"):
        mh.MultiHead(resnet18().eval(), 1000, ["layer1.0.relu"]).head_logits(
            torch.rand(1, 3, 32, 32)
        )


def test_heads_learn_while_the_backbone_stays_frozen(colours):
    backbone = mh.build_backbone("resnet18", 3, width=0.2).train()
    before = deepcopy(backbone.state_dict())
    model = mh.MultiHead(backbone, 3, ["layer1.0", "layer2.0"])
    recipe = mh.HeadRecipe(epochs=30, batch_size=30, learning_rate=0.01)
    history = mh.train_heads(model, colours.train, recipe, calibration=colours.test)
    assert history.filter(like="head_").iloc[-1].min() > 90
    assert backbone.training
    torch.testing.assert_close(backbone.state_dict(), before, rtol=0, atol=0)
