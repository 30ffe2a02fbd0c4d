"""Untargeted attacks, each called as `attack(model, images, labels, eps=...)`.

`images` are (batch, channels, height, width) in [0, 1], `labels` are (batch,) class indices, and
`eps` bounds the L∞ perturbation in the same pixel units. The result has the shape and dtype of
`images`. Where `eps` is an `Epsilon`, it can also be a list; the result then has an additional
first axis, with one batch per value.
"""

from mhui_core.attacks.adaptive import adaptive_pgd
from mhui_core.attacks.base import run_attack
from mhui_core.attacks.controls import fgsm_heads, fgsm_transfer, noise, pgd_transfer
from mhui_core.attacks.external import apgd, carlini_wagner, deepfool, square
from mhui_core.attacks.gradient import fgsm, pgd

__all__ = [
    "adaptive_pgd",
    "apgd",
    "carlini_wagner",
    "deepfool",
    "fgsm",
    "fgsm_heads",
    "fgsm_transfer",
    "noise",
    "pgd",
    "pgd_transfer",
    "run_attack",
    "square",
]
