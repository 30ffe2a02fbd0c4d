import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms

from mhui_core.data.resizing import Resizing

SIDES = st.integers(1, 40)


@given(
    SIDES,
    SIDES,
    st.one_of(st.integers(9, 20), st.tuples(st.integers(8, 20), st.integers(9, 20))),
    st.sampled_from(["nearest", "bilinear", "bicubic", "lanczos"]),
)
def test_files_and_tensors_get_the_pixels_of_torchvision(height, width, size, interpolation):
    pixels = np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)
    resize = transforms.Resize(size, transforms.InterpolationMode(interpolation))
    expected = np.array(transforms.CenterCrop((8, 9))(resize(Image.fromarray(pixels))))
    resizing = Resizing(size=size, crop_size=(8, 9), interpolation=interpolation)
    assert np.array_equal(resizing.resize_pixels(pixels), expected)

    images = transforms.functional.to_tensor(pixels)[None].requires_grad_()
    resized = resizing.resize_batch(images)
    assert torch.equal(resized[0], transforms.functional.to_tensor(expected))
    assert torch.autograd.grad(resized.sum(), images)[0].any()


@pytest.mark.parametrize(("size", "expected"), [(235, 168), ((224, 448), (160, 320))])
def test_scaling_keeps_the_cropped_fraction(size, expected):
    assert Resizing(size=size, crop_size=(224, 224)).scale_to((160, 160)).size == expected


def test_a_strip_is_resized_from_its_center():
    pixels = np.zeros((1, 10**6, 1), np.uint8)
    pixels[:, 499_990:500_010] = 7
    assert (Resizing(size=256, crop_size=(224, 224)).resize_pixels(pixels) == 7).all()


def test_a_crop_larger_than_the_size_is_rejected():
    with pytest.raises(ValueError, match="crop_size"):
        Resizing(size=8, crop_size=(8, 9))
