"""One example of each kind of plugin. `mhui run plugins` runs the first four."""

from collections import OrderedDict

import torch
from torch import nn
from torch.nn import functional as F
from torchvision.ops import Conv2dNormActivation

import mhui_core as mh
import mhui_detector


@mh.register_backbone("plainnet", display_name="PlainNet", taps=["block1", "block2", "block3"])
def build_plainnet(num_classes, *, width=1.0):
    """Return an untrained classifier of images in [0, 1] with `num_classes` logits."""
    channels = max(8, round(64 * width))
    layers = OrderedDict(
        block1=Conv2dNormActivation(3, channels),
        block2=Conv2dNormActivation(channels, channels, stride=2),
        block3=Conv2dNormActivation(channels, channels, stride=2),
        pool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(channels, num_classes),
    )
    return nn.Sequential(layers)


@mh.register_method("smoothing", display_name="Label smoothing")
class LabelSmoothing(mh.Method):
    """Cross-entropy with smoothed labels. `method_options` sets `amount`."""

    def __init__(self, backbone, *, amount: float = 0.1):
        super().__init__(backbone)
        self.amount = amount

    def loss(self, batch):
        """Return the mean loss of `batch`."""
        return F.cross_entropy(self(batch.images), batch.labels, label_smoothing=self.amount)


@mh.register_attack("half_fgsm", display_name="FGSM on half the pixels")
def attack_half_the_pixels(model, images, labels, *, eps):
    """Return `images`, (batch, 3, height, width), with a random half changed by `eps`."""
    adversarial = mh.attacks.fgsm(model, images, labels, eps=eps)
    return torch.where(torch.rand_like(images) < 0.5, adversarial, images)


@mh.register_score("margin", display_name="Margin")
def compute_margin(probs):
    """Map `probs`, (images, heads, classes), to minus the margin of the heads' mean, (images,)."""
    first, second = probs.mean(1).topk(2).values.unbind(1)
    return second - first


@mhui_detector.register_detector("logit_norm", display_name="Logit norm")
class LogitNorm(mhui_detector.DetectionMethod):
    """For `mh.Detector(method="logit_norm")`, and for `detectors` in the attack benchmark."""

    def fit(self, classifier, images):
        """Store the mean norm of the logits of the clean `images`."""
        self.mean_norm = classifier(images[:500].to(self.device).floats()).norm(dim=1).mean()

    def score(self, images):
        """Return how far each image's logit norm is from that mean, (batch,)."""
        return (self.classifier(images).norm(dim=1) - self.mean_norm).abs()
