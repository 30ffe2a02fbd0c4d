"""Write the bundled assets: `python -m scripts.bundle [networks] [robust] [detectors]`.

The networks come from the caches of `mhui run pretrained` and `mhui run robust`, or are trained.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save
from torch import nn

from mhui_core.data.images import Images, shuffle_stratified
from mhui_core.models.builders import load_pretrained
from mhui_core.registry import ASSETS_DIRECTORY, SAMPLE_DATASET
from mhui_detector import Detector
from mhui_detector.robust_head import BUNDLED_WEIGHTS
from mhui_detector.serialization import METHOD_PREFIX, read_detector, write_detector
from mhui_study.config.loading import read_parameters
from mhui_study.config.parameters import MAX_PRETRAINED_CALIBRATION_IMAGES
from mhui_study.config.project import find_parameter_file, find_project_directory
from mhui_study.experiments.context import JobContext
from mhui_study.experiments.datasets import Splits
from mhui_study.experiments.study import prepare_study
from mhui_study.experiments.training import load_or_train_backbone, load_or_train_heads
from mhui_study.storage import provenance
from mhui_study.storage.records import write_table
from mhui_study.storage.runs import get_scratch_directory

PARTS = ("networks", "robust", "detectors")
TRAINING_IMAGES = 4000
DETECTOR_IMAGES = 5000


def bundle_network(context: JobContext, model: nn.Module, path: Path) -> None:
    """Write `model` to `path` in float16, and beside it the training history of `context`'s job."""
    weights = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
    half_weights = {name: w.half() if w.is_floating_point() else w for name, w in weights.items()}
    path.write_bytes(save(half_weights))
    history = load_or_train_backbone(context)[1]
    write_table(path.with_name(f"{path.stem}-history.csv"), history.round(4))


def bundle_detector(context: JobContext) -> None:
    """Fit and write the detector of `context`'s bundled network, without the robust network."""
    name, data = context.job.backbone, context.data
    classifier = load_pretrained(name).to(context.device)
    detector = Detector(classifier, method="robust", bundled_network=True)
    # Neither the classifier nor the robust network was trained on these.
    calibration = data.calibration[:MAX_PRETRAINED_CALIBRATION_IMAGES]
    detector.fit(data.train[:DETECTOR_IMAGES], calibration, evaluate=False)
    detector.save(directory := ASSETS_DIRECTORY / f"{name}-detector")
    metadata, tensors = read_detector(directory)
    shared_prefix = f"{METHOD_PREFIX}robust_network."
    own_tensors = {key: t for key, t in tensors.items() if not key.startswith(shared_prefix)}
    write_detector(directory, metadata, own_tensors)


def bundle_sample(data: Splits) -> None:
    """Write a sample of `data`, ordered so that a study holds out only calibration images."""
    parts = data.calibration[:MAX_PRETRAINED_CALIBRATION_IMAGES], data.train[:TRAINING_IMAGES]
    pixels, labels = torch.cat([p.pixels for p in parts]), torch.cat([p.labels for p in parts])
    order = shuffle_stratified(Images(torch.arange(len(labels)), labels)).pixels
    arranged = torch.empty_like(pixels)
    for label in labels.unique():
        arranged[order[labels[order] == label]] = pixels[labels == label]
    np.savez_compressed(
        ASSETS_DIRECTORY / f"{SAMPLE_DATASET}.npz",
        x_train=arranged,
        y_train=labels,
        x_test=data.test.pixels,
        y_test=data.test.labels,
        classes=data.classes,
    )


def open_jobs(params: str) -> list[JobContext]:
    """Return the jobs of the parameter file `params`."""
    project_directory = find_project_directory()
    study = prepare_study(
        read_parameters(find_parameter_file(params, project_directory)),
        project_directory,
        project_directory / "results",
    )
    provenance.configure_torch(study.thread_count)
    return [JobContext(study, job, get_scratch_directory(study)) for job in study.parameters.jobs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=PARTS, help="default: all")
    parts, contexts = parser.parse_args().parts or PARTS, open_jobs("pretrained")
    if "networks" in parts:
        for context in contexts:
            path = ASSETS_DIRECTORY / f"{context.job.backbone}.safetensors"
            bundle_network(context, load_or_train_heads(context)[0], path)
        bundle_sample(contexts[0].data)
    if "robust" in parts:
        (context,) = open_jobs("robust")
        bundle_network(context, load_or_train_backbone(context)[0].backbone, BUNDLED_WEIGHTS)
    if "detectors" in parts:
        for context in contexts:
            bundle_detector(context)


if __name__ == "__main__":
    main()
