"""Layers that the backbones share."""

from torch import Tensor, nn

# oneDNN's strided 1×1 convolution corrupts the heap in its backward pass with fewer channels.
MIN_CHANNELS = 8


class CenterPixels(nn.Module):
    """Map [0, 1] to [-1, 1] inside the model, so that attacks work in pixel units."""

    def forward(self, images: Tensor) -> Tensor:
        if images.requires_grad:
            # Makes the input gradient contiguous; other libraries' attacks call `view` on it.
            images = images.flatten().view(images.shape)
        return 2 * images - 1


def scale_channels(channels: int, width: float) -> int:
    """Return `channels` × `width`, rounded, and at least `MIN_CHANNELS`."""
    return max(MIN_CHANNELS, round(channels * width))


def create_classifier_layers(channels: int, num_classes: int) -> dict[str, nn.Module]:
    """Return the named layers from a feature map of `channels` to `num_classes` logits."""
    return {
        "avgpool": nn.AdaptiveAvgPool2d(1),
        "flatten": nn.Flatten(),
        "fc": nn.Linear(channels, num_classes),
    }


def find_final_linear(backbone: nn.Module) -> str | None:
    """Return the name of the classification layer: `fc`, or else the last `nn.Linear`."""
    names = [name for name, layer in backbone.named_modules() if isinstance(layer, nn.Linear)]
    return "fc" if "fc" in names else next(reversed(names), None)


def remove_classifier(backbone: nn.Module) -> nn.Linear:
    """Remove and return the classification layer, so that `backbone` returns its features."""
    if not (name := find_final_linear(backbone)):
        raise ValueError("the backbone must end in an nn.Linear layer, but it has none")
    classifier = backbone.get_submodule(name)
    assert isinstance(classifier, nn.Linear)
    backbone.set_submodule(name, nn.Identity())
    return classifier
