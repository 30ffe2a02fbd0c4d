"""Read any source of clean images as batches: files, tensors, data sets and loaders."""

import warnings
from collections.abc import Iterable, Iterator, Sequence, Sized
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import data

from mhui_core.data.dataset import Dataset
from mhui_core.data.image_files import (
    UnreadableImageError,
    convert_to_pixels,
    find_images,
    read_frames,
)
from mhui_core.data.images import Images
from mhui_core.data.resizing import Resizing
from mhui_core.utils.checks import check_images

FilePath = str | PathLike[str]
Loader = FilePath | Tensor | Dataset | Images | data.Dataset[Any] | Iterable[Any]
Batch = tuple[Tensor, Tensor]
# The label of an image without one. It is not -1, which is more likely a mistake.
UNLABELLED = torch.iinfo(torch.int64).min
BATCH_SIZE = 32
READER_THREADS = 2  # Each holds several copies of one full-size photograph.
# A larger file is a photograph that still needs resizing, and a fit on it would exhaust memory.
MAX_INPUT_PIXELS = 1024 * 1024


@dataclass(frozen=True)
class ImageReader:
    """Brings images to a classifier's input: files to `channel_count`, and all by `resizing`."""

    channel_count: int = 3
    resizing: Resizing | None = None

    def read_file(self, path: Path) -> Tensor:
        """Return the first frame at `path`, (channels, height, width) in [0, 1]."""
        if self.channel_count not in (1, 3):
            raise ValueError(f"image files give 1 or 3 channels, not {self.channel_count}")
        pixels = convert_to_pixels(next(read_frames(path)).image, channels=self.channel_count)
        if self.resizing:
            pixels = self.resizing.resize_pixels(pixels)
        elif pixels[..., 0].size > MAX_INPUT_PIXELS:
            raise ValueError(
                f"{path} has {pixels.shape[0]}×{pixels.shape[1]} pixels; pass the classifier's "
                "input size as image_size (--image-size)"
            )
        return torch.tensor(pixels).permute(2, 0, 1) / 255

    def resize_batch(self, images: Tensor) -> Tensor:
        """Validate `images`, and resize them unless they have the input size already."""
        check_images(images)
        if self.resizing is None or images.shape[2:] == self.resizing.crop_size:
            return images
        return self.resizing.resize_batch(images)

    def open_loader(self, loader: Loader) -> tuple[Iterator[Batch], bool]:
        """Return the (images, labels) batches of `loader`, and whether their order is random.

        Files and data sets are shuffled, so that a sample needs only its own images decoded.
        """
        if (paths := list_files(loader)) is not None:
            shuffled = [paths[index] for index in torch.randperm(len(paths)).tolist()]
            return map(self._parse_batch, self._read_files(shuffled)), True
        is_shuffled = False
        if isinstance(loader, data.Dataset) and not isinstance(loader, Iterable):
            is_shuffled = isinstance(loader, Sized) and len(loader) > 0
            # One image per batch, since their sizes may differ.
            loader = data.DataLoader(loader, shuffle=is_shuffled)
        return map(self._parse_batch, _split_batches(loader)), is_shuffled

    def _read_files(self, paths: Sequence[Path]) -> Iterator[Tensor]:
        """Yield a batch of one image per file. Unreadable files are skipped with one warning."""
        errors: list[str] = []

        def try_read_file(path: Path) -> Tensor | None:
            try:
                return self.read_file(path)[None]
            except UnreadableImageError as error:
                errors.append(str(error))
                return None

        try:
            with ThreadPoolExecutor(READER_THREADS) as pool:
                for start in range(0, len(paths), READER_THREADS):
                    images = pool.map(try_read_file, paths[start : start + READER_THREADS])
                    yield from (image for image in images if image is not None)
        finally:
            if errors:
                message = f"skipped {len(errors)} unreadable files, such as {min(errors)}"
                warnings.warn(message, stacklevel=1)

    def _parse_batch(self, batch: Any) -> Batch:
        match batch:
            case Tensor() as images:
                labels = None
            case [images]:
                labels = None
            case [images, labels, *_]:
                pass
            case _:
                raise ValueError(
                    f"loader must yield images or (images, labels), not a {type(batch).__name__}"
                )
        images = self.resize_batch(images)
        if images.shape[1] > 4:
            raise ValueError(f"a detector takes up to four channels, not {images.shape[1]}")
        if labels is None:
            return images, torch.full((len(images),), UNLABELLED)
        try:
            labels = torch.as_tensor(labels).cpu()
        except TypeError, ValueError, RuntimeError:  # Class names, for example.
            labels = torch.empty(0)
        if labels.numel() != len(images) or (labels % 1).any():
            raise ValueError(f"labels must be {len(images)} class indices, one per image")
        return images, labels.flatten().long()


def list_files(source: Any) -> list[Path] | None:
    """Return the image files if `source` is a path or a list of paths, and otherwise None."""
    entries = source if isinstance(source, list | tuple) and source else [source]
    if not all(isinstance(entry, str | PathLike) for entry in entries):
        return None
    files: list[Path] = []
    for path in (Path(entry).expanduser() for entry in entries):
        if not path.exists():
            raise FileNotFoundError(f"{path}: no such file or directory")
        if not (images := list(find_images(path)) if path.is_dir() else [path]):
            raise ValueError(f"{path}: no image file in this directory")
        files += images
    return list(dict.fromkeys(files))


def _split_batches(loader: Any) -> Iterable[object]:
    """Return `loader` as an iterable of batches, which are small if it is one block of memory."""
    match loader:
        case Dataset():
            return _split_batches(loader.train)
        case Images():
            loader.validate()
            return loader.iterate_batches(BATCH_SIZE, torch.device("cpu"))
        case Tensor():
            check_images(loader)
            return list(loader.split(BATCH_SIZE))
        case [Tensor(ndim=4) as images, Tensor(ndim=1) as labels]:
            if len(labels) != len(images):
                raise ValueError(f"labels must be {len(images)} class indices, one per image")
            return zip(images.split(BATCH_SIZE), labels.split(BATCH_SIZE), strict=True)
        case Iterable():
            return loader
    raise TypeError(
        f"loader must be a directory, a tensor or an iterable, not {type(loader).__name__}"
    )
