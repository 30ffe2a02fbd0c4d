"""Load a data set by name or by path."""

import zlib
from hashlib import sha256
from pathlib import Path
from zipfile import BadZipFile

from mhui_core.data.arrays import convert_images, read_npz
from mhui_core.data.class_directories import read_class_directories
from mhui_core.data.dataset import Dataset, SplitsAndClasses
from mhui_core.data.downloads import fetch_dataset
from mhui_core.data.image_files import Size
from mhui_core.data.images import Images, check_overlap, split_holdout
from mhui_core.data.official import find_official_files, read_official
from mhui_core.registry import ASSETS_DIRECTORY, OFFICIAL_FILENAMES, SAMPLE_DATASET
from mhui_core.utils.files import escape_control_characters

# CIFAR-10's first test images decided the choices that the paper leaves open, so results must not
# use them. They are recognized by content, under any file name.
PILOT_IMAGE_COUNT = 2000
PILOT_CHECKSUM = "4946cb5ae9a2c68e6ca2da22e50da3b523358fd85ffaccfe834632e039845928"
MAX_SIDE = 8192
TEST_FRACTION = 0.2


def load_dataset(
    source: str | Path,
    *,
    image_size: int | Size | None = None,
    channels: int = 3,
    bit_depth: int | None = None,
) -> Dataset:
    """Load training and test images. A source without a test split gives up a stratified fifth.

    `source` is `cifar10-sample` (bundled); `cifar10`, `cifar100` or `svhn` (downloaded once); or
    the path of a directory of class directories, of an `.npz` file, or of an official download.
    `image_size` is a side or (height, width) in pixels, to which each image is scaled and
    center-cropped. `channels` is 3, which repeats a grayscale channel, or 1, which converts to
    grayscale. `bit_depth`, 8 to 16, is the number of bits in use in 16-bit data that does not
    declare it.
    """
    size = _parse_image_size(image_size)
    if channels not in (1, 3):
        raise ValueError(f"channels must be 1 or 3, not {channels!r}")
    if bit_depth is not None and not (isinstance(bit_depth, int) and 8 <= bit_depth <= 16):
        raise ValueError(f"bit_depth must be an integer from 8 to 16, not {bit_depth!r}")
    if source == "":  # As a path, it would be the working directory.
        raise ValueError("source is empty; give a data set's name or path")
    if source == SAMPLE_DATASET:
        source = ASSETS_DIRECTORY / f"{SAMPLE_DATASET}.npz"
    elif source in OFFICIAL_FILENAMES:
        source = fetch_dataset(str(source))
    if not (path := Path(source).expanduser()).exists():
        names = ", ".join([SAMPLE_DATASET, *OFFICIAL_FILENAMES])
        raise FileNotFoundError(f"{path} is neither a file, a directory nor one of {names}")
    try:
        splits, classes = _read_path(path, size, channels, bit_depth)
        if len(classes) < 2:
            raise ValueError(f"there is only one class, {classes[0]!r}")
        return Dataset(*_prepare_splits(splits, size, channels), classes)
    except (ValueError, BadZipFile, EOFError, zlib.error, MemoryError) as error:
        lines = f"{source} is not a usable data set: {error}".split("\n")
        raise ValueError("\n".join(map(escape_control_characters, lines))) from error


def _parse_image_size(image_size: int | Size | None) -> Size | None:
    match (image_size, image_size) if isinstance(image_size, int) else image_size:
        case None:
            return None
        case (int(height), int(width)) if 0 < height <= MAX_SIDE and 0 < width <= MAX_SIDE:
            return height, width
    raise ValueError(
        f"image_size is a side or (height, width), 1 to {MAX_SIDE}, not {image_size!r}"
    )


def _read_path(
    path: Path, size: Size | None, channels: int, bit_depth: int | None
) -> SplitsAndClasses:
    official = {n: files for n in OFFICIAL_FILENAMES if (files := find_official_files(n, path))}
    if len(official) > 1:
        raise ValueError(f"it holds {' and '.join(official)}; give the path of a file in it")
    if official:
        dataset = read_official(*official.popitem())
        return [dataset.train, dataset.test], dataset.classes
    if path.is_dir():
        return read_class_directories(path, size, channels, bit_depth)
    if path.suffix.lower() != ".npz":
        filenames = ", ".join(name for names in OFFICIAL_FILENAMES.values() for name in names)
        raise ValueError(f"expected an .npz file, a directory or one of {filenames}")
    return read_npz(path, bit_depth)


def _prepare_splits(
    splits: list[Images], size: Size | None, channels: int
) -> tuple[Images, Images]:
    """Return (train, test) at `size` and with `channels`, from [train, test] or [all images]."""
    if len(splits) == 1:
        images = convert_images(splits[0], size, channels)
        return split_holdout(images, max(1, round(TEST_FRACTION * len(images))))
    train, test = splits
    if sha256(test.pixels[:PILOT_IMAGE_COUNT].numpy().data).hexdigest() == PILOT_CHECKSUM:
        if len(test) == PILOT_IMAGE_COUNT:
            raise ValueError("it has only CIFAR-10's first 2,000 test images; use later ones")
        test = test[PILOT_IMAGE_COUNT:]
    train, test = convert_images(train, size, channels), convert_images(test, size, channels)
    if train.pixels.shape[1:] != test.pixels.shape[1:]:
        raise ValueError("the training and test images differ in size; set image_size")
    check_overlap(train, test, "test")
    return train, test
