import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mhui_core.data.images import quantize_to_8_bits
from mhui_core.utils.contexts import use_seed
from mhui_detector.attack_head.post_processing import (
    KINDS,
    PRISTINE,
    post_process_images,
    sample_kinds,
)


@given(
    kind=st.integers(0, len(KINDS) - 1),
    shape=st.tuples(st.integers(1, 4), st.integers(1, 20), st.integers(1, 20)),
    group_size=st.integers(1, 3),
    seed=st.integers(0, 1000),
)
def test_any_shape_gives_8_bit_images_of_that_shape(kind, shape, group_size, seed):
    with use_seed(seed):
        images = torch.rand(2 * group_size, *shape)
        original = images.clone()
        files = post_process_images(images, torch.tensor([kind, PRISTINE]))
    assert torch.equal(images, original)
    assert files.shape == images.shape
    assert torch.equal(files, quantize_to_8_bits(files.clamp(0, 1)))
    assert torch.equal(files[group_size:], quantize_to_8_bits(images[group_size:]))


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("name", [name for name in KINDS if name != "pristine"])
def test_every_kind_changes_pixels_and_keeps_the_content(name, channel_count, sample):
    images = sample.train[:8].floats()[:, :channel_count]
    files = post_process_images(images, torch.full((8,), list(KINDS).index(name)))
    is_lossless = name == "palette" and channel_count == 1
    assert is_lossless or not torch.equal(files, images)
    assert torch.equal(torch.cdist(files.flatten(1), images.flatten(1)).argmin(1), torch.arange(8))


def test_result_depends_on_the_seed_and_not_on_the_thread_count(monkeypatch):
    images, kinds = torch.rand(len(KINDS), 3, 16, 16), torch.arange(len(KINDS))

    def process(seed, thread_count):
        monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
        with use_seed(seed):
            return post_process_images(images, kinds)

    assert torch.equal(process(1, 1), process(1, 4))
    assert not torch.equal(process(1, 1), process(2, 1))


def test_every_kind_is_sampled_and_pristine_most_often():
    counts = sample_kinds(5000).bincount(minlength=len(KINDS))
    assert counts.all()
    assert counts.argmax() == PRISTINE
