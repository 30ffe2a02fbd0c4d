"""Statistics of how far the heads, or the logits of a smaller image, agree with the classifier."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

# A perturbation is tuned to the classifier's pixel grid, and the image's content is not.
DOWNSCALING_FACTOR = 5 / 7
SCALE_STATISTIC_COUNT = 10


def count_head_statistics(head_count: int) -> int:
    """Return the number of columns of `compute_head_statistics` for `head_count` heads."""
    return 3 * head_count + 2


def compute_head_statistics(head_logits: Tensor) -> Tensor:
    """Return (batch, 3·heads + 2) statistics of `head_logits`, (batch, heads, classes).

    Per head: the negative log-likelihood of the final prediction, the logit margin and the entropy.
    The last two columns approach 1 at the decision boundary, where minimum-norm attacks stop.
    """
    log_probs = head_logits.float().log_softmax(-1)
    predictions = log_probs[:, -1:].argmax(-1, keepdim=True).expand(-1, log_probs.shape[1], 1)
    negative_log_likelihoods = -log_probs.gather(2, predictions)[..., 0]
    logit_margins = -log_probs.topk(2).values.diff()[..., 0]
    entropies = -(log_probs.exp() * log_probs).sum(-1)
    proximities = [(-logit_margins[:, -1:] / scale).exp() for scale in (0.3, 1)]
    per_head = [values.log1p() for values in (negative_log_likelihoods, logit_margins, entropies)]
    return torch.cat([*per_head, *proximities], dim=1)


def compute_scale_statistics(downscaled_logits: Tensor, logits: Tensor) -> Tensor:
    """Return (batch, `SCALE_STATISTIC_COUNT`) statistics of two sets of logits, (batch, classes).

    They are the drop of the predicted class's logit and of the mean logit under `downscale_images`,
    and then `compute_head_statistics` with `downscaled_logits` as the only head.
    """
    drops = (logits - downscaled_logits).float()
    predicted_drops = drops.gather(1, logits.argmax(1, keepdim=True))
    head_statistics = compute_head_statistics(torch.stack([downscaled_logits, logits], dim=1))
    return torch.cat([predicted_drops, drops.mean(1, keepdim=True), head_statistics], dim=1)


def downscale_images(images: Tensor, *, keep_size: bool) -> Tensor:
    """Shrink `images`, (batch, channels, height, width); with `keep_size`, pad them back."""
    height, width = images.shape[2:]
    size = [max(1, round(DOWNSCALING_FACTOR * side)) for side in (height, width)]
    # Antialiasing has no ONNX export, and at this factor it changes little.
    downscaled = F.interpolate(images, size, mode="bilinear")
    if not keep_size:
        return downscaled
    rows, columns = height - size[0], width - size[1]
    padding = columns // 2, columns - columns // 2, rows // 2, rows - rows // 2
    return F.pad(downscaled, padding, "replicate")


@torch.no_grad()
def accepts_downscaled_images(classifier: nn.Module, images: Tensor) -> bool:
    """Return whether `classifier` also takes `images` at a smaller size, as most CNNs do."""
    try:
        logits = classifier(downscale_images(images, keep_size=False))
    except Exception:  # Libraries report a fixed input size with various exception types.
        return False
    return bool(logits.shape == classifier(images).shape)
