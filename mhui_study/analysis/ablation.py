"""MH-UI's AUROC for many subsets of the heads at once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations

import pandas as pd
import torch
from torch import Tensor

from mhui_core import dirichlet
from mhui_core.metrics import auroc
from mhui_core.scores import CONCENTRATION_SCORES, MHUI_SCORES, Score
from mhui_study.config.grid import Condition, format_head_indices, parse_head_indices
from mhui_study.experiments.definitions import is_reference_score
from mhui_study.experiments.sweep import SweepLogits

# Scores are computed for a chunk of subsets and a block of images at a time. These are the
# concentrations per subset and per chunk: few enough to stay in the processor's cache.
BLOCK_ELEMENTS, CHUNK_ELEMENTS = 25_000, 200_000
# 12 heads have 4,083 subsets, and every further head doubles that.
MAX_EXHAUSTIVE_HEADS = 12


def compute_subset_scores(logits: Tensor, subsets: Sequence[Sequence[int]]) -> Iterator[Tensor]:
    """Yield MH-UI's scores, (subsets, scores, images), for consecutive chunks of `subsets`.

    `logits` has shape (images, heads, classes), and each subset lists head indices from 1.
    """
    _, heads, classes = logits.shape
    members = torch.tensor([[n in subset for n in range(1, heads + 1)] for subset in subsets])
    chunks = members.double().split(_get_chunk_size(logits))
    blocks = logits.split(max(1, BLOCK_ELEMENTS // classes))
    for scores in zip(*(_compute_block_scores(block, chunks) for block in blocks), strict=True):
        yield torch.cat(scores, dim=-1)


def _compute_block_scores(logits: Tensor, chunks: Iterable[Tensor]) -> Iterator[Tensor]:
    """Return the scores for each of `chunks`, (subsets, heads), which are 1 for a subset's heads.

    The variance of k vectors, summed over classes, is the sum of their squared distances in
    pairs over k(k − 1). So every subset's moments are one matrix product away.
    """
    probs = logits.double().softmax(-1).permute(1, 2, 0).contiguous()
    heads, classes, images = probs.shape
    first, second = torch.triu_indices(heads, heads, offset=1)
    distances = torch.stack(
        [(probs[i] - probs[j]).square().sum(0) for i, j in zip(first, second, strict=True)]
    )

    def compute_scores(chunk: Tensor) -> Tensor:
        size = chunk.sum(1, keepdim=True)
        # Images stay the innermost axis in memory, where sums over the classes vectorise.
        mean = ((chunk / size) @ probs.flatten(1)).unflatten(1, (classes, images)).mT
        variance = (chunk[:, first] * chunk[:, second] / (size * (size - 1))) @ distances
        alpha = dirichlet.match_moments(mean, variance)
        return torch.stack([score(alpha) for score in CONCENTRATION_SCORES.values()], dim=1)

    return map(compute_scores, chunks)


def compute_subset_aurocs(
    clean: Tensor, adversarial: Iterable[Tensor], subsets: Sequence[Sequence[int]]
) -> Tensor:
    """Return MH-UI's AUROC in percent, (attacks, subsets, scores), for the heads in `subsets`.

    `clean` and each item of `adversarial` are logits of shape (images, heads, classes).
    """
    # Only the clean scores are stored for all subsets; adversarial scores are streamed.
    shape = (len(subsets), len(CONCENTRATION_SCORES), len(clean))
    chunks = torch.empty(shape, dtype=torch.float64).split(_get_chunk_size(clean))
    for chunk, scores in zip(chunks, compute_subset_scores(clean, subsets), strict=True):
        chunk.copy_(scores)

    def compute_aurocs(logits: Tensor) -> list[list[float]]:
        pairs = zip(chunks, compute_subset_scores(logits, subsets), strict=True)
        return [row for pair in pairs for row in auroc(*pair).tolist()]

    return torch.tensor([compute_aurocs(logits) for logits in adversarial], dtype=torch.float64)


def _get_chunk_size(logits: Tensor) -> int:
    return max(1, CHUNK_ELEMENTS // min(BLOCK_ELEMENTS, logits[:, 0].numel()))


def _compute_custom_aurocs(
    clean: Tensor,
    adversarial: Iterable[Tensor],
    subsets: Sequence[Sequence[int]],
    scores: Mapping[str, Score],
) -> Tensor:
    """Do what `compute_subset_aurocs` does for arbitrary `scores`, one subset at a time."""

    def compute_scores(logits: Tensor) -> Tensor:
        probs = logits.double().softmax(-1)
        selections = (probs[:, [head - 1 for head in subset]] for subset in subsets)
        values = [score(selection) for selection in selections for score in scores.values()]
        return torch.stack(values).view(len(subsets), len(scores), -1)

    clean_scores = compute_scores(clean)
    return torch.stack([auroc(clean_scores, compute_scores(logits)) for logits in adversarial])


def compute_subset_table(
    outputs: SweepLogits, conditions: Sequence[Condition], scores: Mapping[str, Score] = MHUI_SCORES
) -> pd.DataFrame:
    """Return a row per subset of two or more heads and score, with an AUROC column per paper ε.

    Above `MAX_EXHAUSTIVE_HEADS` heads, only subsets that omit at most two are included. `scores`
    that differ from `MHUI_SCORES` take a much slower path.
    """
    count = outputs.clean.shape[1]
    sizes = range(2 if count <= MAX_EXHAUSTIVE_HEADS else count - 2, count + 1)
    subsets = [subset for size in sizes for subset in combinations(range(1, count + 1), size)]
    adversarial = (outputs[condition] for condition in conditions)
    is_reference = all(is_reference_score(name, score) for name, score in scores.items())
    if is_reference and list(scores) == list(MHUI_SCORES):
        aurocs = compute_subset_aurocs(outputs.clean, adversarial, subsets)
    else:
        aurocs = _compute_custom_aurocs(outputs.clean, adversarial, subsets, scores)
    rows = [
        (format_head_indices(subset), len(subset), score) for subset in subsets for score in scores
    ]
    return pd.DataFrame(
        aurocs.flatten(1).T.numpy().round(2),
        index=pd.MultiIndex.from_tuples(rows, names=["heads", "size", "score"]),
        columns=[str(condition.paper_epsilon) for condition in conditions],
    ).reset_index()


def compute_head_contributions(subsets: pd.DataFrame) -> pd.DataFrame:
    """Return the mean AUROC gain, in points, from adding each head to a subset that lacks it.

    `subsets` is the result of `compute_subset_table`. There is a row per head, score and ε.
    """
    count = int(subsets["size"].max())
    aurocs = subsets.drop(columns="size").set_index(["heads", "score"]).rename(columns=float)
    members = {text: set(parse_head_indices(text, count)) for text in subsets["heads"].unique()}
    gains = {}
    for head in range(1, count + 1):
        supersets = {
            text: format_head_indices({*rest, head})
            for text, rest in members.items()
            if head not in rest
        }
        baseline = aurocs.loc[list(supersets)].rename(index=supersets, level="heads")
        gains[head] = (aurocs.loc[baseline.index] - baseline).groupby("score").mean()
    table = pd.concat(gains, names=["head"]).rename_axis(columns="paper_epsilon").stack()
    return table.round(4).rename("gain").reset_index()
