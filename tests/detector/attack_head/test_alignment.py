import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhui_core.utils.contexts import use_seed
from mhui_detector.attack_head.alignment import ScoreAlignment


def compute_aligned_scores(locations, scales, kind_logits):
    """Return the scores, (images, kinds), of normal log-odds, with a row of logits per kind."""
    kinds = torch.arange(len(locations)).repeat(3000)
    log_odds = torch.tensor(locations)[kinds] + torch.tensor(scales)[kinds] * torch.randn(
        len(kinds)
    )
    alignment = ScoreAlignment(len(locations))
    alignment.fit(log_odds, kinds)
    return alignment(log_odds, kind_logits[kinds]).view(-1, len(locations))


@pytest.mark.parametrize("rate", [0.02, 0.05])
def test_one_threshold_serves_kinds_of_any_location_and_scale(rate):
    scores = compute_aligned_scores([-6.0, 0.5, -2], [2.0, 0.7, 1.5], 30 * torch.eye(3))
    rates = (scores > scores[:, 0].quantile(1 - rate)).float().mean(0)
    assert 0.6 * rate < rates.min() <= rates.max() < 1.4 * rate


def test_kind_that_is_partly_taken_for_pristine_is_rarely_flagged():
    probabilities = torch.tensor([[0.999, 0.001], [0.6, 0.4]])
    scores = compute_aligned_scores([-3.0, -1], [1.0, 1], probabilities.log())
    # The pristine map alone would flag 64% of the second kind.
    assert (scores > 1.645).float().mean(0).max() < 0.15


@given(seed=st.integers(0, 1000), count=st.integers(1, 100))
def test_score_rises_with_the_log_odds_after_any_fit(seed, count):
    with use_seed(seed):
        alignment, kind_logits = ScoreAlignment(4), 3 * torch.randn(count, 4)
        alignment.fit(torch.randn(count).round(), torch.randint(4, (count,)))
    scores = alignment(torch.linspace(-20, 20, 50), kind_logits[:1].expand(50, -1))
    assert (scores.diff() > 0).all()
