"""The clean images and perturbations from which all training examples are composed."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhui_core.data.images import Images, quantize_to_8_bits
from mhui_core.utils.hardware import get_model_device
from mhui_core.utils.progress import create_progress_bar
from mhui_detector.attack_head.training_attacks import (
    compute_perturbations,
    is_large,
    sample_log_uniform,
    sample_uniform,
)
from mhui_detector.method import count_pixels

# These bound the time and the memory of a fit: at 224×224, to 500 attacked images of 1,000.
MAX_ATTACKED_PIXELS, MAX_SOURCE_PIXELS = 500 * 224**2, 1000 * 224**2


@dataclass(frozen=True)
class Sources:
    """Pixels as float16 from 0 to 255, which holds 8-bit values exactly."""

    images: Tensor
    """(images, channels, height, width)."""
    perturbations: Tensor
    """(attacked images, attacks, channels, height, width), for the first of `images`."""
    simulated_images: Tensor | None = None
    """Large `images` after `simulate_cameras`. They are for the encoder, not for the classifier."""


def get_batch_size(images: Images, device: torch.device) -> int:
    """Return how many of `images` one pass through the classifier on `device` should take."""
    batch_pixels = 2**15 if device.type == "cpu" else 2**20
    return max(2, batch_pixels // count_pixels(images))


def create_sources(classifier: nn.Module, images: Images, attacked_count: int) -> Sources:
    """Return `images` on `classifier`'s device, with attacks on up to `attacked_count` of them."""
    device, pixel_count = get_model_device(classifier), count_pixels(images)
    images = images[: max(2, MAX_SOURCE_PIXELS // pixel_count)]
    attacked_count = min(attacked_count, max(1, MAX_ATTACKED_PIXELS // pixel_count))
    batch_size = get_batch_size(images, device)

    shape = len(images), *images[:1].floats().shape[1:]
    pixels = torch.empty(shape, dtype=torch.float16, device=device)
    simulated_pixels = torch.empty_like(pixels) if is_large(shape) else None
    for start in range(0, len(images), batch_size):
        rows = slice(start, start + batch_size)
        batch = images[rows].to(device).floats()
        pixels[rows] = 255 * batch
        if simulated_pixels is not None:
            simulated_pixels[rows] = 255 * simulate_cameras(batch)

    perturbations = []
    with create_progress_bar("Training attacks", attacked_count, unit="image") as progress:
        for batch in pixels[:attacked_count].split(batch_size):
            batch = (batch.float() / 255).contiguous(memory_format=torch.channels_last)
            perturbations.append((255 * compute_perturbations(classifier, batch)).half())
            progress.update(len(batch))
    return Sources(pixels, torch.cat(perturbations), simulated_pixels)


def simulate_cameras(images: Tensor) -> Tensor:
    """Give `images`, (batch, channels, height, width) in [0, 1], another source's residual.

    Downscaling removes the traces of the images' own codec and resolution, and makes them sharper.
    Some are also sharpened, saturated or noisy. Without this, a sharper source looks adversarial.
    """

    def sample_strengths(low: float, high: float, probability: float) -> Tensor:
        return sample_log_uniform(images, low, high) * (sample_uniform(images) < probability)

    images = torch.cat([_downscale_and_tile(image) for image in images.split(1)])
    blurred = F.avg_pool2d(images, 3, stride=1, padding=1, count_include_pad=False)
    images = images + sample_strengths(0.2, 1, 0.3) * (images - blurred)
    images = images + sample_strengths(0.2, 1, 0.3) * (images - images.mean(1, keepdim=True))
    # A camera's noise is mostly in the luminance.
    noise = torch.randn_like(images[:, :1]) + sample_uniform(images) * torch.randn_like(images) / 2
    return quantize_to_8_bits((images + sample_strengths(0.3, 2, 0.3) / 255 * noise).clamp(0, 1))


def _downscale_and_tile(image: Tensor) -> Tensor:
    """Downscale `image` by a factor from 0.25 to 1, and mirror it to fill its former size."""
    height, width = image.shape[2:]
    exponent, selector = torch.rand(2).tolist()
    size = [math.ceil(side * 0.25**exponent) for side in (height, width)]
    tile = F.interpolate(image, size, mode="bicubic", antialias=selector < 0.75)
    for axis in (2, 3):
        tile = torch.cat([tile, tile.flip(axis)] * 2, dim=axis)
    return tile[:, :, :height, :width]
