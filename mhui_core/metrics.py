"""AUROC in percent, and its standard error."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from mhui_core.scores import Score


def auroc(clean: Tensor, adversarial: Tensor) -> Tensor:
    """Return the percentage of pairs in which `adversarial` exceeds `clean`; ties count half.

    Both are (..., images), and the result is (...): the ablation needs thousands of AUROCs, which
    scikit-learn would compute one call at a time. The result is NaN without images.
    """
    # Searching for sorted values is several times faster.
    return 100 * _compute_fraction_below(clean, _sort_scores(adversarial)).mean(-1)


def compute_auroc_standard_error(
    clean: Tensor, adversarial: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Return DeLong's standard error in points, (...), from `compute_delong_placements`."""
    placements = compute_delong_placements(clean, adversarial, mask)
    return (placements.var(-1) / placements.shape[-1]).sqrt()


def compute_delong_placements(
    clean: Tensor, adversarial: Tensor, mask: Tensor | None = None
) -> Tensor:
    """Return values, (..., images), whose mean is the AUROC and has the AUROC's sampling variance.

    `clean` and `adversarial`, (..., images), score the same images before and after an attack.
    `mask`, (images,), selects the adversarial images that count; all clean images always count.
    """
    mask = torch.ones(clean.shape[-1], dtype=torch.bool) if mask is None else mask.cpu()
    positives = adversarial.cpu()[..., mask]
    positive_placements = _compute_fraction_below(clean, positives)
    deviations = positive_placements - positive_placements.mean(-1, keepdim=True)
    placements = 1 - _compute_fraction_below(positives, clean)
    placements[..., mask] += deviations / mask.double().mean()
    return 100 * placements


def compute_block_means(placements: Tensor, block_count: int) -> Tensor:
    """Reduce (..., images) to (..., `block_count`), with the same mean and standard error.

    The assignment of images to blocks is a fixed permutation, so blocks can be compared in pairs.
    """
    count, mean = placements.shape[-1], placements.mean(-1, keepdim=True)
    # RandomState has the same stream in every NumPy release.
    deviations = (placements - mean)[..., np.random.RandomState(0).permutation(count)]
    sums = [block.sum(-1) for block in deviations.tensor_split(min(block_count, count), -1)]
    return mean + torch.stack(sums, -1) * len(sums) / count


def _compute_fraction_below(reference: Tensor, scores: Tensor) -> Tensor:
    if reference.isnan().any() or scores.isnan().any():
        raise ValueError("some scores are NaN, so the images cannot be ranked")
    reference, scores = _sort_scores(reference), scores.detach().cpu().double().contiguous()
    below = torch.searchsorted(reference, scores)
    below_or_tied = torch.searchsorted(reference, scores, right=True)
    return (below + below_or_tied).double() / (2 * reference.shape[-1])


def _sort_scores(scores: Tensor) -> Tensor:
    """NumPy sorts with vector instructions, and torch does not."""
    return torch.from_numpy(np.sort(scores.detach().cpu().double().contiguous().numpy()))


def compute_detection_table(
    clean: Tensor,
    adversarial: Tensor,
    labels: Tensor,
    scores: Mapping[str, Score],
    heads: Sequence[int] | None = None,
) -> pd.DataFrame:
    """Return a row per score, from the logits (images, heads, classes) before and after an attack.

    The scores see `heads`, counted from 1, or all heads. The column `auroc` covers all adversarial
    images. `auroc_fooled` covers the `fooled` ones, which the last head classifies correctly only
    before the attack.
    """
    was_correct, is_correct = (x[:, -1].argmax(-1) == labels for x in (clean, adversarial))
    attack_success = was_correct & ~is_correct
    columns = [head - 1 for head in heads] if heads else slice(None)
    probabilities = [logits[:, columns].double().softmax(-1) for logits in (clean, adversarial)]
    rows = []
    for name, score in scores.items():
        before, after = (_apply_score(name, score, values) for values in probabilities)
        success_error = math.nan
        if attack_success.sum() > 1:
            success_error = compute_auroc_standard_error(before, after, attack_success).item()
        rows.append(
            {
                "score": name,
                "auroc": auroc(before, after).item(),
                "auroc_se": compute_auroc_standard_error(before, after).item(),
                "images": len(labels),
                "accuracy": 100 * int(is_correct.sum()) / len(labels),
                "fooled": int(attack_success.sum()),
                "auroc_fooled": auroc(before, after[attack_success]).item(),
                "auroc_fooled_se": success_error,
            }
        )
    return pd.DataFrame(rows)


def _apply_score(name: str, score: Score, probabilities: Tensor) -> Tensor:
    values = score(probabilities)
    if not isinstance(values, Tensor) or values.shape != probabilities.shape[:1]:
        actual = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(
            f"score {name!r} must return a tensor of shape ({len(probabilities)},), "
            f"one value per image, not {actual}"
        )
    return values
