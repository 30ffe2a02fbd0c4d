import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mhui_core as mh
from mhui_core.utils.contexts import use_seed
from mhui_detector import calibration
from mhui_detector.calibration import (
    MAX_RATE_RATIO,
    STANDARD_ERROR_COUNT,
    bound_post_processed_rate,
    compute_calibration_scores,
)
from mhui_detector.conformal import compute_threshold
from mhui_detector.method import SinglePassMethod


@given(
    seed=st.integers(0, 1000),
    counts=st.tuples(st.integers(100, 500), st.integers(1, 500)),
    shift=st.floats(-3, 3),
    rate=st.floats(0.01, 0.99),
)
def test_bound_holds_at_every_rate_and_lowers_no_score(seed, counts, shift, rate):
    with use_seed(seed):
        scores, post_processed = (
            torch.randn(counts[0]).sort().values,
            torch.randn(counts[1]) + shift,
        )
    bounded = bound_post_processed_rate(scores, post_processed)
    assert (bounded >= scores).all()
    assert (bounded.diff() >= 0).all()
    allowed_count = MAX_RATE_RATIO * rate * counts[1]
    flagged_count = (post_processed > compute_threshold(bounded, rate)).sum()
    assert flagged_count <= allowed_count + STANDARD_ERROR_COUNT * math.sqrt(allowed_count) + 1e-3


def test_aligned_scores_keep_their_threshold():
    scores = torch.randn(1000).sort().values
    assert torch.equal(bound_post_processed_rate(scores, scores), scores)


@pytest.mark.parametrize("calibrates_post_processing", [False, True])
def test_only_methods_that_opt_in_get_a_higher_threshold(calibrates_post_processing):
    class ContrastMethod(SinglePassMethod):
        device = torch.device("cpu")

        def examine(self, images):
            return images.std((1, 2, 3)), torch.zeros(len(images), 1, 2)

    method = ContrastMethod()
    if calibrates_post_processing:
        method.calibrates_post_processing = True
    flat_images = mh.Images(torch.full((40, 8, 8, 3), 128).byte(), torch.zeros(40).long())
    scores = compute_calibration_scores(method, flat_images, check_memorization=False)
    assert (compute_threshold(scores, 0.05) > 1e-3) == calibrates_post_processing


def test_few_calibration_images_bound_the_rate_of_pooled_kinds(monkeypatch):
    class ConstantMethod(SinglePassMethod):
        device, calibrates_post_processing = torch.device("cpu"), True

        def examine(self, images):
            return torch.zeros(len(images)), torch.zeros(len(images), 1, 2)

    # One high score in eight is within one kind's sampling error, but not within a pool's.
    kind_scores = torch.eye(1, 8).repeat(23, 1)
    monkeypatch.setattr(calibration, "score_post_processed", lambda *_: kind_scores)
    images = mh.Images(torch.zeros(40, 8, 8, 3).byte(), torch.zeros(40).long())
    scores = compute_calibration_scores(ConstantMethod(), images, check_memorization=False)
    assert compute_threshold(bound_post_processed_rate(0 * scores, kind_scores[0]), 0.05) == 0
    assert compute_threshold(scores, 0.05) == 1
