"""ResNet-18 (He et al., 2016) with a stem for small images."""

from collections import OrderedDict

from torch import nn
from torchvision.models.resnet import BasicBlock, conv1x1
from torchvision.ops import Conv2dNormActivation

from mhui_core.models.layers import CenterPixels, create_classifier_layers, scale_channels


def build_resnet18(num_classes: int, *, width: float = 1.0, stem_stride: int = 1) -> nn.Sequential:
    """Return four stages of two residual blocks, with channel counts multiplied by `width`.

    Layers are named as in torchvision. `stem_stride` is the stride of the first convolution.
    """
    sizes = [scale_channels(channels, width) for channels in (64, 128, 256, 512)]
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        center=CenterPixels(),
        stem=Conv2dNormActivation(3, sizes[0], stride=stem_stride),
        layer1=nn.Sequential(BasicBlock(sizes[0], sizes[0]), BasicBlock(sizes[0], sizes[0])),
        layer2=_build_downsampling_stage(sizes[0], sizes[1]),
        layer3=_build_downsampling_stage(sizes[1], sizes[2]),
        layer4=_build_downsampling_stage(sizes[2], sizes[3]),
    )
    return nn.Sequential(layers | create_classifier_layers(sizes[3], num_classes))


def _build_downsampling_stage(in_channels: int, out_channels: int) -> nn.Sequential:
    shortcut = nn.Sequential(
        conv1x1(in_channels, out_channels, stride=2), nn.BatchNorm2d(out_channels)
    )
    return nn.Sequential(
        BasicBlock(in_channels, out_channels, stride=2, downsample=shortcut),
        BasicBlock(out_channels, out_channels),
    )
