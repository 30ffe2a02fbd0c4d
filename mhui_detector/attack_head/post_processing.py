"""Codecs and filters of random severity, which training applies to both classes.

They are grouped into kinds, each so narrow that one threshold fits all of its settings. AVIF and
the median filter are held out on purpose. Evaluation has its own implementation, so that it does
not measure the training distribution.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from io import BytesIO

import numpy as np
import torch
from numpy.random import Generator
from PIL import Image, ImageEnhance, ImageFilter
from torch import Tensor

Operation = Callable[[Image.Image, Generator], Image.Image]
# The index in `KINDS` of images that are only rounded to 8 bits.
PRISTINE = 0
# Pillow releases the GIL for only a part of its work, so more threads would gain nothing.
MAX_THREADS = 8


def post_process_images(images: Tensor, kinds: Tensor) -> Tensor:
    """Return `images`, (batch, channels, height, width) in [0, 1], as 8-bit files of `kinds`.

    `kinds` holds indices into `KINDS`: one per image, or one per group of consecutive images if
    it is shorter by an integer factor. A group is processed as one tall image, which is faster
    and inexact at the seams. The severities are drawn from torch's global generator.
    """
    channel_count, _, width = images.shape[1:]
    pixels = (255 * images).round().clamp(0, 255).byte().permute(0, 2, 3, 1).contiguous().cpu()
    groups = pixels.numpy().reshape(len(kinds), -1, width, channel_count)
    operations = [*KINDS.values()]
    seeds = torch.randint(2**62, kinds.shape).tolist()

    def process_in_place(group: np.ndarray, kind: int, seed: int) -> None:
        for layer in [group] if channel_count == 3 else group.transpose(2, 0, 1):
            layer[:] = operations[kind](Image.fromarray(layer), np.random.default_rng(seed))

    jobs = [job for job in zip(groups, kinds.tolist(), seeds, strict=True) if job[1] != PRISTINE]
    with ThreadPoolExecutor(min(MAX_THREADS, torch.get_num_threads())) as executor:
        list(executor.map(lambda job: process_in_place(*job), jobs))
    return pixels.to(images.device).permute(0, 3, 1, 2) / 255


def sample_kinds(count: int) -> Tensor:
    """Return `count` random indices into `KINDS`, on the CPU; about a fifth are `PRISTINE`."""
    weights = [_KIND_WEIGHTS.get(name, 1.0) for name in KINDS]
    return torch.multinomial(torch.tensor(weights), count, replacement=True)


def _sample_integer(generator: Generator, low: int, high: int) -> int:
    return int(generator.integers(low, high, endpoint=True))


def _sample_log_uniform(generator: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** generator.random())


def _sample_choice[Option](generator: Generator, *options: Option) -> Option:
    return options[generator.integers(len(options))]


def _encode_and_decode(image: Image.Image, codec: str, **options: int) -> Image.Image:
    image.save(buffer := BytesIO(), codec, **options)
    return Image.open(buffer, formats=[codec]).convert(image.mode)


def _compress_jpeg(
    image: Image.Image, generator: Generator, *, quality: tuple[int, int], subsampling: int
) -> Image.Image:
    if subsampling and generator.random() < 0.1:
        subsampling = 1  # 4:2:2
    level = _sample_integer(generator, *quality)
    return _encode_and_decode(image, "JPEG", quality=level, subsampling=subsampling)


def _compress_webp(
    image: Image.Image, generator: Generator, *, quality: tuple[int, int]
) -> Image.Image:
    level, effort = _sample_integer(generator, *quality), _sample_choice(generator, 2, 4, 4)
    return _encode_and_decode(image, "WEBP", quality=level, method=effort)


def _quantize_palette(image: Image.Image, generator: Generator, *, is_coarse: bool) -> Image.Image:
    """Give each square band of `image` its own palette, so that a group's images share none."""
    color_count = round(_sample_log_uniform(generator, 32, 256)) if is_coarse else 256
    is_dithered = is_coarse and generator.random() < 0.3
    method = Image.Quantize.FASTOCTREE if is_coarse else Image.Quantize.MEDIANCUT
    output = image.copy()
    for top in range(0, image.height, image.width):
        band = image.crop((0, top, image.width, min(image.height, top + image.width)))
        quantized = band.quantize(color_count, method)
        if is_dithered:
            quantized = band.convert("RGB").quantize(palette=quantized)
        output.paste(quantized.convert(image.mode), (0, top))
    return output


def _blur(image: Image.Image, generator: Generator, *, radius: tuple[float, float]) -> Image.Image:
    """Blur with Pillow's Gaussian, which rounds after each of six passes, or with one kernel."""
    sigma = _sample_log_uniform(generator, *radius)
    if generator.random() < 0.7:
        return image.filter(ImageFilter.GaussianBlur(sigma))
    weights = np.exp(-((np.arange(-2, 3) / sigma) ** 2) / 2)
    return image.filter(ImageFilter.Kernel((5, 5), np.outer(weights, weights).ravel().tolist()))


def _sharpen(image: Image.Image, generator: Generator) -> Image.Image:
    if generator.random() < 0.4:
        return image.filter(_sample_choice(generator, ImageFilter.SHARPEN, ImageFilter.DETAIL))
    return ImageEnhance.Sharpness(image).enhance(_sample_log_uniform(generator, 1.3, 4))


