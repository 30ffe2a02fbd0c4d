"""A classifier's resizing and cropping, from an image of any size to its input pixels."""

from typing import Annotated, Literal, Self

import numpy as np
import torch
from PIL import Image
from pydantic import Field, model_validator
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as F

from mhui_core.training.recipes import Settings

Side = Annotated[int, Field(gt=0, le=2**13)]
# Scaling the shorter side of a more elongated image could exhaust memory, so it is cropped first.
MAX_ASPECT_RATIO = 100


class Resizing(Settings):
    """torchvision's `Resize(size, interpolation)`, then `CenterCrop(crop_size)`, in 8 bits."""

    size: Side | tuple[Side, Side]
    """The length of the shorter side, or (height, width) whatever the aspect ratio, in pixels."""
    crop_size: tuple[Side, Side]
    """(height, width) of the classifier's input, in pixels."""
    interpolation: Literal["nearest", "bilinear", "bicubic", "lanczos", "box", "hamming"] = (
        "bicubic"
    )
    floors_offset: bool = False
    """Whether half a pixel of crop offset is dropped, as in transformers, instead of rounded."""

    @model_validator(mode="after")
    def _check_crop_size(self) -> Self:
        sides = (self.size, self.size) if isinstance(self.size, int) else self.size
        if any(side < crop for side, crop in zip(sides, self.crop_size, strict=True)):
            raise ValueError(f"size {self.size} is smaller than crop_size {self.crop_size}")
        return self

    def scale_to(self, crop_size: tuple[int, int]) -> Resizing:
        """Return the resizing that crops the same fraction to `crop_size`, (height, width)."""
        ratios = [new / old for new, old in zip(crop_size, self.crop_size, strict=True)]
        size: int | tuple[int, int]
        if isinstance(self.size, int):
            size = max(round(self.size * max(ratios)), *crop_size)
        else:
            size = round(self.size[0] * ratios[0]), round(self.size[1] * ratios[1])
        return self.model_validate(self.model_dump() | {"size": size, "crop_size": crop_size})

    def resize_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return `pixels`, uint8 with shape (height, width, channels), at `crop_size`."""
        # Per channel, since Pillow would take a fourth one for alpha.
        bands = map(Image.fromarray, np.moveaxis(pixels, 2, 0))
        return np.dstack([self._transform(band, self.interpolation) for band in bands])

    def resize_batch(self, images: Tensor) -> Tensor:
        """Return `images`, (batch, channels, height, width) in [0, 1], at `crop_size`.

        The values are those of `resize_pixels`, and the gradient is that of a bilinear resize.
        """
        pixels = (255 * images.detach().float()).round().byte().permute(0, 2, 3, 1).cpu().numpy()
        resized = torch.stack([F.to_tensor(self.resize_pixels(image)) for image in pixels])
        resized = resized.to(images.device, memory_format=torch.contiguous_format, copy=True)
        if not images.requires_grad:
            return resized
        smooth = self._transform(images.float(), "bilinear")
        return resized + (smooth - smooth.detach())

    def _transform[Input: (Image.Image, Tensor)](self, image: Input, interpolation: str) -> Input:
        _, height, width = F.get_dimensions(image)
        max_side = MAX_ASPECT_RATIO * min(height, width)
        if isinstance(self.size, int) and max(height, width) > max_side:
            image = F.center_crop(image, [min(height, max_side), min(width, max_side)])
        resized = F.resize(image, self.size, InterpolationMode(interpolation))
        top, left = (
            (side - crop) // 2 if self.floors_offset else round((side - crop) / 2)
            for side, crop in zip(F.get_dimensions(resized)[1:], self.crop_size, strict=True)
        )
        cropped: Input = F.crop(resized, top, left, *self.crop_size)
        return cropped
