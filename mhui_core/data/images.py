"""Labelled images, and deterministic splits that keep duplicates together."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import sha256

import numpy as np
import torch
from torch import Tensor

# Public data sets have a few duplicates: CIFAR-100 repeats 14 of its 50,000 training images, and
# 10 of its 10,000 test images are also training images. Both limits leave it as published.
NEGLIGIBLE_DUPLICATE_FRACTION = 1 / 2000
MAX_OVERLAP_FRACTION = 0.01


@dataclass(frozen=True)
class Images:
    """Labelled images, converted to floats one batch at a time."""

    pixels: Tensor
    """Shape (images, height, width, channels), in [0, 255], usually uint8."""
    labels: Tensor
    """Shape (images,), int64 class indices."""

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: slice | Tensor) -> Images:
        return Images(self.pixels[index], self.labels[index])

    def to(self, device: torch.device) -> Images:
        """Return the pixels and labels on `device`."""
        return Images(self.pixels.to(device), self.labels.to(device))

    def floats(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        """Return shape (images, channels, height, width) in [0, 1], laid out in `memory_format`."""
        return (self.pixels.permute(0, 3, 1, 2) / 255).contiguous(memory_format=memory_format)

    def iterate_batches(self, size: int, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield (channels-last floats, labels) on `device`, in batches of up to `size` images."""
        for start in range(0, len(self), size):
            batch = self[start : start + size].to(device)
            yield batch.floats(torch.channels_last), batch.labels

    def validate(self) -> None:
        """Raise ValueError unless `pixels` and `labels` have the documented shapes and range."""
        pixels = self.pixels
        if not all(isinstance(values, Tensor) for values in (pixels, self.labels)):
            raise ValueError("Images needs tensors; convert pixels and labels with torch.as_tensor")
        if pixels.ndim != 4 or not len(pixels) or pixels.shape[3] > 4:
            raise ValueError(
                "Images needs pixels shaped images × height × width × channels, "
                f"not {tuple(pixels.shape)}"
            )
        if len(self.labels) != len(pixels):
            raise ValueError(f"{len(pixels)} images need as many labels, not {len(self.labels)}")
        if pixels.dtype == torch.uint8:
            return
        # NumPy, because torch has no reductions for uint16.
        values = pixels if pixels.is_floating_point() else pixels.numpy(force=True)
        minimum, maximum = values.min().item(), values.max().item()
        if not (minimum >= -0.01 and 1 < maximum <= 255.01):
            raise ValueError(
                f"Images needs pixels from 0 to 255, without NaN, not {minimum:.4g} to "
                f"{maximum:.4g}; do not normalize them, and multiply values in [0, 1] by 255"
            )


def quantize_to_8_bits(images: Tensor) -> Tensor:
    """Round `images`, floats in [0, 1] of any shape, to multiples of 1/255."""
    return (255 * images).round() / 255


def shuffle_stratified(images: Images) -> Images:
    """Permute `images` deterministically, so that every prefix has their class proportions."""
    return images[torch.from_numpy(_compute_stratified_order(images.labels.numpy()))]


def _compute_stratified_order(labels: np.ndarray) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases, which the bundled networks rely on.
    permutation = np.random.RandomState(0).permutation(len(labels))
    quantiles = np.empty(len(labels))
    for label in np.unique(labels):
        indices = permutation[labels[permutation] == label]
        quantiles[indices] = (np.arange(len(indices)) + 0.5) / len(indices)
    return quantiles.argsort(kind="stable")


def split_holdout(images: Images, count: int) -> tuple[Images, Images]:
    """Return a stratified split of `images` into (training images, `count` held-out images)."""
    if count >= len(images):
        raise ValueError(f"cannot hold out {count} of only {len(images)} training images")
    return split_grouping_duplicates(shuffle_stratified(images), count)


def split_grouping_duplicates(images: Images, count: int) -> tuple[Images, Images]:
    """Split shuffled `images` into (the rest, `count` held-out images), duplicates on one side.

    With a negligible number of duplicates, this is `(images[count:], images[:count])`. Otherwise
    whole groups of identical images are held out, which can exceed `count` by part of a group.
    """
    _, first_indices, group_indices, group_sizes = np.unique_all(hash_images(images))
    if len(images) - len(group_sizes) <= NEGLIGIBLE_DUPLICATE_FRACTION * len(images):
        return images[count:], images[:count]
    if len(group_sizes) == 1:
        raise ValueError(f"cannot split {len(images)} images that are all duplicates of one image")
    is_held_out = np.zeros(len(group_sizes), bool)
    remaining_count = count
    for group in _compute_stratified_order(images.labels.numpy()[first_indices]):
        if group_sizes[group] <= remaining_count:
            is_held_out[group] = True
            remaining_count -= int(group_sizes[group])
    other_groups = np.flatnonzero(~is_held_out)
    if remaining_count and len(other_groups) > 1:
        is_held_out[other_groups[group_sizes[other_groups].argmin()]] = True
    mask = torch.from_numpy(is_held_out[group_indices])
    return shuffle_stratified(images[~mask]), shuffle_stratified(images[mask])


def hash_images(images: Images) -> np.ndarray:
    """Return a digest of each image's pixels, rounded to 8 bits, with shape (images,)."""
    pixels = (np.rint(x) if x.dtype.kind == "f" else x for x in images.pixels.numpy(force=True))
    return np.array([sha256(x.astype(np.uint8, order="C").data).digest() for x in pixels], "S32")


def check_overlap(train: Images, held_out: Images, name: str) -> None:
    """Raise ValueError if more than `MAX_OVERLAP_FRACTION` of `held_out` also occur in `train`.

    `name` describes `held_out` in the message, such as "test" or "calibration".
    """
    overlap_count = np.isin(hash_images(held_out), hash_images(train)).sum()
    if overlap_count > math.ceil(MAX_OVERLAP_FRACTION * len(held_out)):
        raise ValueError(
            f"{overlap_count} of the {len(held_out)} {name} images are duplicates of training "
            "images; remove them from one of the two sets"
        )
