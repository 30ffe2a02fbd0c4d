import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mhui_core import dirichlet, scores
from mhui_study.analysis.ablation import compute_subset_scores

HEADS = torch.tensor([[0.8, 0.1, 0.1], [0.5, 0.3, 0.2], [0.5, 0.2, 0.3]], dtype=torch.float64)

logits_of_heads = arrays(
    "float32",
    st.tuples(st.integers(1, 4), st.integers(2, 6), st.integers(2, 12)),
    elements=st.floats(-1000, 1000, width=32) | st.floats(-20, 20, width=32),
).map(torch.tensor)


def test_worked_values():
    alpha = dirichlet.fit(HEADS)
    assert alpha.tolist() == pytest.approx([6.12, 2.04, 2.04])
    assert dirichlet.mode(alpha).tolist() == pytest.approx([0.711111, 0.144444, 0.144444], abs=1e-6)
    assert dirichlet.max_probability(alpha) == pytest.approx(0.539394, abs=1e-6)
    assert dirichlet.entropy(alpha) == pytest.approx(1.009308, abs=1e-6)


@pytest.mark.parametrize(("average", "precision"), [("mean", 37 / 3), ("median", 15)])
def test_variants_average_the_precisions_of_the_classes(average, precision):
    score = scores.SCORE_VARIANTS[f"{average} α₀"]["entropy"]
    assert score(HEADS) == pytest.approx(dirichlet.entropy(precision * HEADS.mean(0)).item())


@pytest.mark.parametrize("alpha", [[0.3, 0.5, 0.2], [6.0, 2.0, 2.0], [50.0, 1.0, 9.0, 20.0]])
def test_recovers_a_known_dirichlet(alpha):
    samples = torch.distributions.Dirichlet(torch.tensor(alpha)).sample((100_000,))
    assert dirichlet.fit(samples).tolist() == pytest.approx(alpha, rel=0.03)


@given(logits_of_heads)
def test_scores_and_gradients_are_finite(logits):
    logits.requires_grad_()
    alpha = dirichlet.fit(logits.softmax(-1))
    both = torch.stack([dirichlet.max_probability(alpha), dirichlet.entropy(alpha)])
    assert (alpha.sum(-1) > 0).all()
    assert both.isfinite().all()
    assert torch.autograd.grad(both.sum(), logits)[0].isfinite().all()


@given(logits_of_heads)
def test_every_variant_scores_each_image_finitely(logits):
    for named_scores in scores.SCORE_VARIANTS.values():
        for score in named_scores.values():
            values = score(logits.double().softmax(-1))
            assert values.shape == (len(logits),)
            assert values.isfinite().all()


def test_mode_is_finite_where_precision_equals_class_count():
    assert dirichlet.mode(torch.tensor([2.0, 0.5, 0.5])).isfinite().all()


@given(logits_of_heads)
def test_max_probability_is_a_probability(logits):
    values = dirichlet.max_probability(dirichlet.fit(logits.softmax(-1)))
    assert (values >= 1 / logits.shape[-1] - 1e-6).all()
    assert (values <= 1).all()


def test_per_class_variant_keeps_each_precision():
    expected = dirichlet.entropy(torch.tensor([7, 15, 15]) * HEADS.mean(0))
    assert scores.SCORE_VARIANTS["α₀ per class"]["entropy"](HEADS) == pytest.approx(expected.item())


def test_disagreement_raises_the_scores():
    agreeing, disagreeing = HEADS[[0, 0, 1]], torch.stack([HEADS[0].roll(n) for n in range(3)])
    assert all(score(disagreeing) > score(agreeing) for score in scores.MHUI_SCORES.values())


def test_subsets_score_as_if_fitted_one_by_one():
    logits, subsets = 3 * torch.randn(40, 5, 4), [(1, 2), (2, 4, 5), (1, 2, 3, 4, 5)]
    for subset, actual in zip(subsets, next(compute_subset_scores(logits, subsets)), strict=True):
        probs = logits[:, [head - 1 for head in subset]].double().softmax(-1)
        expected = torch.stack([score(probs) for score in scores.MHUI_SCORES.values()])
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("probs", "message"),
    [(HEADS[:1], "at least two heads"), (HEADS.log(), "softmax"), (HEADS * torch.nan, "sum to 1")],
)
def test_fit_rejects_invalid_probabilities(probs, message):
    with pytest.raises(ValueError, match=message):
        dirichlet.fit(probs)
