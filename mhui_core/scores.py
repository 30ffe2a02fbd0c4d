"""Detection scores: from head probabilities, (..., heads, classes), to one value per image, (...).

A higher score means that the image is more likely adversarial.
"""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from mhui_core import dirichlet

Score = Callable[[Tensor], Tensor]

# Stored with every result, so that results with different formulas can be told apart.
SCORE_DEFINITIONS = {
    "max_probability": "max of (α+1)/(α₀+C)",
    "entropy": "entropy of (α+1)/(α₀+C)",
}

CONCENTRATION_SCORES: Mapping[str, Score] = {
    "max_probability": lambda alpha: -dirichlet.max_probability(alpha),
    "entropy": dirichlet.entropy,
}
PROBABILITY_SCORES: Mapping[str, Score] = {
    "max_probability": lambda probs: -probs.amax(-1),
    "entropy": lambda probs: torch.special.entr(probs).sum(-1),
}


def _compose_scores(transform: Score, scores: Mapping[str, Score]) -> dict[str, Score]:
    """Return each of `scores`, applied to the output of `transform`."""

    def apply_score(score: Score, values: Tensor) -> Tensor:
        return score(transform(values))

    return {name: partial(apply_score, score) for name, score in scores.items()}


def _compute_clipped_mode(alpha: Tensor) -> Tensor:
    excess = (alpha - 1).clamp_min(dirichlet.MIN_DENOMINATOR)
    return excess / excess.sum(-1, keepdim=True)


def _fit_per_class(
    probs: Tensor, reduce: Score = lambda precisions: precisions, *, exponent: float = 1
) -> Tensor:
    """Return m·`reduce`(α₀), with an α₀ per class from that class's variance ** `exponent`."""
    mean = probs.mean(-2)
    return mean * reduce(dirichlet.estimate_precision(mean * (1 - mean), probs.var(-2) ** exponent))


_fit_mean = partial(_fit_per_class, reduce=lambda values: values.mean(-1, keepdim=True))
_fit_median = partial(_fit_per_class, reduce=lambda values: values.quantile(0.5, -1, keepdim=True))
_CLIPPED_MODE_SCORES = _compose_scores(_compute_clipped_mode, PROBABILITY_SCORES)

MHUI_SCORES = _compose_scores(dirichlet.fit, CONCENTRATION_SCORES)
SOFTMAX_SCORES = _compose_scores(lambda probs: probs.mean(-2), PROBABILITY_SCORES)

# Interpretations of Eq. 3 and of the paper's scores. The ablation reports every entry.
SCORE_VARIANTS: Mapping[str, Mapping[str, Score]] = {
    "pooled α₀ (MH-UI)": MHUI_SCORES,
    "pooled α₀, printed Max.P.": MHUI_SCORES
    | {"max_probability": lambda probs: -dirichlet.mode(dirichlet.fit(probs)).amax(-1)},
    "pooled α₀, clipped mode": _compose_scores(dirichlet.fit, _CLIPPED_MODE_SCORES),
    "mean α₀": _compose_scores(_fit_mean, CONCENTRATION_SCORES),
    "mean α₀, clipped mode": _compose_scores(_fit_mean, _CLIPPED_MODE_SCORES),
    "median α₀": _compose_scores(_fit_median, CONCENTRATION_SCORES),
    "α₀ per class": _compose_scores(_fit_per_class, CONCENTRATION_SCORES),
    "α₀ per class, from the standard deviation": _compose_scores(
        partial(_fit_per_class, exponent=0.5), CONCENTRATION_SCORES
    ),
    "α₀ alone": {"precision": lambda probs: -dirichlet.fit(probs).sum(-1)},
    "plain mean of the heads": SOFTMAX_SCORES,
}
