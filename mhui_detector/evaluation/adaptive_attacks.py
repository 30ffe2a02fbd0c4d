"""Attacks that know the detector and its threshold, and evade it together with the classifier."""

import math
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from mhui_core.attacks.adaptive import adaptive_pgd
from mhui_core.attacks.base import pad_batch
from mhui_core.attacks.optimizers import minimize_with_apgd, minimize_with_square
from mhui_detector.method import DetectionMethod

# Multi-target PGD screens this many classes with a fraction of its steps, and pursues the best.
SCREENED_TARGET_COUNT, PURSUED_TARGET_COUNT, SCREENING_FRACTION = 9, 3, 0.25
# The joint loss measures scores in this fraction of (threshold − median clean score).
SCORE_TEMPERATURE = 0.25


class SearchEffort(NamedTuple):
    """The work that an adaptive attack spends on one image."""

    steps: int = 50
    """Gradient steps per restart or target."""
    restarts: int = 2
    """Runs of APGD, each from a random point towards another class."""
    queries: int = 500
    """Forward passes of Square."""

    def double(self) -> SearchEffort:
        """Return twice the steps and queries."""
        return self._replace(steps=2 * self.steps, queries=2 * self.queries)


class AdaptiveAttacker:
    """The attacks of `ADAPTIVE_ATTACKS` on the fitted `method`, which flags above `threshold`.

    `clean_scores`, (images,), set the scale of the score in the joint loss. A method with
    `score_classes` and `examine_terms`, as the robust one has, is attacked term by term.
    """

    def __init__(
        self, method: DetectionMethod, threshold: float, clean_scores: Tensor, effort: SearchEffort
    ) -> None:
        self.method: Any = method
        self.threshold, self.effort = threshold, effort
        self.score_scale = SCORE_TEMPERATURE * abs(threshold - clean_scores.median().item()) or 1.0

    def run(self, name: str, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        """Return whether the attack `name` succeeds within `eps` on each of `images`, (batch,).

        A success is an 8-bit image that is misclassified and not flagged. `images` are (batch,
        channels, height, width) in [0, 1], and `labels` are their classes.
        """
        attacks: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
            "selective_pgd": partial(self._run_adaptive_pgd, orthogonal=False),
            "orthogonal_pgd": partial(self._run_adaptive_pgd, orthogonal=True),
            "multi_target_pgd": self._run_multi_target_pgd,
            "joint_apgd": self._run_joint_apgd,
            "joint_square": self._run_joint_square,
        }
        return attacks[name](images, labels, eps)

    def _run_adaptive_pgd(
        self, images: Tensor, labels: Tensor, eps: float, *, orthogonal: bool
    ) -> Tensor:
        options: dict[str, Any] = {"steps": self.effort.steps, "threshold": self.threshold}
        adversarial = adaptive_pgd(
            self._examine, images, labels, eps=eps, orthogonal=orthogonal, **options
        )
        return self._verify_success(adversarial, labels)

    def _run_multi_target_pgd(self, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        """Count it as a success if any wrong class passes, whatever the classifier predicts."""
        with torch.no_grad():
            costs = _exclude_labels(self._score_classes(images), labels)
        screening_steps = math.ceil(SCREENING_FRACTION * self.effort.steps)
        rounds = (SCREENED_TARGET_COUNT, screening_steps), (PURSUED_TARGET_COUNT, self.effort.steps)
        for target_count, steps in rounds:
            if len(remaining := (costs.amin(1) > self.threshold).nonzero()[:, 0]):
                ranking = costs[remaining].argsort(1)[:, :-1]
                reached_costs = self._minimize_class_scores(
                    images[remaining], labels[remaining], ranking[:, :target_count], eps, steps
                )
                costs[remaining] = costs[remaining].minimum(reached_costs)
        return costs.amin(1) <= self.threshold

    def _minimize_class_scores(
        self, images: Tensor, labels: Tensor, targets: Tensor, eps: float, steps: int
    ) -> Tensor:
        """Return each wrong class's lowest score over one attack per column of `targets`."""
        groups = torch.arange(len(images), device=images.device).repeat_interleave(targets.shape[1])

        def compute_costs(candidates: Tensor, indices: Tensor) -> Tensor:
            return _exclude_labels(self._score_classes(candidates), labels[indices])

        def compute_loss(candidates: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
            costs = compute_costs(candidates, groups[indices])
            loss = _select_classes(costs, targets.flatten()[indices])
            return loss, costs.amin(1) <= self.threshold

        adversarial = minimize_with_apgd(
            compute_loss, images[groups], eps=eps, steps=steps, groups=groups
        )
        with torch.no_grad():
            return compute_costs(adversarial, groups).view(*targets.shape, -1).amin(1)

    def _run_joint_apgd(self, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        with torch.no_grad():
            class_scores, _, logits = self._examine_terms(images)
        # The robust head is harder to move than the classifier, so it ranks the targets.
        costs = class_scores if has_class_scores(self.method) else -logits
        ranking = _exclude_labels(costs, labels).argsort(1)[:, :-1]
        is_success = torch.zeros_like(labels, dtype=torch.bool)
        for restart in range(self.effort.restarts):
            if len(remaining := (~is_success).nonzero()[:, 0]):
                targets = ranking[remaining, restart % ranking.shape[1]]
                adversarial = minimize_with_apgd(
                    partial(self._compute_joint_loss, labels[remaining], targets),
                    images[remaining],
                    eps=eps,
                    steps=self.effort.steps,
                    random_start=True,
                )
                is_success[remaining] = self._verify_success(adversarial, labels[remaining])
        return is_success

    def _run_joint_square(self, images: Tensor, labels: Tensor, eps: float) -> Tensor:
        objective = partial(self._compute_joint_loss, labels, None)
        adversarial = minimize_with_square(objective, images, eps=eps, queries=self.effort.queries)
        return self._verify_success(adversarial, labels)

    def _compute_joint_loss(
        self, labels: Tensor, targets: Tensor | None, candidates: Tensor, indices: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the loss towards `targets`, or towards the nearest wrong class, and the successes.

        Each condition of a success adds the softplus of its violation. Unlike the detector's hard
        maximum, the sum has a gradient for every condition that is not yet met by a margin.
        """
        class_scores, image_score, logits = self._examine_terms(candidates)
        top_logits, top_classes = logits.topk(2)
        is_predicted = F.one_hot(top_classes[:, 0], logits.shape[1]).bool()
        losses = (
            F.softplus(top_logits[:, 1:].where(is_predicted, top_logits[:, :1]) - logits)
            + F.softplus((class_scores - self.threshold) / self.score_scale)
            + F.softplus((image_score[:, None] - self.threshold) / self.score_scale)
        )
        score = _select_classes(class_scores, top_classes[:, 0]).maximum(image_score)
        is_success = (top_classes[:, 0] != labels[indices]) & (score <= self.threshold)
        if targets is None:
            return _exclude_labels(losses, labels[indices]).amin(1), is_success
        return _select_classes(losses, targets[indices]), is_success

    @torch.no_grad()
    def _verify_success(self, adversarial: Tensor, labels: Tensor) -> Tensor:
        output = self._examine(adversarial)
        is_success: Tensor = (output.logits.argmax(1) != labels) & (output.score <= self.threshold)
        return is_success

    def _examine(self, images: Tensor) -> Any:
        score, logits = self.method.examine(pad_batch(images))
        score = score[: len(images)].to(images.device)  # Some methods score on the CPU.
        return SimpleNamespace(score=score, logits=logits[: len(images), -1])

    def _score_classes(self, images: Tensor) -> Tensor:
        class_scores: Tensor = self.method.score_classes(pad_batch(images))
        return class_scores[: len(images)]

    def _examine_terms(self, images: Tensor) -> tuple[Tensor, ...]:
        """Return the score per predicted class, the score that no class changes, and the logits."""
        if has_class_scores(self.method):
            terms = self.method.examine_terms(pad_batch(images))
            return tuple(term[: len(images)] for term in terms)
        output = self._examine(images)
        return torch.full_like(output.logits, -math.inf), output.score, output.logits


def has_class_scores(method: DetectionMethod) -> bool:
    """Return whether `method` scores every class, which `multi_target_pgd` requires."""
    return hasattr(method, "score_classes")


def _exclude_labels(costs: Tensor, labels: Tensor) -> Tensor:
    return costs.scatter(1, labels[:, None], math.inf)


def _select_classes(values: Tensor, classes: Tensor) -> Tensor:
    return values.gather(1, classes[:, None])[:, 0]
