"""FGSM (Goodfellow et al., 2014) and PGD (Madry et al., 2018): steps along a gradient's sign."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhui_core.attacks.base import (
    Epsilon,
    accept_epsilon_list,
    check_gradient,
    compute_input_gradient,
    define_attack,
    take_step,
)
from mhui_core.models.adapter import adapt_classifier
from mhui_core.utils.checks import check_epsilon, check_labels, check_logits, check_positive

# exp(−70), times the weights of a few layers, is at the end of float32's range.
MIN_LOG_ODDS = -70


@accept_epsilon_list
@define_attack
def fgsm(model: nn.Module, images: Tensor, labels: Tensor, *, eps: Epsilon) -> Tensor:
    """Return x + ε·sign(∇ₓ cross-entropy), clipped to [0, 1]. One gradient serves all `eps`."""
    return take_step(images, compute_gradient_sign(model, images, labels), eps)


@define_attack
def pgd(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int = 20,
    step_size: float | None = None,
    random_start: bool = True,
) -> Tensor:
    """Return the result of `steps` FGSM steps, each projected to within `eps` of `images`.

    `step_size` is in pixel units, 2.5·`eps` / `steps` by default. `random_start` begins at a
    uniformly random point within `eps`.
    """
    check_positive(steps=steps)
    if step_size is None:
        step_size = 2.5 * eps / steps
    else:
        check_epsilon(step_size, "step_size")
    adversarial = images
    if random_start:
        uniform = torch.rand_like(images, memory_format=torch.channels_last)
        adversarial = take_step(images, 2 * uniform - 1, eps)
    for step in range(steps):
        direction = compute_gradient_sign(model, adversarial, labels, validate=step == 0)
        adversarial = take_step(adversarial, direction, step_size).clamp(images - eps, images + eps)
    return adversarial


def compute_gradient_sign(
    model: Callable[[Tensor], Tensor], images: Tensor, labels: Tensor, *, validate: bool = True
) -> Tensor:
    """Return the sign, −1, 0 or 1 per pixel, of the cross-entropy's gradient for `images`.

    With `validate`, invalid logits or labels and a zero or NaN gradient raise `ValueError`.
    """
    model = adapt_classifier(model) if isinstance(model, nn.Module) else model
    # float16 underflows at ordinary confidences.
    min_log_odds = torch.inf if getattr(model, "dtype", None) == torch.float16 else MIN_LOG_ODDS

    def compute_loss(inputs: Tensor) -> Tensor:
        logits = model(inputs)
        if validate:
            check_logits(logits)
            check_labels(labels, *logits.shape)
        targets = labels.to(logits.device, torch.long, copy=True)
        # Where the cross-entropy's gradient would underflow, use the log-odds against the label,
        # whose gradient has the same direction.
        true_logit, other_logits = split_true_logit(logits, targets)
        log_odds = other_logits.logsumexp(1) - true_logit
        cross_entropy = F.cross_entropy(logits, targets, reduction="none")
        return torch.where(log_odds > min_log_odds, cross_entropy, log_odds)

    gradient = compute_input_gradient(compute_loss, images)
    if validate:
        check_gradient(gradient)
    return gradient.sign()


def split_true_logit(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return each label's logit, (batch,), and `logits` with that entry set to −∞."""
    return logits.gather(1, labels[:, None])[:, 0], logits.scatter(1, labels[:, None], -torch.inf)