def _apply_unsharp_mask(image: Image.Image, generator: Generator) -> Image.Image:
    radius, percent = _sample_log_uniform(generator, 0.7, 3), _sample_integer(generator, 50, 180)
    return image.filter(ImageFilter.UnsharpMask(radius, percent, _sample_integer(generator, 0, 4)))


def _resample(image: Image.Image, generator: Generator) -> Image.Image:
    """Resize `image` by a factor from 0.5 to 2, and back to its size."""
    factor, filters = _sample_log_uniform(generator, 0.5, 2), Image.Resampling
    resampling = _sample_choice(generator, filters.BILINEAR, filters.BICUBIC, filters.LANCZOS)
    width, height = (max(1, round(side * factor)) for side in image.size)
    return image.resize((width, height), resampling).resize(image.size, resampling)


def _change_color(
    image: Image.Image, generator: Generator, *, factors: tuple[float, float]
) -> Image.Image:
    """Change the brightness, contrast, saturation or gamma of `image`."""
    factor = _sample_log_uniform(generator, *factors)
    if generator.random() < 0.2:
        curve = (255 * np.linspace(0, 1, 256) ** factor).round().astype(int).tolist()
        return image.point(curve * len(image.getbands()))
    enhancers = [ImageEnhance.Brightness] * 2 + [ImageEnhance.Contrast, ImageEnhance.Color]
    return _sample_choice(generator, *enhancers)(image).enhance(factor)


def _add_noise(
    image: Image.Image, generator: Generator, *, levels: tuple[float, float]
) -> Image.Image:
    """Add Gaussian or binary noise with a standard deviation of `levels` out of 255."""
    pixels = np.asarray(image)
    is_gray = pixels.ndim == 3 and generator.random() < 0.1
    noise = generator.standard_normal((*pixels.shape[:2], 1) if is_gray else pixels.shape, "f")
    noise = np.sign(noise) if generator.random() < 0.6 else noise
    noisy = pixels + _sample_log_uniform(generator, *levels) * noise
    return Image.fromarray(noisy.round().clip(0, 255).astype(np.uint8))


def _apply_chain(image: Image.Image, generator: Generator) -> Image.Image:
    """Apply any operation and then a codec, or less often two operations of any kind."""
    first = _sample_choice(generator, *_CODECS.values(), *[*_FILTERS.values()] * 2)
    second = _sample_choice(
        generator, *(_CODECS if generator.random() < 0.7 else _FILTERS).values()
    )
    return second(first(image, generator), generator)


_CODECS: dict[str, Operation] = {
    "jpeg_97_100": partial(_compress_jpeg, quality=(97, 100), subsampling=2),
    "jpeg_93_96": partial(_compress_jpeg, quality=(93, 96), subsampling=2),
    "jpeg_85_92": partial(_compress_jpeg, quality=(85, 92), subsampling=2),
    "jpeg_70_84": partial(_compress_jpeg, quality=(70, 84), subsampling=2),
    "jpeg_40_69": partial(_compress_jpeg, quality=(40, 69), subsampling=2),
    "jpeg_444_99_100": partial(_compress_jpeg, quality=(99, 100), subsampling=0),
    "jpeg_444_96_98": partial(_compress_jpeg, quality=(96, 98), subsampling=0),
    "jpeg_444_80_95": partial(_compress_jpeg, quality=(80, 95), subsampling=0),
    "webp_88_100": partial(_compress_webp, quality=(88, 100)),
    "webp_60_87": partial(_compress_webp, quality=(60, 87)),
}
_FILTERS: dict[str, Operation] = {
    "palette": partial(_quantize_palette, is_coarse=False),
    "coarse_palette": partial(_quantize_palette, is_coarse=True),
    "weak_blur": partial(_blur, radius=(0.3, 0.65)),
    "strong_blur": partial(_blur, radius=(0.65, 1.2)),
    "sharpening": _sharpen,
    "unsharp_mask": _apply_unsharp_mask,
    "resizing": _resample,
    "color_reduction": partial(_change_color, factors=(0.6, 1)),
    "color_amplification": partial(_change_color, factors=(1.1, 1.6)),
    "weak_noise": partial(_add_noise, levels=(0.7, 1.5)),
    "medium_noise": partial(_add_noise, levels=(1.5, 3.5)),
    "strong_noise": partial(_add_noise, levels=(3.5, 12)),
}
KINDS: dict[str, Operation] = {
    "pristine": lambda image, _: image,
    **_CODECS,
    **_FILTERS,
    "chain": _apply_chain,
}
# Relative frequencies in training; 1 for the other kinds.
_KIND_WEIGHTS = {
    "pristine": 6.0,
    "jpeg_444_96_98": 1.5,
    "medium_noise": 1.5,
    "strong_noise": 1.2,
    "jpeg_93_96": 2.0,
    "jpeg_85_92": 2.5,
    "jpeg_70_84": 2.0,
    "webp_60_87": 2.0,
    "color_reduction": 0.6,
    "color_amplification": 1.5,
    "palette": 0.4,
    "coarse_palette": 0.6,
    "chain": 2.0,
}
