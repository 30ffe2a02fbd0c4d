"""The pixels that a classifier can get from one frame of an image file."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from mhui_core.data.image_files import convert_to_pixels
from mhui_core.data.resizing import Resizing
from mhui_detector.method import ImageShape


class View(NamedTuple):
    """One reading of a frame: uint8 `pixels`, (height, width, channels), and how it differs."""

    pixels: np.ndarray
    note: str = ""


def create_views(image: Image.Image, shape: ImageShape, resizing: Resizing | None) -> list[View]:
    """Return the distinct inputs of `shape` that loaders make of `image`, the usual one first.

    Loaders differ on two points, and an attack can hide in either: they composite transparency
    or drop the alpha channel, and they resize a file that has the input size or do not.
    """
    channels, height, width = shape
    if resizing is None:
        return [View(convert_to_pixels(image, (height, width), channels))]
    sources = {"": image}
    if image.mode == "RGBA":
        sources = {"transparency composited on white": image, "alpha dropped": image.convert("RGB")}
    views: dict[bytes, View] = {}
    for note, source in sources.items():
        pixels = convert_to_pixels(source, channels=channels)
        resized = resizing.resize_pixels(pixels)
        views.setdefault(resized.tobytes(), View(resized, note))
        if pixels.shape == resized.shape:
            note = ", ".join(filter(None, [note, "not resized"]))
            views.setdefault(pixels.tobytes(), View(pixels, note))
    return list(views.values())


def describe_conversions(image: Image.Image, shape: ImageShape) -> list[str]:
    """Return the conversions that bring `image` to `shape`, (channels, height, width)."""
    channels, height, width = shape
    conversions = []
    if image.size != (width, height):
        conversions.append(f"resized from {image.height}×{image.width}")
    if image.mode == "RGBA":
        conversions.append("transparency composited on white")
    if channels == 1 and len({band.tobytes() for band in image.split()[:3]}) > 1:
        conversions.append("converted to grayscale")
    return conversions
