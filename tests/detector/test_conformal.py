import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

from mhui_detector import conformal

RATES = st.sampled_from([0.01, 0.05, 0.07, 0.1, 0.3, 0.5])
SCORES = st.lists(st.integers(0, 200), min_size=20, max_size=150).map(lambda s: torch.tensor(s) / 7)


@given(SCORES, RATES)
def test_leave_one_out_false_alarm_rate_is_bounded(scores, rate):
    assume(len(scores) > conformal.get_min_calibration_count(rate))
    flags = [
        score > conformal.compute_threshold(torch.cat([scores[:index], scores[index + 1 :]]), rate)
        for index, score in enumerate(scores)
    ]
    assert sum(flags) <= rate * len(scores) + 1e-9


@given(SCORES, SCORES, RATES)
def test_threshold_agrees_with_p_values(clean_scores, scores, rate):
    assume(len(clean_scores) >= conformal.get_min_calibration_count(rate))
    is_flagged = scores > conformal.compute_threshold(clean_scores, rate)
    assert torch.equal(is_flagged, conformal.compute_p_values(clean_scores, scores) <= rate + 1e-7)


def test_five_percent_requires_nineteen_calibration_images():
    assert conformal.compute_threshold(torch.arange(19.0), 0.05) == 18
    with pytest.raises(ValueError, match="19"):
        conformal.compute_threshold(torch.arange(18.0), 0.05)
