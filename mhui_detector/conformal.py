"""Split conformal thresholds and p-values, valid for any score on held-out clean images."""

import math

import torch
from torch import Tensor


def check_false_alarm_rate(false_alarm_rate: float) -> None:
    """Raise ValueError unless `false_alarm_rate` lies strictly between 0 and 1."""
    if not 0 < false_alarm_rate < 1:
        raise ValueError(f"false_alarm_rate must lie between 0 and 1, not {false_alarm_rate}")


def get_min_calibration_count(false_alarm_rate: float) -> int:
    """Return the smallest n for which the least p-value, 1 / (n + 1), is `false_alarm_rate`."""
    return math.ceil(round(1 / false_alarm_rate, 6)) - 1


def compute_threshold(clean_scores: Tensor, false_alarm_rate: float) -> float:
    """Return the score that a new clean image exceeds with probability ≤ `false_alarm_rate`.

    `clean_scores` has shape (calibration images,).
    """
    check_false_alarm_rate(false_alarm_rate)
    count = len(clean_scores)
    if count < (min_count := get_min_calibration_count(false_alarm_rate)):
        raise ValueError(
            f"false_alarm_rate={false_alarm_rate:g} needs at least {min_count} calibration "
            f"images, not {count}"
        )
    rank = max(1, math.floor(round(false_alarm_rate * (count + 1), 6)))
    return clean_scores.kthvalue(max(1, count + 1 - rank)).values.item()


def compute_p_values(clean_scores: Tensor, scores: Tensor) -> Tensor:
    """Return per score the fraction of `clean_scores` that are as high, counting itself too."""
    ranked = clean_scores.to(scores).sort().values
    lower_count = torch.searchsorted(ranked, scores.detach().contiguous())
    return (len(clean_scores) - lower_count + 1) / (len(clean_scores) + 1)
