"""Read a directory that has one subdirectory of images per class."""

import re
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from unicodedata import normalize

import numpy as np
import torch

from mhui_core.data.arrays import SPLIT_PATTERNS, check_memory
from mhui_core.data.bit_depth import AmbiguousBitDepthError
from mhui_core.data.dataset import SplitsAndClasses, check_class_names
from mhui_core.data.image_files import (
    Size,
    UnreadableImageError,
    convert_to_pixels,
    find_images,
    read_frames,
)
from mhui_core.data.images import Images, shuffle_stratified
from mhui_core.utils.files import escape_control_characters

MAX_REPORTED_ERRORS = 10
READER_THREADS = 4  # Also bounds the number of full-size images in memory.

FileGroups = dict[str, list[Path]]


def read_class_directories(
    root: Path, size: Size | None, channels: int, bit_depth: int | None
) -> SplitsAndClasses:
    """Read the images under `root`; `size`, `channels` and `bit_depth` are `load_dataset`'s."""
    # The order depends neither on file extensions nor on the file system's Unicode normalization.
    files = sorted(find_images(root), key=lambda p: normalize("NFC", p.with_suffix("").as_posix()))
    splits = _find_splits(root, files)
    check_class_names(
        splits[0].keys(),
        splits[-1].keys(),
        "create an empty directory for it in the training split",
    )
    # Sorted as by torchvision's ImageFolder, with which a user's classifier may have been trained.
    classes = tuple(sorted(set(chain(*splits))))
    paths = [path for split in splits for group in split.values() for path in group]
    labels = [classes.index(name) for split in splits for name in split for _ in split[name]]
    pixels = _read_pixels(paths, size, channels, bit_depth)
    images = Images(torch.from_numpy(pixels), torch.tensor(labels))
    if len(splits) == 1:
        return [images], classes
    train_count = sum(map(len, splits[0].values()))
    return [*map(shuffle_stratified, (images[:train_count], images[train_count:]))], classes


def _find_splits(root: Path, files: list[Path]) -> list[FileGroups]:
    """Return the files of each class: [train, test], or [all] if the layout has no splits."""
    groups = _group_by_subdirectory(root, files)
    subgroups = {name: _group_by_subdirectory(root / name, groups[name]) for name in groups}
    nested = [name for name in groups if subgroups[name]]
    if len(groups) == len(nested) == 1:
        return _find_splits(root / nested[0], groups[nested[0]])
    # A directory "train" that holds only files is a class, unless all its siblings are splits.
    has_only_splits = all(
        re.fullmatch("|".join(SPLIT_PATTERNS.values()), n.lower()) for n in groups
    )
    if _match_split("train", groups if has_only_splits else nested):
        train_name, test_name = _select_split_names(groups)
        train = _group_by_class(root / train_name, groups[train_name])
        test = _group_by_class(root / test_name, groups[test_name])
        for name in test.keys() - train.keys():
            if (root / train_name / name).is_dir():  # Confirms a class without training images.
                train[name] = []
        return [train, test]
    for name in _match_split("test", nested) + _match_split("val", nested):
        siblings = [groups, *(subgroups[other] for other in nested if other != name)]
        if any(len(subgroups[name].keys() & sibling) > 1 for sibling in siblings):
            raise _create_layout_error(groups)
    _check_split_affixes(groups)
    return _split_within_classes(root, _group_by_class(root, files))


def _check_split_affixes(names: Iterable[str]) -> None:
    """Raise ValueError if two `names` differ only in their split, as in `cat_train`, `cat_test`."""

    def index_by_stem(*splits: str) -> dict[str, str]:
        pattern = "|".join(SPLIT_PATTERNS[split] for split in splits)
        matches = [name for split in splits for name in _match_split(split, names)]
        return {re.sub(pattern, "", name.lower()): name for name in matches}

    train, test = index_by_stem("train"), index_by_stem("test", "val")
    if stems := sorted(train.keys() & test.keys() - {""}):
        raise _create_layout_error([train[stems[0]], test[stems[0]]])


def _split_within_classes(root: Path, classes: FileGroups) -> list[FileGroups]:
    """Return [train, test] for the layout `root/class/split/`, and otherwise [`classes`]."""
    directories = {
        path: path.relative_to(root).parts[1:-1] for files in classes.values() for path in files
    }
    split_by_name = {
        name: split
        for name in set(chain(*directories.values()))
        for split in SPLIT_PATTERNS
        if _match_split(split, [name])
    }
    if len(present := set(split_by_name.values())) < 2:
        # One split name is a mere subdirectory, unless it holds a part of every class.
        is_partial = (
            len({split_by_name.keys().isdisjoint(directories[path]) for path in files}) > 1
            for files in classes.values()
        )
        if all(is_partial):
            raise ValueError(
                f"every class has images both inside and outside {min(split_by_name)!r}; "
                "give each class one directory train and one test"
            )
        return [classes]
    if "train" not in present:
        raise _create_layout_error(sorted(split_by_name))
    splits: dict[str, FileGroups] = {split: {} for split in SPLIT_PATTERNS}
    for class_name, files in classes.items():
        for path in files:
            matches = {split_by_name[name] for name in directories[path] if name in split_by_name}
            if len(matches) != 1:
                raise ValueError(
                    f"the classes have split directories, but {str(path)!r} is not in exactly one"
                )
            splits[matches.pop()].setdefault(class_name, []).append(path)
    test = splits["test"] or splits["val"]
    for class_name in test:  # In this layout, a test-only class cannot be a misspelling.
        splits["train"].setdefault(class_name, [])
    return [splits["train"], test]


