"""Sample a loader in memory that does not grow with it, and split the sample for a fit."""

import numpy as np
import psutil
import torch
from torch import Tensor

from mhui_core.data.dataset import Dataset
from mhui_core.data.images import Images, check_overlap, split_grouping_duplicates
from mhui_detector import conformal
from mhui_detector.sources import ImageReader, Loader

DEFAULT_MAX_IMAGES = 10_000
# The default size of a sample by its dtype: 3,566 or 1,783 color images of 224×224 pixels.
DEFAULT_MAX_BYTES = {torch.uint8: 2**29, torch.float32: 2**30}
MIN_FITTING_IMAGES = 20


def sample_images(
    loader: Loader, count: int | None = None, reader: ImageReader | None = None
) -> Images:
    """Return up to `count` images of `loader` in random order, as `reader` converts them.

    `count` is 10,000 by default, or as many as `DEFAULT_MAX_BYTES` allows. The pixels are uint8
    if all have 8 bits, and otherwise float32. A missing label is `UNLABELLED`.
    """
    generator, seen_count, reservoir = np.random.default_rng(int(torch.randint(2**31, ()))), 0, None
    batches, is_shuffled = (reader or ImageReader()).open_loader(loader)
    for images, labels in batches:
        pixels = _convert_to_pixels(images)
        if reservoir is None:
            reservoir = _allocate_reservoir(pixels, count)
        if pixels.shape[1:] != reservoir.pixels.shape[1:]:
            shapes = [tuple(batch.shape[1:]) for batch in (reservoir[:1].floats(), images)]
            raise ValueError(
                "all images must have one shape, not {} and {}; ".format(*shapes)
                + "pass image_size (--image-size) to resize them"
            )
        if pixels.is_floating_point() and not reservoir.pixels.is_floating_point():
            # The reservoir is in random order, so any prefix of it is a uniform sample.
            previous, reservoir = reservoir, _allocate_reservoir(pixels, count)
            kept = slice(min(seen_count, len(reservoir)))
            reservoir.pixels[kept] = previous.pixels[kept]
            reservoir.labels[kept] = previous.labels[kept]
        for image, label in zip(pixels, labels, strict=True):
            index = int(generator.integers(seen_count + 1))
            if seen_count < len(reservoir):
                reservoir.pixels[seen_count] = reservoir.pixels[index]
                reservoir.labels[seen_count] = reservoir.labels[index]
            if index < len(reservoir):
                reservoir.pixels[index], reservoir.labels[index] = image, label
            seen_count += 1
        if is_shuffled and seen_count >= len(reservoir):
            break
    if reservoir is None:
        raise ValueError("loader yields no images")
    return reservoir[:seen_count]


def split_images(
    loader: Loader,
    calibration: Loader | None,
    false_alarm_rate: float,
    max_images: int | None,
    reader: ImageReader | None = None,
) -> tuple[Images, Images]:
    """Return up to `max_images` fitting images from `loader`, and the calibration images.

    Without a `calibration` loader, enough images for `false_alarm_rate` are held out of `loader`.
    """
    if isinstance(calibration, Dataset) or (calibration is not None and calibration is loader):
        raise ValueError("calibration must hold other images than loader, such as data.test")
    images = sample_images(loader, max_images, reader)
    min_count = conformal.get_min_calibration_count(false_alarm_rate)
    if calibration is None:
        count = max(min_count, min(len(images) // 4, max(2000, 10 * min_count)))
        images, held_out = split_grouping_duplicates(images, count)
    else:
        held_out = sample_images(calibration, reader=reader)
    if len(held_out) < min_count or len(images) < MIN_FITTING_IMAGES:
        raise ValueError(
            f"false_alarm_rate={false_alarm_rate:g} needs at least {min_count} "
            f"calibration images, and fitting needs {MIN_FITTING_IMAGES} others; "
            f"there are {len(held_out)} and {len(images)}"
        )
    if held_out.pixels.shape[1:] != images.pixels.shape[1:]:
        raise ValueError(
            f"calibration has images of shape {tuple(held_out.pixels.shape[1:])}, "
            f"but loader has {tuple(images.pixels.shape[1:])}"
        )
    check_overlap(images, held_out, "calibration")
    return images, held_out


def _convert_to_pixels(images: Tensor) -> Tensor:
    """Return `images` as `Images.pixels`, in uint8 if that loses nothing."""
    pixels = 255 * images.detach().cpu().float().permute(0, 2, 3, 1)
    rounded = pixels.round()
    return rounded.byte() if (pixels - rounded).abs_().max() < 1e-3 else pixels


def _allocate_reservoir(pixels: Tensor, count: int | None) -> Images:
    """Reserve memory for images like `pixels`; its pages are committed as images arrive."""
    image_bytes = pixels[0].nbytes
    count = count or min(DEFAULT_MAX_IMAGES, DEFAULT_MAX_BYTES[pixels.dtype] // image_bytes)
    count = max(1, min(count, psutil.virtual_memory().total // 2 // image_bytes))
    return Images(pixels.new_empty(count, *pixels.shape[1:]), torch.empty(count, dtype=torch.int64))
