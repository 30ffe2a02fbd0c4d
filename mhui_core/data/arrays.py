"""Read `.npz` files without unpickling, and convert arrays to uint8 pixels and int64 labels."""

import re
from collections.abc import Collection
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import psutil
import torch
from PIL import Image

from mhui_core.data.bit_depth import discard_low_bits, infer_depth
from mhui_core.data.dataset import SplitsAndClasses, check_class_names
from mhui_core.data.image_files import Size, convert_to_pixels
from mhui_core.data.images import Images
from mhui_core.utils.checks import PIXEL_TOLERANCE

CHANNEL_COUNTS = (1, 3, 4)
# Keys are matched without case and punctuation, with the split's name as a prefix or a suffix.
ARRAY_PATTERNS = ("x|images?|imgs?|data", "y|labels?|targets?")
SPLIT_PATTERNS = {"train": "train(ing)?", "test": "test(ing)?", "val": "val(id(ation)?)?|eval|dev"}
CLASS_NAMES_PATTERN = "classes|classnames|labelnames|targetnames"


def read_npz(path: Path, bit_depth: int | None) -> SplitsAndClasses:
    """Read the `.npz` file at `path`. `bit_depth` applies to integer pixels wider than a byte."""
    with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
        keys = _find_split_keys(archive.files)
        names_key = _find_key(CLASS_NAMES_PATTERN, archive.files)
        check_memory(sum(entry.file_size for entry in ZipFile(file).infolist()))
        pixels = [parse_pixels(_read_array(archive, x), x, bit_depth) for x, _ in keys]
        raw_labels = [_read_array(archive, y) for _, y in keys]
        names = _decode_strings(_read_array(archive, names_key)).tolist() if names_key else None

    labels = [parse_labels(array, y) for array, (_, y) in zip(raw_labels, keys, strict=True)]
    for x, y, (x_key, y_key) in zip(pixels, labels, keys, strict=True):
        if len(x) != len(y):
            raise ValueError(f"{x_key} has {len(x)} images, but {y_key} has {len(y)} labels")
    if names is None and all(map(_is_one_hot, raw_labels)):
        names = [str(column) for column in range(max(array.shape[1] for array in raw_labels))]
    labels, classes = _encode_labels(labels, names)
    splits = [Images(*map(torch.from_numpy, pair)) for pair in zip(pixels, labels, strict=True)]
    return splits, classes


def check_memory(byte_count: int) -> None:
    """Raise ValueError if `byte_count` exceeds half of the memory; splitting copies the data."""
    if byte_count > (limit := psutil.virtual_memory().total / 2):
        raise ValueError(
            f"the images need {byte_count / 1e9:.1f} GB, and the limit is half of this machine's "
            f"memory, {limit / 1e9:.1f} GB; use fewer images or a smaller image_size"
        )


def parse_pixels(array: np.ndarray, key: str, bit_depth: int | None = None) -> np.ndarray:
    """Return `array` as uint8 with shape (images, height, width, channels); errors name `key`."""
    shape = array.shape
    if array.ndim == 3:
        array = array[..., None]
    elif array.ndim == 4 and shape[1] in CHANNEL_COUNTS and shape[3] not in (1, 3):
        array = array.transpose(0, 2, 3, 1)
    if array.ndim != 4 or array.shape[3] not in CHANNEL_COUNTS or not array.size:
        hint = "; reshape each flat row into its image" if array.ndim == 2 else ""
        raise ValueError(
            f"{key} must be one or more images × height × width, grayscale or with 1, 3 or 4 "
            f"channels, not {shape}{hint}"
        )
    return np.ascontiguousarray(_convert_to_uint8(array, key, bit_depth))


def parse_labels(array: np.ndarray, key: str) -> np.ndarray:
    """Return `array` as int64 or strings with shape (images,); errors name `key`."""
    if _is_one_hot(array):
        return np.asarray(array.argmax(1), np.int64)
    if array.ndim and array.size in (len(array), array.shape[-1]):
        if array.dtype.kind in "US":
            return _decode_strings(array)
        if array.dtype.kind in "biuf" and np.isfinite(array).all() and not (array % 1).any():
            labels = array.ravel().astype(np.int64)
            if array.dtype.kind == "u" and array.itemsize < 8:
                # In an unsigned type, −1 wraps to the maximum, far above the other classes.
                maximum, values = np.iinfo(array.dtype).max, np.unique(labels)
                if len(values) > 2 and values[-2] < maximum // 2:
                    labels[labels == maximum] = -1
            return labels
    raise ValueError(f"{key} must hold one integer, name or one-hot row per image")


def convert_images(images: Images, size: Size | None, channels: int) -> Images:
    """Convert uint8 `images` to `size` and `channels`, as `convert_to_pixels` converts files."""
    pixels = images.pixels.numpy()
    shape = (*(size or pixels.shape[1:3]), channels)
    if pixels.shape[1:] == shape:
        return images
    check_memory(len(pixels) * int(np.prod(shape)))
    if pixels.shape[1:] == (*shape[:2], 1):
        converted = pixels.repeat(channels, axis=3)
    else:
        converted = np.empty((len(pixels), *shape), np.uint8)
        for index, image in enumerate(pixels[..., 0] if pixels.shape[3] == 1 else pixels):
            converted[index] = convert_to_pixels(Image.fromarray(image), size, channels)
    return Images(torch.from_numpy(converted), images.labels)


