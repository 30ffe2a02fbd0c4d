from itertools import combinations

import torch

from mhui_core.metrics import auroc
from mhui_core.scores import MHUI_SCORES
from mhui_study.analysis import ablation


def test_blocks_and_chunks_give_the_aurocs_of_single_subsets(monkeypatch):
    monkeypatch.setattr(ablation, "BLOCK_ELEMENTS", 7 * 3)
    monkeypatch.setattr(ablation, "CHUNK_ELEMENTS", 4 * 7 * 3)
    clean, adversarial = torch.randn(2, 30, 4, 3, generator=torch.Generator().manual_seed(0))
    subsets = [subset for size in (2, 3, 4) for subset in combinations(range(1, 5), size)]
    (actual,) = ablation.compute_subset_aurocs(clean, [adversarial], subsets)
    for subset, aurocs in zip(subsets, actual, strict=True):
        heads = [head - 1 for head in subset]
        probabilities = [logits[:, heads].double().softmax(-1) for logits in (clean, adversarial)]
        expected = [auroc(*map(score, probabilities)) for score in MHUI_SCORES.values()]
        torch.testing.assert_close(aurocs, torch.stack(expected))
