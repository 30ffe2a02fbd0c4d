"""A Dirichlet fitted to the heads' predictions: Eqs. 3 and 4 of the paper, and its two scores."""

import torch
from torch import Tensor

from mhui_core.utils.checks import validate_concentrations, validate_head_probabilities

# Zero variance across heads would give α₀ = ∞, and maximal variance α₀ ≤ 0.
MIN_PRECISION, MAX_PRECISION = 1e-6, 1e10
MIN_DENOMINATOR = 1e-12


def fit(probs: Tensor) -> Tensor:
    """Return the concentrations α, (..., classes), that match the moments of `probs` (Eq. 4).

    `probs` holds each head's class probabilities, (..., heads, classes), for two or more heads.
    """
    probs = validate_head_probabilities(probs)
    return match_moments(probs.mean(-2), probs.var(-2).sum(-1))


def match_moments(mean: Tensor, total_variance: Tensor) -> Tensor:
    """Solve Eq. 3 for α = α₀·m, (..., classes).

    `mean` is m, (..., classes), and `total_variance`, (...), is the sum of the classes' variances.
    Eq. 3 gives one α₀ per class; summing it over the classes gives a single one.
    """
    return mean * estimate_precision((mean * (1 - mean)).sum(-1), total_variance)[..., None]


def estimate_precision(max_variance: Tensor, variance: Tensor) -> Tensor:
    """Return α₀ = `max_variance` / `variance` − 1 elementwise, clamped to be positive and finite.

    `max_variance` is m(1 − m), the largest variance of a probability with mean m.
    """
    ratio = (variance / max_variance.clamp_min(MIN_DENOMINATOR)).clamp_min(1 / MAX_PRECISION)
    return (1 / ratio - 1).clamp_min(MIN_PRECISION)


def mode(alpha: Tensor) -> Tensor:
    """Return the paper's vector (α − 1) / (α₀ − C) for `alpha`; both are (..., classes).

    It is a probability vector only if every α ≥ 1, and it changes sign at α₀ = C.
    """
    alpha = validate_concentrations(alpha)
    excess = alpha.sum(-1, keepdim=True) - alpha.shape[-1]
    return (alpha - 1) / torch.where(excess.abs() < MIN_PRECISION, MIN_PRECISION, excess)


def smoothed(alpha: Tensor) -> Tensor:
    """Return the probability vector (α + 1) / (α₀ + C) for `alpha`; both are (..., classes).

    It approaches the uniform distribution as α₀ falls.
    """
    alpha = validate_concentrations(alpha) + 1
    return alpha / alpha.sum(-1, keepdim=True)


def max_probability(alpha: Tensor) -> Tensor:
    """Return Max.P., (...), the largest entry of `smoothed(alpha)`. Low suggests an attack."""
    return smoothed(alpha).amax(-1)


def entropy(alpha: Tensor) -> Tensor:
    """Return the entropy of `smoothed(alpha)` in nats, (...). High suggests an attack."""
    probs = smoothed(alpha)
    return -(probs * probs.log()).sum(-1)