def _convert_to_uint8(array: np.ndarray, key: str, bit_depth: int | None) -> np.ndarray:
    if array.dtype == np.uint8 and array.max() > 1:
        return array
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{key} must hold numbers, not {array.dtype}")
    low, high = float(array.min()), float(array.max())
    if not np.isfinite([low, high]).all():
        raise ValueError(f"{key} holds NaN or infinite pixels")
    if array.dtype.kind in "iu" and array.itemsize > 1 and (bit_depth or high > 255):
        try:
            return discard_low_bits(array, bit_depth or infer_depth(array))
        except ValueError as error:
            raise ValueError(f"{key}: {error}") from None
    if low >= -PIXEL_TOLERANCE and high <= 1 + PIXEL_TOLERANCE:
        if 0 < high < 1.5 / 255:
            raise ValueError(f"{key} reaches only {high:.4g}; was it divided by 255 twice?")
        return np.asarray(np.rint(array * np.float32(255)), np.uint8)
    # Non-integers with a small maximum are a misscaled [0, 1], not a dark image in [0, 255].
    if low >= 0 and high <= 255 and (high > 16 or not (array % 1).any()):
        return array.round().astype(np.uint8)
    raise ValueError(
        f"{key} spans {low:.4g} to {high:.4g}; save the pixels before any normalisation, "
        "in 0 to 1 or 0 to 255"
    )


def _is_one_hot(array: np.ndarray) -> bool:
    if array.ndim != 2 or array.shape[1] < 2 or array.dtype.kind not in "biuf":
        return False
    return bool(np.isin(array, (0, 1)).all() and (array.sum(1) == 1).all())


def _decode_strings(array: np.ndarray) -> np.ndarray:
    strings = np.char.decode(array, "utf-8") if array.dtype.kind == "S" else array
    return strings.astype(str).ravel()


def _find_key(pattern: str, keys: Collection[str]) -> str | None:
    matches = [key for key in keys if re.fullmatch(pattern, re.sub(r"[\W_]", "", key.lower()))]
    if len(matches) > 1:
        raise ValueError(f"the keys {' and '.join(matches)} are synonyms; keep one")
    return matches[0] if matches else None


def _find_key_pair(split: str, keys: Collection[str]) -> tuple[str, str] | None:
    affix = SPLIT_PATTERNS.get(split, "")
    x, y = (_find_key(f"({stem})({affix})|({affix})({stem})", keys) for stem in ARRAY_PATTERNS)
    if x and y:
        return x, y
    if x or y:
        missing = f"{'y' if x else 'x'}_{split}".rstrip("_")
        raise ValueError(f"the file has {x or y}, but lacks {missing}")
    return None


def _find_split_keys(keys: Collection[str]) -> list[tuple[str, str]]:
    """Return the (pixels, labels) keys of the training split, and of the test split if any."""
    if not (train := _find_key_pair("train", keys) or _find_key_pair("", keys)):
        raise ValueError(
            f"the file lacks x_train and y_train, and holds {', '.join(keys) or 'nothing'}; name "
            "the arrays, as in np.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)"
        )
    test = _find_key_pair("test", keys) or _find_key_pair("val", keys)
    return [train, test] if test else [train]


def _read_array(archive: np.lib.npyio.NpzFile, key: str) -> np.ndarray:
    try:
        return np.asarray(archive[key])
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise ValueError(
            f"{key} holds Python objects, which are never unpickled (allow_pickle is off); save "
            "names with .astype(str), and images of unequal sizes as files in class directories"
        ) from None


def _encode_labels(
    labels: list[np.ndarray], names: list[str] | None
) -> tuple[list[np.ndarray], tuple[str, ...]]:
    """Return each split's `labels` as indices into one tuple of class names, and that tuple."""
    if len({split.dtype.kind for split in labels}) > 1:
        raise ValueError("the labels are names in one split and numbers in the other")
    values = np.unique(np.concatenate(labels))
    if names is None:
        train, test = (set(split.astype(str).tolist()) for split in (labels[0], labels[-1]))
        check_class_names(train, test, "list all class names in an array `classes`")
        return [np.searchsorted(values, y) for y in labels], tuple(values.astype(str).tolist())
    if values.dtype.kind == "U":
        if unknown := set(values.tolist()) - set(names):
            raise ValueError(f"the label {min(unknown)!r} is not among the class names")
        indices = np.array([names.index(name) for name in values])
        return [indices[np.searchsorted(values, y)] for y in labels], tuple(names)
    if values[0] < 0 or values[-1] >= len(names):
        raise ValueError(
            f"labels span {values[0]} to {values[-1]}, but the classes are 0 to {len(names) - 1}"
        )
    return labels, tuple(names)
