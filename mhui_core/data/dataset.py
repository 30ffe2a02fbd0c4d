"""A data set: training images, test images and class names."""

import re
from collections.abc import Set
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import numpy as np

from mhui_core.data.images import Images
from mhui_core.utils.files import write_atomically

UNLABELLED_PATTERN = r"|nan|-\d+(\.0+)?"

SplitsAndClasses = tuple[list[Images], tuple[str, ...]]
"""What a reader returns: [train, test] or [all images], and the class names."""


@dataclass(frozen=True, repr=False)
class Dataset:
    """Training and test images, whose labels index `classes`."""

    train: Images
    test: Images
    classes: tuple[str, ...]

    def __repr__(self) -> str:
        height, width = self.train.pixels.shape[1:3]
        return (
            f"Dataset of {len(self.train):,} training and {len(self.test):,} test images, "
            f"{height}×{width}, in {len(self.classes)} classes"
        )

    @cached_property
    def checksum(self) -> str:
        """The hexadecimal SHA-256 digest of the class names, pixels and labels."""
        digest = sha256(repr(self.classes).encode())
        for tensor in (self.train.pixels, self.train.labels, self.test.pixels, self.test.labels):
            digest.update(repr(tuple(tensor.shape)).encode())
            digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()

    def save(self, path: str | Path) -> None:
        """Write an `.npz` file at `path`, which `load_dataset` reads faster than image files."""
        if Path(path).suffix != ".npz":
            raise ValueError(f"path must end in .npz, not {path}")
        arrays = {"classes": np.array(self.classes)}
        for name, split in {"train": self.train, "test": self.test}.items():
            arrays |= {f"x_{name}": split.pixels.numpy(), f"y_{name}": split.labels.numpy()}
        with write_atomically(Path(path).expanduser()) as temporary_path:
            np.savez(temporary_path, allow_pickle=False, **arrays)


def check_class_names(train: Set[str], test: Set[str], remedy: str) -> None:
    """Raise ValueError if the class names of the `train` and `test` splits look like a mistake.

    That is a marker of unlabelled images, or a test-only class that may be a training class under
    another name. `remedy` tells the user how to confirm a test-only class.
    """
    markers = {name for name in train | test if re.fullmatch(UNLABELLED_PATTERN, name.lower())}
    if markers and not train == test == {"-1", "1"}:  # A convention of binary classification.
        raise ValueError(
            f"the label {min(markers)!r} marks unlabelled images, not a class; remove those images"
        )
    if not {*map(str.casefold, train)} & {*map(str.casefold, test)}:
        raise ValueError("the training and test splits have no class in common")
    names = {name.casefold(): name for name in train if not name.isdecimal()}
    for name in sorted(test - train):
        similar = [names[key] for key in get_close_matches(name.casefold(), names, cutoff=0.8)]
        if candidates := similar or sorted(train - test):
            raise ValueError(
                f"the test class {name!r} has no training images; is it {candidates[0]!r}? Use "
                f"one name in both splits, or, if it is a separate class, {remedy}"
            )
