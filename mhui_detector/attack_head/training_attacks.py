"""Cheap randomised variants of FGSM and PGD: the attack head's positive training examples."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhui_core.attacks.gradient import split_true_logit
from mhui_core.utils.hardware import autocast

TensorFunction = Callable[[Tensor], Tensor]
BISECTION_COUNT = 5
# The frequencies of steps along the gradient's sign, the gradient, its largest entries, and its
# sign per block.
STEP_TYPE_WEIGHTS = (0.6, 0.26, 0.06, 0.08)
# From this many pixels on, a gradient is expensive and smaller budgets suffice for an attack.
LARGE_IMAGE_PIXELS = 96**2


def is_large(shape: tuple[int, ...]) -> bool:
    """Return whether images of `shape`, (…, height, width), have the size of photographs."""
    return shape[-2] * shape[-1] >= LARGE_IMAGE_PIXELS


@torch.enable_grad()
def compute_perturbations(classifier: nn.Module, images: Tensor) -> Tensor:
    """Return the perturbations of attacks on the classes that `classifier` predicts for `images`.

    `images` has shape (batch, channels, height, width), in [0, 1], and the result has shape
    (batch, attacks, channels, height, width). The attacks have one step and several steps. Small
    images get a third: the second, scaled down to the decision boundary.
    """

    def compute_logits(batch: Tensor) -> Tensor:
        with autocast(batch.device, reduced_precision=True):
            logits: Tensor = classifier(batch)
        return logits.float()

    inputs = images.clone().requires_grad_()
    logits = compute_logits(inputs)
    predictions = logits.argmax(1)
    is_targeted = sample_uniform(images).flatten() < 0.2
    targets = torch.randint_like(predictions, logits.shape[1]).where(is_targeted, predictions)
    margin = partial(_compute_logit_margin, predictions=predictions)
    gradient = None
    if logits.requires_grad:
        loss = -margin(logits, targets).sum()
        (gradient,) = torch.autograd.grad(loss, inputs, allow_unused=True)
    if gradient is None or not gradient.any():
        raise ValueError(
            "the gradient with respect to the images is missing or zero, so no training attack "
            'can run; make classifier and preprocess differentiable, or use method="mhui"'
        )

    step_count, max_levels = (4, 5) if is_large(images.shape) else (6, 10)
    epsilons = sample_log_uniform(images, 0.8, 1.6 * max_levels) / 255
    one_step = epsilons * _compute_step(gradient, _sample_step_types(images))

    step_types, epsilons = (
        _sample_step_types(images),
        sample_log_uniform(images, 1, max_levels) / 255,
    )
    is_linf, step_sizes = step_types == 0, epsilons * sample_log_uniform(images, 0.25, 0.8)
    random_start = epsilons * (2 * torch.rand_like(images) - 1)
    multi_step = random_start * (is_linf & (sample_uniform(images) < 0.6))
    for step in range(step_count):
        if step:
            inputs = (images + multi_step).clamp(0, 1).requires_grad_()
            loss = -margin(compute_logits(inputs), targets).sum()
            (gradient,) = torch.autograd.grad(loss, inputs)
        update = step_sizes * _compute_step(gradient, step_types)
        projected = (multi_step + update).clamp(-epsilons, epsilons)
        multi_step = torch.where(is_linf, projected, multi_step + update / 3)

    perturbations = [one_step, multi_step]
    if not is_large(images.shape):
        perturbations.append(
            _bisect_to_boundary(
                lambda x: margin(compute_logits(x), predictions), images, multi_step
            )
        )
    return (images[:, None] + torch.stack(perturbations, dim=1)).clamp(0, 1) - images[:, None]


def imitate_other_classifiers(perturbations: Tensor) -> Tensor:
    """Return `perturbations`, (batch, channels, height, width), with other spatial correlations.

    An attack may be transferred from any architecture, and a strided one has smooth gradients
    under the white noise of the sign function. So they are smoothed, mixed with noise, and clipped
    to a budget from 3/255 to 10/255.
    """
    smooth = perturbations.lerp(
        perturbations.mean(1, keepdim=True), 0.6 * sample_uniform(perturbations)
    )
    for axis in (2, 3):
        smooth = smooth + sample_uniform(smooth).sqrt() * smooth.roll(1, axis)
    noise = sample_log_uniform(smooth, 0.4, 1.4) * torch.randn_like(smooth)
    mixed = smooth / compute_rms(smooth) + noise
    clipped = (sample_log_uniform(mixed, 0.5, 3) * mixed).clamp(-1, 1)
    return sample_log_uniform(mixed, 3, 10) / 255 * clipped


def compute_rms(images: Tensor) -> Tensor:
    """Return the positive root mean square of each of `images`, with shape (batch, 1, 1, 1)."""
    return images.square().mean((1, 2, 3), keepdim=True).sqrt().clamp_min(1e-18)


def sample_uniform(images: Tensor) -> Tensor:
    """Return a uniform value in [0, 1) for each of `images`, with shape (batch, 1, 1, 1)."""
    return torch.rand(len(images), 1, 1, 1, device=images.device)


def sample_log_uniform(images: Tensor, low: float, high: float) -> Tensor:
    """Return a value from `low` to `high` for each of `images`, with shape (batch, 1, 1, 1)."""
    return low * torch.pow(high / low, sample_uniform(images))


def _compute_logit_margin(logits: Tensor, targets: Tensor, *, predictions: Tensor) -> Tensor:
    """Return the margin of `predictions` over `targets`, or where equal over all other classes."""
    predicted_logit, other_logits = split_true_logit(logits, predictions)
    target_logit = logits.gather(1, targets[:, None])[:, 0]
    return predicted_logit - target_logit.where(targets != predictions, other_logits.logsumexp(1))


def _sample_step_types(images: Tensor) -> Tensor:
    step_types = torch.multinomial(torch.tensor(STEP_TYPE_WEIGHTS), len(images), replacement=True)
    return step_types.to(images.device).view(-1, 1, 1, 1)


def _compute_step(gradient: Tensor, step_types: Tensor) -> Tensor:
    """Return each image's step direction, for its index into `STEP_TYPE_WEIGHTS`."""
    normalized = gradient / compute_rms(gradient)
    sparse = 6 * gradient.sign() * (normalized.abs() > 3)
    # A step that is constant per block has little high-frequency residual.
    pooled = F.avg_pool2d(gradient, (2 ** torch.randint(4, (2,))).tolist(), ceil_mode=True)
    blocks = 2 * F.interpolate(pooled, gradient.shape[2:]).sign()
    step = gradient.sign()
    for step_type, alternative in enumerate([normalized, sparse, blocks], 1):
        step = alternative.where(step_types == step_type, step)
    return step


@torch.no_grad()
def _bisect_to_boundary(margin: TensorFunction, images: Tensor, perturbation: Tensor) -> Tensor:
    """Return the smallest fraction of `perturbation` that makes `margin` of `images` negative."""
    low, high = images.new_zeros(len(images)), images.new_ones(len(images))
    for _ in range(BISECTION_COUNT):
        middle = (low + high) / 2
        is_successful = margin((images + middle.view(-1, 1, 1, 1) * perturbation).clamp(0, 1)) < 0
        low = torch.where(is_successful, low, middle)
        high = torch.where(is_successful, middle, high)
    return high.view(-1, 1, 1, 1) * perturbation
