"""Heads read a layer's channels per image, whatever the order of its axes."""

import pytest
import timm
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torchvision import models

import mhui_core as mh
from mhui_core.models.taps import select_taps


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


# Each maps a channels-first feature map to a layout; the number is the size that it pools to.
LAYOUTS = {
    "channels first": (lambda x: x, 2),
    "channels last": (lambda x: x.permute(0, 2, 3, 1).contiguous(), 2),
    "batch, tokens, channels": (lambda x: x.flatten(2).transpose(1, 2).contiguous(), 1),
    "batch, channels, tokens": (lambda x: x.flatten(2), 1),
    "tokens, batch, channels": (lambda x: x.flatten(2).permute(2, 0, 1).contiguous(), 1),
    "windows": (lambda x: x.permute(0, 2, 3, 1).flatten(0, 1), 1),
    "tuple": (lambda x: (x.permute(0, 2, 3, 1), None), 2),
}


class LayoutNetwork(nn.Module):
    def __init__(self, rearrange, channels):
        super().__init__()
        self.convolution, self.tap = nn.Conv2d(3, channels, 1), Apply(rearrange)
        self.fc = nn.Linear(channels, 3)

    def forward(self, images):
        feature_map = self.convolution(images)
        self.tap(feature_map)
        return self.fc(feature_map.mean((2, 3)))


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(max_examples=12)
@given(*[st.sampled_from([2, 3, 4])] * 4)
def test_features_are_pooled_over_space_even_if_axes_have_equal_sizes(
    layout, count, channels, height, width
):
    rearrange, size = LAYOUTS[layout]
    network, images = LayoutNetwork(rearrange, channels), torch.rand(count, 3, height, width)
    (actual,), _ = mh.MultiHead(network, 3, ["tap"]).features(images)
    expected = F.adaptive_avg_pool2d(network.convolution(images), size).flatten(1)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("rearrange", "message"),
    [(lambda x: x.mean(0), "per image"), (lambda x: x.flip(0), "mixes"), (str, "per image")],
)
def test_a_tap_without_values_per_image_is_an_error(rearrange, message):
    with pytest.raises(ValueError, match=message):
        mh.MultiHead(LayoutNetwork(rearrange, 4), 3, ["tap"]).features(torch.rand(2, 3, 4, 4))


def build_transformers_model(name, **options):
    config = getattr(transformers, f"{name}Config")(num_labels=3, **options)
    return getattr(transformers, f"{name}ForImageClassification")(config)


def build_torchvision_vit():
    model = models.VisionTransformer(32, 8, 2, 2, hidden_dim=16, mlp_dim=16, num_classes=3)
    nn.init.normal_(model.heads.head.weight)
    return model


VIT_OPTIONS = {"image_size": 32, "patch_size": 8, "hidden_size": 16, "intermediate_size": 16}
VIT_OPTIONS |= {"num_hidden_layers": 2, "num_attention_heads": 2}
CONVNEXT_STAGES = [
    models.convnext.CNBlockConfig(8, 16, 1),
    models.convnext.CNBlockConfig(16, None, 1),
]
# With each architecture, the channel counts of its blocks. Several equal a spatial size.
ARCHITECTURES = {
    "torchvision ViT": (build_torchvision_vit, {16}),
    "torchvision Swin": (
        lambda: models.SwinTransformer([4, 4], 8, [2, 1], [2, 2], [4, 4], num_classes=3),
        {8, 16},
    ),
    "torchvision ConvNeXt": (lambda: models.ConvNeXt(CONVNEXT_STAGES, num_classes=3), {8, 16}),
    "timm ViT": (
        lambda: timm.create_model(
            "vit_tiny_patch16_224", img_size=32, patch_size=8, embed_dim=18, depth=2, num_classes=3
        ),
        {18},
    ),
    "timm Swin": (
        lambda: timm.models.SwinTransformer(
            32, embed_dim=8, depths=(1, 1), num_heads=(2, 2), window_size=4, num_classes=3
        ),
        {8, 16},
    ),
    "timm ConvNeXt": (
        lambda: timm.models.ConvNeXt(depths=(1, 1, 1, 1), dims=(8, 16, 16, 16), num_classes=3),
        {8, 16},
    ),
    "transformers ViT": (lambda: build_transformers_model("ViT", **VIT_OPTIONS), {16}),
    "transformers CLIP": (
        lambda: build_transformers_model("CLIP", vision_config=VIT_OPTIONS),
        {16},
    ),
    "transformers Swin": (
        lambda: build_transformers_model(
            "Swin", image_size=32, embed_dim=8, depths=[1, 1], num_heads=[2, 2], window_size=4
        ),
        {8, 16},
    ),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_real_architectures_work_with_automatic_taps(name, sample):
    build, channel_counts = ARCHITECTURES[name]
    backbone, data = build(), mh.Images(sample.test.pixels[:16], torch.arange(16) % 3)
    model = mh.MultiHead(backbone, 3, select_taps(backbone, (3, 32, 32)), pool_size=1)
    mh.train_heads(model, data, mh.HeadRecipe(epochs=1))
    table = mh.fgsm_sweep(model, data.floats(), data.labels, epsilons=[0.1])
    assert table["auroc"].between(0, 100).all()

    features, _ = model.eval().features(data.floats())
    assert len(features) >= 2
    assert {values.shape[1] for values in features} <= channel_counts
    alone, in_batch = model.head_logits(data[:1].floats()), model.head_logits(data.floats())[:1]
    torch.testing.assert_close(alone, in_batch, atol=1e-4, rtol=0)


def test_automatic_taps_are_block_outputs():
    taps = select_taps(models.resnet18(), (3, 32, 32))
    assert (taps[0], taps[1], taps[-1], len(taps)) == ("maxpool", "layer1.0", "avgpool", 8)
