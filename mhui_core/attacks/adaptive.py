"""Selective and orthogonal PGD (Bryniarski et al., 2022): evade classifier and detector together.

Each step has one objective per image. It raises a wrong class's logit margin until that exceeds
`MIN_LOGIT_MARGIN`; from then on, it lowers the detector's score.
"""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhui_core.attacks.base import (
    cast_like,
    check_gradient,
    prepare_attack,
    require_gradient,
    take_step,
)
from mhui_core.attacks.gradient import split_true_logit
from mhui_core.data.images import quantize_to_8_bits
from mhui_core.models.adapter import ClassifierAdapter, adapt_classifier, call_model
from mhui_core.scores import MHUI_SCORES, SOFTMAX_SCORES
from mhui_core.utils.checks import check_labels, check_logits, check_positive

# Without a margin, every step against the detector would undo the misclassification.
MIN_LOGIT_MARGIN = 0.5


class DetectorOutput(Protocol):
    """The classifier's logits and the detector's score, both differentiable."""

    @property
    def logits(self) -> Tensor: ...
    @property
    def score(self) -> Tensor: ...


def adaptive_pgd(
    model: Any,
    images: Tensor,
    labels: Tensor,
    *,
    eps: float,
    steps: int = 50,
    orthogonal: bool = False,
    threshold: float = -math.inf,
) -> Tensor:
    """Return, per image, the misclassified iterate with the lowest score, or else the image.

    `model` is a `Detector`, a function like its `examine`, or a classifier, which is then scored
    by entropy (MH-UI's if it has heads). An `orthogonal` step leaves the other objective
    unchanged, to first order. An image stops early once it is misclassified with a score of at
    most `threshold`. Iterates are evaluated at 8 bits, so saving the result changes nothing if
    `images` have 8 bits and `eps` is a multiple of 1/255.
    """
    check_positive(steps=steps)
    if isinstance(model, nn.Module) and not hasattr(model, "examine"):
        model = adapt_classifier(model)
    with prepare_attack(model, images, eps) as adversarial, require_gradient():
        examine, best = _get_examine_function(model, adversarial), adversarial.clone()
        lower_bound, upper_bound = adversarial - eps, adversarial + eps
        best_score = adversarial.new_full((len(images),), math.inf)
        active = torch.arange(len(images), device=images.device)
        for step in range(steps + 1):
            iterate = quantize_to_8_bits(adversarial).clamp(lower_bound, upper_bound)[active]
            output = examine(iterate.requires_grad_())
            if step == 0:
                _check_output(output, labels)
                labels = labels.to(images.device, torch.long)
            true_logit, other_logits = split_true_logit(output.logits, labels[active])
            margin, score = other_logits.amax(1) - true_logit, output.score
            is_better = (margin > 0) & (score < best_score[active])
            best[active[is_better]] = iterate.detach()[is_better]
            best_score[active[is_better]] = score.detach()[is_better].to(best_score)
            is_unfinished = best_score[active].isposinf() | (best_score[active] > threshold)
            if step == steps or not is_unfinished.any():
                break
            if step == 0:
                check_gradient(torch.autograd.grad(margin.sum(), iterate, retain_graph=True)[0])
            gradient = _compute_objective_gradient(iterate, margin, score, orthogonal)
            step_size = eps * max(0.25, 2.5 / steps) * (1 - step / steps)
            adversarial[active] = take_step(adversarial[active], gradient.sign(), step_size)
            adversarial, active = adversarial.clamp(lower_bound, upper_bound), active[is_unfinished]
        return cast_like(best, images)


def _get_examine_function(model: Any, images: Tensor) -> Callable[[Tensor], DetectorOutput]:
    if not isinstance(adapter := model, ClassifierAdapter):
        return getattr(model, "examine", model)  # type: ignore[no-any-return]
    if hasattr(adapter.apply_to_classifier(call_model, images[:2]), "score"):
        return lambda inputs: adapter.apply_to_classifier(call_model, inputs)

    def examine(inputs: Tensor) -> Any:
        logits = adapter.head_logits(inputs)
        scores = MHUI_SCORES if logits.shape[1] > 1 else SOFTMAX_SCORES
        # The entropy's derivative is infinite at a probability of 0.
        probabilities = logits.softmax(-1).clamp_min(torch.finfo(logits.dtype).tiny)
        return SimpleNamespace(logits=logits[:, -1], score=scores["entropy"](probabilities))

    return examine


def _check_output(output: DetectorOutput, labels: Tensor) -> None:
    check_logits(output.logits)
    check_labels(labels, *output.logits.shape)
    if output.score.shape != labels.shape or not output.score.requires_grad:
        raise ValueError("the score must be one differentiable number per image, with a gradient")


def _compute_objective_gradient(
    iterate: Tensor, margin: Tensor, score: Tensor, orthogonal: bool
) -> Tensor:
    def compute_gradient(lowers_score: Tensor) -> Tensor:
        objective = torch.where(lowers_score, -score, margin).sum()
        return torch.autograd.grad(objective, iterate, retain_graph=True)[0]

    is_misclassified = margin > MIN_LOGIT_MARGIN
    gradient = compute_gradient(is_misclassified)
    if orthogonal:
        other = F.normalize(compute_gradient(~is_misclassified), dim=(1, 2, 3))
        gradient = gradient - (gradient * other).sum((1, 2, 3), keepdim=True) * other
    return gradient
