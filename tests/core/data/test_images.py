from hashlib import md5

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhui_core.data.images import Images, check_overlap, shuffle_stratified, split_holdout


def create_images(identifiers):
    """Return one 1×1 image per identifier; equal identifiers give duplicates."""
    identifiers = torch.as_tensor(identifiers)
    pixels = torch.stack([identifiers // 256, identifiers % 256, 0 * identifiers], 1)
    return Images(pixels.byte().view(-1, 1, 1, 3), identifiers % 2)


def get_distinct_pixels(images):
    return set(map(tuple, images.pixels.flatten(1).tolist()))


def test_floats_are_contiguous_and_batches_are_channels_last(sample):
    images = sample.test[:2]
    ((batch, _),) = images.iterate_batches(2, torch.device("cpu"))
    assert images.floats().is_contiguous()
    assert batch.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(batch, images.floats())


def test_the_split_that_the_bundled_networks_rely_on_is_stable(sample):
    train, _ = split_holdout(sample.train, 1000)
    assert md5(train.pixels.numpy().data).hexdigest() == "9d53108900fa276a14580e8d77216a7b"


@given(st.lists(st.integers(1, 6), min_size=2, max_size=40), st.floats(0.05, 0.5))
def test_a_split_keeps_duplicates_together_and_loses_no_image(group_sizes, fraction):
    images = create_images(torch.repeat_interleave(torch.tensor(group_sizes)))
    count = max(1, int(fraction * len(images)))
    train, held_out = split_holdout(images, count)
    assert not get_distinct_pixels(train) & get_distinct_pixels(held_out)
    assert len(train) + len(held_out) == len(images)
    assert len(train) > 0
    assert min(count, len(images) - max(group_sizes)) <= len(held_out) < count + max(group_sizes)


@pytest.mark.parametrize("identifiers", [[*range(50)], [*range(3000), 0]])
def test_a_split_with_negligible_duplicates_is_a_prefix_of_the_shuffle(identifiers):
    images = create_images(identifiers)
    _, held_out = split_holdout(images, 20)
    assert torch.equal(held_out.pixels, shuffle_stratified(images)[:20].pixels)


def test_identical_images_cannot_be_split():
    with pytest.raises(ValueError, match="duplicates"):
        split_holdout(create_images([7] * 10), 2)


def test_overlap_is_counted_across_dtypes():
    train, held_out = create_images(range(100)), create_images(range(90, 140))
    held_out = Images(255 * held_out.floats().permute(0, 2, 3, 1), held_out.labels)
    check_overlap(train, held_out[9:], "calibration")
    with pytest.raises(ValueError, match="10 of the 50 calibration"):
        check_overlap(train, held_out, "calibration")


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda pixels: pixels.numpy(), "tensors"),
        (lambda pixels: (16 * pixels.int()).to(torch.uint16), "0 to 4080"),
        (lambda pixels: (pixels - 127.5) / 63.75, "-2 to 2"),
    ],
    ids=["array", "12 bits", "normalized"],
)
def test_pixels_of_another_type_or_range_are_an_error(convert, message):
    pixels = torch.arange(256, dtype=torch.uint8).view(4, 8, 8, 1)
    with pytest.raises(ValueError, match=message):
        Images(convert(pixels), torch.arange(4)).validate()
