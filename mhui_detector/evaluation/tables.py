"""The tables of an `Evaluation`. Rates are in percent, and NaN where no image counts."""

import math
from typing import Any

import pandas as pd
from torch import Tensor

from mhui_core.metrics import auroc, compute_auroc_standard_error
from mhui_detector.evaluation.corruptions import CORRUPTIONS, LOSSLESS
from mhui_detector.evaluation.engine import Evaluation, Variant
from mhui_detector.evaluation.protocol import HELD_OUT_ATTACKS


def tabulate_success(evaluation: Evaluation) -> pd.DataFrame:
    """Return a row per attack and post-processing: the success rate, and the median L2 norm.

    The norm is that of the successful perturbations before post-processing, in pixel units.
    """
    is_correct, rows = evaluation.compute_is_correct(), []
    for condition in evaluation.protocol.conditions:
        pixels = evaluation.compute_images(Variant(condition)).pixels
        pairs = zip(pixels, evaluation.clean.pixels, strict=True)
        norms = pd.Series([(after.float() - before).norm().item() / 255 for after, before in pairs])
        for name in evaluation.protocol.postprocessing:
            is_successful = evaluation.compute_is_successful(variant := Variant(condition, name))
            rows.append(
                _describe_variant(variant)
                | {
                    "images": len(pixels),
                    "correct": int(is_correct.sum()),
                    "fooled": int(is_successful.sum()),
                    "success": compute_rate(is_successful[is_correct]),
                    "median_l2": round(norms[is_successful.numpy()].median(), 4),
                }
            )
    return pd.DataFrame(rows)


def tabulate_detection(evaluation: Evaluation) -> pd.DataFrame:
    """Return a row per attack, post-processing and detector (`method`).

    The negatives of both AUROCs are all clean images after the same post-processing.
    """
    clean_scores = {
        (method, name): evaluation.compute_scores(method, Variant(None, name))
        for name in evaluation.protocol.postprocessing
        for method in evaluation.detectors
    }
    rows = []
    for variant in evaluation.list_variants():
        if variant.condition is None:
            continue
        is_successful = evaluation.compute_is_successful(variant)
        for method in evaluation.detectors:
            negatives = clean_scores[method, variant.corruption]
            scores = evaluation.compute_scores(method, variant)
            is_flagged = scores > evaluation.compute_threshold(method)
            rows.append(
                {"method": method}
                | _describe_variant(variant)
                | {
                    "auroc": auroc(negatives, scores).item(),
                    "auroc_se": _compute_error(negatives, scores, scores.isfinite()),
                    "images": len(scores),
                    "fooled": int(is_successful.sum()),
                    "auroc_fooled": auroc(negatives, scores[is_successful]).item(),
                    "auroc_fooled_se": _compute_error(negatives, scores, is_successful),
                    "flagged_fooled": compute_rate(is_flagged[is_successful]),
                    "held_out": variant.condition.attack in HELD_OUT_ATTACKS,
                }
            )
    measured_columns = ["auroc", "auroc_se", "auroc_fooled", "auroc_fooled_se"]
    return pd.DataFrame(rows).round(dict.fromkeys(measured_columns, 4))


def tabulate_false_alarms(evaluation: Evaluation) -> pd.DataFrame:
    """Return a row per corruption (`change`, "clean" included) and detector: the flagged rate."""
    rows = []
    for name in dict.fromkeys([LOSSLESS, *evaluation.protocol.corruptions]):
        for method in evaluation.detectors:
            scores = evaluation.compute_scores(method, Variant(None, name))
            threshold = evaluation.compute_threshold(method)
            rows.append(
                {
                    "method": method,
                    "change": "clean" if name == LOSSLESS else name,
                    "false_alarms": compute_rate(scores > threshold),
                    "images": len(scores),
                    "threshold": threshold,
                    "held_out": CORRUPTIONS[name].is_held_out,
                }
            )
    return pd.DataFrame(rows)


def compute_rate(flags: Tensor) -> float:
    """Return the percentage of the boolean `flags` that are set, or NaN if there are none."""
    return round(100 * flags.double().mean().item(), 4)


def _compute_error(negatives: Tensor, scores: Tensor, mask: Tensor) -> float:
    if mask.sum() < 2:
        return math.nan
    return compute_auroc_standard_error(negatives, scores, mask).item()


def _describe_variant(variant: Variant) -> dict[str, Any]:
    attack, epsilon = variant.condition or (None, None)
    epsilon = math.nan if epsilon is None else epsilon
    return {"attack": attack, "epsilon": epsilon, "postprocessing": variant.corruption}
