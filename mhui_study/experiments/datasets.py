"""Load, validate and split the data sets of a study."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mhui_core.data.dataset import Dataset
from mhui_core.data.images import (
    MAX_OVERLAP_FRACTION,
    Images,
    hash_images,
    shuffle_stratified,
    split_holdout,
)
from mhui_core.data.loading import load_dataset
from mhui_core.registry import METHODS, SAMPLE_DATASET
from mhui_study.config.parameters import Parameters
from mhui_study.config.values import DATASET_NAMES, MAX_SIDE, SYNTHETIC


@dataclass(frozen=True)
class Splits:
    """The training, calibration and test images of a job."""

    train: Images
    calibration: Images
    test: Images
    classes: tuple[str, ...]
    flip: bool
    """Whether augmentation may flip images horizontally."""


def load_source(
    source: str, project_directory: Path, image_size: tuple[int, int] | None = None
) -> Dataset:
    """Load `source`, a name or a path relative to `project_directory`, at (height, width)."""
    path = source if source in DATASET_NAMES else project_directory / Path(source).expanduser()
    return load_dataset(path, image_size=image_size)


def split_dataset(dataset: Dataset, parameters: Parameters) -> Splits:
    """Hold out the calibration images of `dataset`, and apply the size limits in `parameters`."""
    train, calibration = split_holdout(
        dataset.train, parameters.get_calibration_count(len(dataset.train))
    )
    has_digit_classes = all(name.isdigit() for name in dataset.classes)
    return Splits(
        train=train[: parameters.train_images],
        calibration=calibration,
        test=shuffle_stratified(dataset.test)[: parameters.test_images],
        classes=dataset.classes,
        flip=not has_digit_classes if parameters.flip is None else parameters.flip,
    )


def summarize_dataset(
    label: str, parameters: Parameters, project_directory: Path
) -> dict[str, Any]:
    """Return the checksums and split sizes of the data set `label`, for the manifest.

    Raises ValueError if the data is incompatible with `parameters`.
    """
    dataset = load_source(
        parameters.get_dataset_source(label), project_directory, parameters.image_size
    )
    if errors := list(_find_incompatibilities(dataset, parameters)):
        heading = f"these parameters do not fit {label} (`mhui run own` starts from some that do):"
        raise ValueError("\n  ".join([heading, *errors]))
    splits = split_dataset(dataset, parameters)
    summary: dict[str, Any] = {
        "checksum": dataset.checksum,
        "classes": len(dataset.classes),
        "train_images": len(splits.train),
        "calibration_images": len(splits.calibration),
        "test_images": len(splits.test),
    }
    methods = {job.method for job in parameters.jobs if job.dataset == label}
    if any(name in METHODS and METHODS[name].uses_ood for name in methods):
        source = parameters.ood_datasets[label]
        summary["ood_checksum"] = SYNTHETIC
        if source != SYNTHETIC:
            ood_dataset = load_source(source, project_directory, parameters.image_size)
            _check_out_of_distribution(ood_dataset, source, dataset, label)
            summary["ood_checksum"] = ood_dataset.checksum
    return summary


def _find_incompatibilities(dataset: Dataset, parameters: Parameters) -> Iterator[str]:
    count, height, width, _ = dataset.train.pixels.shape
    if max(height, width) > MAX_SIDE:
        yield f"image_size: a study takes sides up to {MAX_SIDE}, not {height}×{width}; set it"
    if (calibration_count := parameters.get_calibration_count(count)) > count - 2:
        yield f"calibration_images is {calibration_count}, but the data has {count} training images"
    if parameters.pretrained and dataset.classes != load_dataset(SAMPLE_DATASET).classes:
        yield "pretrained: the bundled networks know CIFAR-10's classes only; set it to false"
    elif parameters.pretrained and (height, width) != (32, 32):
        yield f"image_size: the bundled networks take 32×32, not {height}×{width}; set it to 32"


def _check_out_of_distribution(
    ood_dataset: Dataset, source: str, dataset: Dataset, label: str
) -> None:
    if ood_dataset.train.pixels.shape[1:] != dataset.train.pixels.shape[1:]:
        raise ValueError(
            f"ood_datasets: {source} has another image size than {label}; set image_size"
        )
    hashes, ood_hashes = (
        {*hash_images(data.train), *hash_images(data.test)} for data in (dataset, ood_dataset)
    )
    overlap_count = len(hashes & ood_hashes)
    if overlap_count > MAX_OVERLAP_FRACTION * min(len(hashes), len(ood_hashes)):
        raise ValueError(
            f"ood_datasets: {source} shares images with {label} ({overlap_count} of them), "
            "so it is not out of distribution"
        )