def _select_split_names(names: Iterable[str]) -> tuple[str, str]:
    train = _match_split("train", names)
    others = [name for name in names if name not in train]
    test = _match_split("test", others) or _match_split("val", others)
    if len(train) != 1 or len(test) != 1:
        raise _create_layout_error(names)
    return train[0], test[0]


def _match_split(split: str, names: Iterable[str]) -> list[str]:
    """Return the `names` that equal `split`, or else contain it as a word, like `seg_train`."""
    pattern = SPLIT_PATTERNS[split]
    exact = [name for name in names if re.fullmatch(pattern, name.lower())]
    words = {name: re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower() for name in names}
    word_pattern = f"(?<![a-z])({pattern})(_?set)?(?![a-z])"
    return exact or [name for name in names if re.search(word_pattern, words[name])]


def _create_layout_error(names: Iterable[str]) -> ValueError:
    return ValueError(
        f"it is unclear which of {escape_control_characters(', '.join(names))} hold the training "
        "and the test images; name one directory train and one test"
    )


def _group_by_subdirectory(directory: Path, files: list[Path]) -> FileGroups:
    groups: FileGroups = {}
    depth = len(directory.parts)
    for path in files:
        if len(path.parts) > depth + 1:
            groups.setdefault(path.parts[depth], []).append(path)
    return groups


def _group_by_class(directory: Path, files: list[Path]) -> FileGroups:
    classes: FileGroups = {}
    for name, group in _group_by_subdirectory(directory, files).items():
        classes.setdefault(normalize("NFC", name), []).extend(group)
    if not classes:
        raise ValueError(f"{directory} needs one subdirectory of images per class, and has none")
    return classes


def _read_pixels(
    paths: list[Path], size: Size | None, channels: int, bit_depth: int | None
) -> np.ndarray:
    """Return the first frame of each file, as uint8 with shape (files, height, width, channels)."""
    errors: dict[Path, UnreadableImageError] = {}
    sixteen_bit_paths: list[Path] = []

    def read_file(path: Path, depth: int | None = bit_depth) -> np.ndarray | None:
        try:
            frame = next(read_frames(path, depth))
        except UnreadableImageError as error:
            errors[path] = UnreadableImageError(path, error.reason)  # The traceback holds pixels.
            # The error is withdrawn below if most 16-bit files beside it use the full range.
            is_ambiguous = isinstance(error.__cause__, AmbiguousBitDepthError)
            return read_file(path, 16) if is_ambiguous else None
        if frame.bit_depth == 16:
            sixteen_bit_paths.append(path)
        return convert_to_pixels(frame.image, size, channels)

    pixels: np.ndarray = np.empty(0, np.uint8)
    first_path = None
    with ThreadPoolExecutor(READER_THREADS) as pool:
        for index, image in enumerate(pool.map(read_file, paths, buffersize=2 * READER_THREADS)):
            if image is None:
                continue
            if first_path is None:
                check_memory(len(paths) * image.size)
                pixels, first_path = np.empty((len(paths), *image.shape), np.uint8), paths[index]
            if image.shape != pixels.shape[1:]:
                raise ValueError(
                    f"{str(first_path)!r} is {pixels.shape[1]}×{pixels.shape[2]}, but "
                    f"{str(paths[index])!r} is {image.shape[0]}×{image.shape[1]}; set image_size"
                )
            pixels[index] = image

    ambiguous = [path for path in sixteen_bit_paths if path in errors]
    ambiguous_counts = Counter(path.parent for path in ambiguous)
    total_counts = Counter(path.parent for path in sixteen_bit_paths)
    for path in ambiguous:
        if 2 * ambiguous_counts[path.parent] < total_counts[path.parent]:
            del errors[path]
    if messages := [str(errors[path]) for path in paths if path in errors]:
        heading = f"{len(messages)} of its {len(paths)} images cannot be read:"
        ellipsis = ["…"] if len(messages) > MAX_REPORTED_ERRORS else []
        raise ValueError("\n  ".join([heading, *messages[:MAX_REPORTED_ERRORS], *ellipsis]))
    return pixels
