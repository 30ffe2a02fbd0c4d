"""GoogLeNet (Szegedy et al., 2014) with a stem for small images."""

from collections import OrderedDict

from torch import nn
from torchvision.models.googlenet import BasicConv2d, Inception

from mhui_core.models.layers import CenterPixels, create_classifier_layers, scale_channels

# Channels at width 1: the 1×1 branch, two (reduce, convolve) branches, and the pooling branch.
INCEPTION_CHANNELS = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}


def build_googlenet(num_classes: int, *, width: float = 1.0, stem_stride: int = 1) -> nn.Sequential:
    """Return nine inception blocks, with channel counts multiplied by `width`.

    `stem_stride=2` halves the resolution, which makes every block about four times cheaper.
    """
    channels = scale_channels(192, width)
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        center=CenterPixels(),
        stem=BasicConv2d(3, channels, kernel_size=3, stride=stem_stride, padding=1),
    )
    for name, full_sizes in INCEPTION_CHANNELS.items():
        if name in ("4a", "5a"):
            layers[f"maxpool{name[0]}"] = nn.MaxPool2d(3, stride=2, padding=1)
        sizes = [scale_channels(size, width) for size in full_sizes]
        layers[f"inception{name}"] = Inception(channels, *sizes)
        channels = sizes[0] + sizes[2] + sizes[4] + sizes[5]
    return nn.Sequential(layers | create_classifier_layers(channels, num_classes))
