import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhui_detector.evaluation.corruptions import apply_corruption
from mhui_detector.evaluation.protocol import ALL_CORRUPTIONS


@pytest.mark.parametrize("name", ALL_CORRUPTIONS)
def test_corruption_is_small_and_nonzero(name, sample):
    pixels = sample.test.pixels[:4]
    assert 0 < (apply_corruption(pixels, name).float() - pixels).abs().mean() < 50


@given(
    name=st.sampled_from(ALL_CORRUPTIONS),
    height=st.integers(1, 20),
    width=st.integers(1, 20),
    channel_count=st.integers(1, 4),
)
def test_output_has_the_input_format_and_ignores_the_other_images(
    name, height, width, channel_count
):
    pixels = torch.randint(256, (3, height, width, channel_count), dtype=torch.uint8)
    corrupted = apply_corruption(pixels, name)
    assert (corrupted.shape, corrupted.dtype) == (pixels.shape, torch.uint8)
    assert torch.equal(apply_corruption(pixels[2:], name), corrupted[2:])


def test_jpeg_without_subsampling_keeps_more_of_a_colour_pattern():
    pixels = torch.full((1, 16, 16, 3), 128, dtype=torch.uint8)
    pixels[:, ::2, :, 0] = 160
    subsampled_error, full_error = (
        (apply_corruption(pixels, name).float() - pixels).abs().mean()
        for name in ("jpeg_95", "jpeg_95_444")
    )
    assert full_error < subsampled_error / 2
