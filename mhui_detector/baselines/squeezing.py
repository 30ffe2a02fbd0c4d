"""Feature squeezing (Xu et al., 2018): how far the prediction moves when the image is simplified.

    score = maxₛ ‖softmax(f(x)) − softmax(f(s(x)))‖₁

The squeezers s are the paper's for CIFAR-10, 5 bits and a 2×2 median, without its non-local means.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from mhui_detector.method import SinglePassMethod

MAX_LEVEL = 2**5 - 1


class FeatureSqueezing(SinglePassMethod):
    """It takes three forward passes. Gradients pass straight through the bit-depth reduction."""

    def examine(self, images: Tensor) -> tuple[Tensor, Tensor]:
        quantized = (images.detach() * MAX_LEVEL).round() / MAX_LEVEL + (images - images.detach())
        variants = images, quantized, apply_median_filter(images)
        logits = torch.stack([self.classifier(variant) for variant in variants])
        probs = logits.cpu().double().softmax(-1)
        # Scores near the maximum of 2 would tie in float32.
        return (probs[1:] - probs[0]).abs().sum(-1).amax(0), logits[0, :, None]


def apply_median_filter(images: Tensor) -> Tensor:
    """Return the 2×2 median of `images`: the greater of the two middle values, as in SciPy."""
    padded = F.pad(images, (1, 0, 1, 0), mode="replicate")
    upper, lower = padded[:, :, :-1], padded[:, :, 1:]
    high, low = upper.maximum(lower), upper.minimum(lower)
    return high[..., 1:].minimum(high[..., :-1]).maximum(low[..., 1:].maximum(low[..., :-1]))
