"""Read the official CIFAR and SVHN files in place, without extracting them."""

import pickle
import tarfile
import zlib
from hashlib import md5
from pathlib import Path
from typing import Any

import numpy as np
import torch
lazy from scipy.io import loadmat, matlab
lazy from torchvision import datasets

from mhui_core.data.arrays import parse_labels, parse_pixels
from mhui_core.data.dataset import Dataset
from mhui_core.data.images import Images
from mhui_core.registry import OFFICIAL_FILENAMES

# The directory that each archive extracts to, and files that identify it.
EXTRACTED_FILES = {
    "cifar10": ("cifar-10-batches-py", ["data_batch_1"]),
    "cifar100": ("cifar-100-python", ["meta", "train"]),
}


def find_official_files(name: str, path: Path) -> Path | None:
    """Return the archive or directory of the data set `name`, if `path` is or contains it."""
    filenames = OFFICIAL_FILENAMES[name]
    if name == "svhn":
        directory = path.parent if path.name in filenames else path
        return directory if any((directory / file).is_file() for file in filenames) else None
    stem = filenames[0].removesuffix(".tar.gz")
    if path.is_file():
        is_archive = path.name.startswith(stem) and path.suffix in (".gz", ".tar", ".tgz")
        return path if is_archive else None
    for archive in (path / f"{stem}.tar.gz", path / f"{stem}.tar"):  # Some browsers decompress.
        if archive.is_file():
            return archive
    directory_name, members = EXTRACTED_FILES[name]
    for directory in (path / directory_name, path):
        if all((directory / member).is_file() for member in members):
            return directory
    return None


def read_official(name: str, path: Path) -> Dataset:
    """Read the data set `name` from the `path` that `find_official_files` returned."""
    if name == "svhn":
        train, test = (_read_svhn_file(path / file) for file in OFFICIAL_FILENAMES[name])
        return Dataset(train, test, tuple("0123456789"))
    cifar = getattr(datasets, name.upper())
    meta_filename = cifar.meta["filename"]
    checksums = dict([*cifar.train_list, *cifar.test_list, (meta_filename, cifar.meta["md5"])])
    pickles = _load_verified_pickles(path, checksums)
    train, test = (
        _concatenate_cifar_batches([pickles[file] for file, _ in split])
        for split in (cifar.train_list, cifar.test_list)
    )
    return Dataset(train, test, tuple(pickles[meta_filename][cifar.meta["key"]]))


def _load_verified_pickles(path: Path, checksums: dict[str, str]) -> dict[str, Any]:
    """Unpickling can run arbitrary code, so every file must have its published MD5 digest."""
    contents = _read_members(path, set(checksums))
    for file, checksum in checksums.items():
        if file not in contents:
            raise ValueError(f"{path} lacks {file}")
        if md5(contents[file], usedforsecurity=False).hexdigest() != checksum:
            raise ValueError(
                f"{file} in {path} differs from the official file, and no other pickle is loaded"
            )
    return {file: pickle.loads(contents[file], encoding="latin1") for file in checksums}


def _read_members(path: Path, filenames: set[str]) -> dict[str, bytes]:
    if path.is_dir():
        return {file: (path / file).read_bytes() for file in filenames if (path / file).is_file()}
    try:
        with tarfile.open(path) as archive:
            return {
                file: stream.read()
                for member in archive
                if (file := member.name.rpartition("/")[2]) in filenames
                and member.isfile()
                and (stream := archive.extractfile(member))
            }
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or corrupt") from error


def _concatenate_cifar_batches(batches: list[dict[str, Any]]) -> Images:
    pixels = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
    labels = [label for batch in batches for label in batch.get("labels") or batch["fine_labels"]]
    return Images(torch.from_numpy(parse_pixels(pixels, "data")), torch.tensor(labels))


def _read_svhn_file(path: Path) -> Images:
    if not path.is_file():
        raise ValueError(f"{path} is missing")
    try:
        with path.open("rb") as file:
            arrays = loadmat(file, variable_names=("X", "y"))
        pixels = parse_pixels(arrays["X"].transpose(3, 0, 1, 2), "X")
        labels = parse_labels(arrays["y"], "y")
    except (matlab.MatReadError, OSError, ValueError, LookupError, TypeError, zlib.error) as error:
        raise ValueError(f"{path} is truncated or corrupt") from error
    if len(labels) != len(pixels) or not 0 <= labels.min() <= labels.max() <= 10:
        raise ValueError(f"{path} does not hold one digit per image")
    return Images(torch.from_numpy(pixels), torch.from_numpy(labels % 10))  # SVHN labels 0 as 10.
