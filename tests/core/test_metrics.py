import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from mhui_core.metrics import auroc, compute_auroc_standard_error

tied_scores = st.lists(st.integers(-5, 5).map(float), min_size=1, max_size=30)


@given(tied_scores, tied_scores)
def test_agrees_with_scikit_learn(clean, adversarial):
    expected = 100 * roc_auc_score([0] * len(clean) + [1] * len(adversarial), clean + adversarial)
    assert auroc(torch.tensor(clean), torch.tensor(adversarial)) == pytest.approx(expected)


def test_standard_error_matches_the_standard_deviation_of_repeated_experiments():
    clean = torch.randn(2000, 200)
    adversarial = 0.7 * clean + 0.7 * torch.randn(2000, 200) + 1
    standard_deviation = auroc(clean, adversarial).std().item()
    assert compute_auroc_standard_error(clean, adversarial).mean() == pytest.approx(
        standard_deviation, rel=0.06
    )


def test_no_adversarial_images_give_no_auroc():
    assert auroc(torch.rand(5), torch.empty(0)).isnan()


def test_nan_scores_are_rejected():
    with pytest.raises(ValueError, match="NaN"):
        auroc(torch.rand(2), torch.tensor([0.5, torch.nan]))
