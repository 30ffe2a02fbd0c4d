"""What an evaluation measures: attacks, their budgets, post-processing and corruptions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from mhui_core.registry import ATTACKS
from mhui_detector.evaluation.corruptions import CORRUPTIONS, LOSSLESS
lazy from mhui_detector.attack_head.training_attacks import is_large

# No built-in detector is fitted or tuned on the families of these attacks.
HELD_OUT_ATTACKS = ("cw", "deepfool", "square")
ALL_CORRUPTIONS = tuple(name for name in CORRUPTIONS if name != LOSSLESS)
ADAPTIVE_ATTACKS = {
    "selective_pgd": "Selective PGD",
    "orthogonal_pgd": "Orthogonal PGD",
    "multi_target_pgd": "Multi-target PGD, robust head alone",
    "joint_apgd": "Joint APGD",
    "joint_square": "Joint Square",
}
# The adaptive table's names for the union of those attacks, without and with twice the effort.
WORST_CASE, WORST_CASE_DOUBLED = "worst_case", "worst_case_doubled"


class AttackCondition(NamedTuple):
    """An attack and its L∞ budget in pixel units, which is None for a minimum-norm attack."""

    attack: str
    epsilon: float | None

    def __str__(self) -> str:
        budget = "" if self.epsilon is None else f" {255 * self.epsilon:.4g}/255"
        return (
            ATTACKS[self.attack].display_name if self.attack in ATTACKS else self.attack
        ) + budget


@dataclass(frozen=True)
class EvaluationProtocol:
    """Each of `conditions` is measured after each of `postprocessing`."""

    conditions: Sequence[AttackCondition]
    postprocessing: Sequence[str] = (LOSSLESS, "jpeg_90")
    """Keys of `CORRUPTIONS`, applied to adversarial and clean images alike."""
    corruptions: Sequence[str] = ALL_CORRUPTIONS
    """Keys of `CORRUPTIONS`, under which false alarms are counted."""
    attack_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Keyword arguments by attack name."""

    def __post_init__(self) -> None:
        if not self.conditions or not self.postprocessing:
            raise ValueError("conditions and postprocessing need at least one entry each")
        for name in (*self.postprocessing, *self.corruptions):
            if name not in CORRUPTIONS:
                raise ValueError(f"a corruption must be one of {list(CORRUPTIONS)}, not {name!r}")
        for attack, epsilon in self.conditions:
            if attack not in ATTACKS:
                raise ValueError(f"an attack must be one of {list(ATTACKS)}, not {attack!r}")
            if epsilon is not None:
                round_to_levels(epsilon)

    @classmethod
    def create_default(
        cls,
        image_shape: Sequence[int],
        *,
        epsilons: Sequence[float] | None = None,
        quick: bool = False,
    ) -> Self:
        """Return FGSM and PGD, lossless and after JPEG 90. Neither needs an optional extra.

        `epsilons` are in pixel units. By default they are 1/255 and 4/255 if (channels, height,
        width) `image_shape` has at least 96×96 pixels, and otherwise 4/255 and 8/255. `quick`
        takes 5 PGD steps instead of 20, FGSM at the largest ε only, and four corruptions.
        """
        if epsilons is None:
            epsilons = (1 / 255, 4 / 255) if is_large(tuple(image_shape)) else (4 / 255, 8 / 255)
        epsilons = sorted(set(map(round_to_levels, epsilons)))
        conditions = [
            *(AttackCondition("fgsm", epsilon) for epsilon in epsilons[-1 if quick else 0 :]),
            *(AttackCondition("pgd", epsilon) for epsilon in epsilons),
        ]
        if not quick:
            return cls(conditions)
        corruptions = ("jpeg_90", "webp", "blur_0.5", "sharpened")
        return cls(conditions, corruptions=corruptions, attack_options={"pgd": {"steps": 5}})


def round_to_levels(epsilon: float) -> float:
    """Return `epsilon` as an exact multiple of 1/255, or raise `ValueError` if it is none.

    Quantization would take any other budget past its limit, or to zero.
    """
    levels = round(255 * epsilon) if math.isfinite(epsilon) else 0
    if not 1 <= levels <= 255 or abs(255 * epsilon - levels) > 0.01:
        raise ValueError(f"{epsilon:g} is not a whole number of levels from 1/255 to 255/255")
    return levels / 255
