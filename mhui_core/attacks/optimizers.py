"""Minimize any loss per image within an L∞ budget, with gradients or without.

Candidates are evaluated at 8 bits, and an image's search ends with its first success.
"""

import math
from bisect import bisect_left
from collections.abc import Callable

import torch
from torch import Tensor

from mhui_core.attacks.base import require_gradient
from mhui_core.data.images import quantize_to_8_bits
from mhui_core.utils.contexts import use_float32_gradients

# (candidates, the index of each one's image) → (loss, whether it is a success), both (batch,).
Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]

# Square halves its squares' area after these fractions of the queries.
SQUARE_MILESTONES = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)
SQUARE_INITIAL_AREA = 0.8
APGD_MOMENTUM, APGD_MIN_IMPROVEMENT_RATE = 0.25, 0.75


def minimize_with_apgd(
    objective: Objective,
    images: Tensor,
    *,
    eps: float,
    steps: int,
    random_start: bool = False,
    groups: Tensor | None = None,
) -> Tensor:
    """Return per image its first success, or else its lowest loss, in `steps` of APGD.

    APGD (Croce and Hein, 2020) is PGD with momentum, which halves an image's step size and returns
    to its best iterate when the loss stalls. `images` are (batch, channels, height, width), and
    `eps` is in pixel units. Images with equal `groups`, (batch,) indices, stop at one success.
    """
    lower_bound, upper_bound = (images - eps).clamp_min(0), (images + eps).clamp_max(1)
    active = torch.arange(len(images), device=images.device)
    groups = active if groups is None else groups
    current = images + eps * (2 * torch.rand_like(images) - 1) if random_start else images
    current = previous = current.clamp(lower_bound, upper_bound)
    best, gradient, best_gradient = current.clone(), *images.new_zeros(2, *images.shape)
    loss, best_loss, checkpoint_loss = images.new_full((3, len(images)), math.inf)
    step_size = images.new_full((len(images), 1, 1, 1), 2 * eps)
    improvement_count, was_halved = torch.zeros_like(active), torch.zeros_like(active).bool()
    checkpoints = _list_apgd_checkpoints(steps)
    for step in range(steps + 1):
        with use_float32_gradients(images.device), require_gradient():
            candidates = quantize_to_8_bits(current[active]).requires_grad_()
            new_loss, is_success = objective(candidates, active)
            gradient[active] = torch.autograd.grad(new_loss.sum(), candidates)[0].nan_to_num()
        new_loss = new_loss.detach().to(loss).masked_fill(is_success, -math.inf)
        improvement_count[active] += new_loss < loss[active]
        loss[active] = new_loss
        is_best = (loss < best_loss).view(-1, 1, 1, 1)
        best, best_gradient = current.where(is_best, best), gradient.where(is_best, best_gradient)
        best_loss = best_loss.minimum(loss)
        active = active[~torch.isin(groups[active], groups[active[is_success]])]
        if not len(active):
            break
        if step in checkpoints:
            is_oscillating = improvement_count < APGD_MIN_IMPROVEMENT_RATE * checkpoints[step]
            was_halved = is_oscillating | (~was_halved & (best_loss >= checkpoint_loss))
            mask = was_halved.view(-1, 1, 1, 1)
            current, gradient = best.where(mask, current), best_gradient.where(mask, gradient)
            step_size, checkpoint_loss = (step_size / 2).where(mask, step_size), best_loss
            improvement_count.zero_()
        target = (current - step_size * gradient.sign()).clamp(lower_bound, upper_bound)
        if step:
            target = target.lerp(2 * current - previous, APGD_MOMENTUM)
        previous, current = current, target.clamp(lower_bound, upper_bound)
    return quantize_to_8_bits(best)


@torch.no_grad()
def minimize_with_square(
    objective: Objective, images: Tensor, *, eps: float, queries: int
) -> Tensor:
    """Return per image its first success, or else its lowest loss, in `queries` random trials.

    Square (Andriushchenko et al., 2020) starts from vertical stripes of ±`eps`. Each trial sets
    one square to ±`eps` per channel, and is kept if it lowers the loss. It takes no gradient.
    """
    count, channels, height, width = images.shape

    def draw_perturbation(*shape: int) -> Tensor:
        return eps * (2 * torch.randint(2, shape, device=images.device) - 1)

    def draw_interval(length: int, side: int) -> Tensor:
        start = torch.randint(length - side + 1, (len(active), 1, 1), device=images.device)
        offsets = torch.arange(length, device=images.device) - start
        return (offsets >= 0) & (offsets < side)

    active = torch.arange(count, device=images.device)
    best, best_loss = images.clone(), images.new_full((count,), math.inf)
    candidates = images + draw_perturbation(count, channels, 1, width)
    for query in range(queries):
        candidates = quantize_to_8_bits(candidates.clamp(0, 1))
        loss, is_success = objective(candidates, active)
        is_better = is_success | (loss < best_loss[active])
        best[active] = candidates.where(is_better.view(-1, 1, 1, 1), best[active])
        best_loss[active] = best_loss[active].minimum(loss.to(best_loss))
        if not len(active := active[~is_success]):
            break
        area = SQUARE_INITIAL_AREA / 2 ** bisect_left(SQUARE_MILESTONES, query / queries)
        side = min(height, width, max(1, round(math.sqrt(area * height * width))))
        mask = draw_interval(height, side)[..., None] & draw_interval(width, side)[..., None, :]
        perturbed = images[active] + draw_perturbation(len(active), channels, 1, 1)
        candidates = perturbed.where(mask, best[active])
    return best


def _list_apgd_checkpoints(steps: int) -> dict[int, int]:
    """Return the steps at which APGD tests for a stall, each with the steps since the last one."""
    checkpoints, step, fraction = {}, 0, 0.22
    while step < steps:
        interval = max(1, round(fraction * steps))
        step, fraction = step + interval, max(fraction - 0.03, 0.06)
        checkpoints[step] = interval
    return checkpoints
