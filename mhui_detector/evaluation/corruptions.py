"""Codecs and filters: benign corruptions of clean images, and post-processing of attacks.

They use Pillow, and share no code with the corruptions that the attack head is trained on.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO
from typing import Any, NamedTuple
from zlib import crc32

lazy import numpy as np
lazy import torch
lazy from PIL import Image, ImageEnhance, ImageFilter
lazy from torch import Tensor

LOSSLESS = "lossless"


class Corruption(NamedTuple):
    """A function from a grey or RGB Pillow image to one of the same size."""

    display_name: str
    function: Callable[..., Any]
    is_held_out: bool = False
    """Whether no built-in detector is fitted or tuned on it."""


def apply_corruption(pixels: Tensor, name: str) -> Tensor:
    """Return uint8 `pixels`, (images, height, width, channels), after the corruption `name`.

    `name` is a key of `CORRUPTIONS`. Each output depends on its own image alone. Images with two
    or four channels are processed as one grey image per channel.
    """
    if name == LOSSLESS:
        return pixels
    if pixels.shape[3] not in (1, 3):
        return torch.cat([apply_corruption(channel, name) for channel in pixels.split(1, 3)], 3)

    def corrupt_image(array: Any) -> Any:
        image = Image.fromarray(array[..., 0] if array.shape[2] == 1 else array)
        corrupted = CORRUPTIONS[name].function(image).convert(image.mode)
        return np.asarray(corrupted).reshape(array.shape)

    with ThreadPoolExecutor(torch.get_num_threads()) as executor:
        outputs = list(executor.map(corrupt_image, pixels.numpy(force=True)))
    return torch.from_numpy(np.stack(outputs))


def label_corruption(name: str) -> str:
    """Return the display name of the corruption `name`, with † if it is held out."""
    if name not in CORRUPTIONS:
        return name.capitalize()
    return CORRUPTIONS[name].display_name + " †" * CORRUPTIONS[name].is_held_out


def _encode_and_decode(image: Image.Image, codec: str, **options: Any) -> Image.Image:
    image.save(buffer := BytesIO(), codec, **options)
    return Image.open(buffer, formats=[codec])


def _add_sign_noise(image: Image.Image, levels: int) -> Image.Image:
    """Move every value by `levels`, in a random direction that the image's checksum seeds."""
    pixels = np.asarray(image)
    signs = 2 * np.random.default_rng(crc32(pixels.tobytes())).integers(2, size=pixels.shape) - 1
    return Image.fromarray((pixels + levels * signs).clip(0, 255).astype(np.uint8))


def _resample_image(image: Image.Image, factor: float) -> Image.Image:
    size = round(factor * image.width), round(factor * image.height)
    return image.resize(size, Image.Resampling.BICUBIC).resize(image.size, Image.Resampling.BICUBIC)


def _blur_image(image: Image.Image, sigma: float) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(sigma))


def _scale_brightness(image: Image.Image, factor: float) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(factor)


_encode_jpeg = partial(_encode_and_decode, codec="JPEG")

CORRUPTIONS = {
    LOSSLESS: Corruption("Lossless", lambda image: image),
    **{
        f"jpeg_{quality}": Corruption(f"JPEG {quality}", partial(_encode_jpeg, quality=quality))
        for quality in (100, 95, 90, 75, 50)
    },
    **{
        f"jpeg_{quality}_444": Corruption(
            f"JPEG {quality} 4:4:4", partial(_encode_jpeg, quality=quality, subsampling=0)
        )
        for quality in (98, 95)
    },
    "webp": Corruption("WebP 80", partial(_encode_and_decode, codec="WEBP", quality=80)),
    "avif": Corruption(
        "AVIF 75",
        partial(_encode_and_decode, codec="AVIF", quality=75, max_threads=1),
        is_held_out=True,
    ),
    "gif": Corruption("GIF", partial(_encode_and_decode, codec="GIF")),
    "noise_2": Corruption("Noise 2/255", partial(_add_sign_noise, levels=2)),
    "noise_8": Corruption("Noise 8/255", partial(_add_sign_noise, levels=8)),
    "blur_0.5": Corruption("Blur 0.5", partial(_blur_image, sigma=0.5)),
    "blur_1": Corruption("Blur 1", partial(_blur_image, sigma=1)),
    "sharpened": Corruption("Sharpened", lambda image: image.filter(ImageFilter.SHARPEN)),
    "median": Corruption(
        "Median 3×3", lambda image: image.filter(ImageFilter.MedianFilter(3)), is_held_out=True
    ),
    "darker": Corruption("Darker", partial(_scale_brightness, factor=0.7)),
    "brighter": Corruption("Brighter", partial(_scale_brightness, factor=1.3)),
    "shrunk": Corruption("Shrunk", partial(_resample_image, factor=0.75)),
    "enlarged": Corruption("Enlarged", partial(_resample_image, factor=1.5)),
}
