"""Check parameters against their data and backbones, before any job starts."""

from functools import partial
from pathlib import Path

import torch

from mhui_core.registry import PRETRAINED
from mhui_study.config.parameters import Parameters
from mhui_study.config.project import format_relative_path
from mhui_study.config.values import is_bare_word
from mhui_study.experiments.context import JobContext
from mhui_study.experiments.datasets import summarize_dataset
from mhui_study.storage.runs import Study, get_scratch_directory


def prepare_study(
    parameters: Parameters, project_directory: Path, results_directory: Path, *, fresh: bool = False
) -> Study:
    """Load the data of `parameters`, and raise `ValueError` if a job cannot work with it.

    Relative paths start at `project_directory`. Nothing is written to `results_directory`.
    """
    labels = dict.fromkeys(job.dataset for job in parameters.jobs)
    data = {label: summarize_dataset(label, parameters, project_directory) for label in labels}
    if parameters.evaluation_split == "calibration":
        for summary in data.values():
            count = summary["calibration_images"]
            summary["test_images"] = min(count, parameters.test_images or count)
    study = Study(
        _make_paths_relative(parameters, project_directory),
        project_directory,
        results_directory,
        data,
        parameters.threads or torch.get_num_threads(),
        fresh=fresh,
    )
    _validate_backbones(study)
    return study


def _validate_backbones(study: Study) -> None:
    """Try each backbone with each data set and method; the bundled architectures always work."""
    jobs = {job._replace(seed=0) for job in study.parameters.jobs if job.backbone not in PRETRAINED}
    for job in sorted(jobs):
        spec = JobContext(study, job, get_scratch_directory(study)).backbone_spec
        if job.backbone in study.parameters.head_combinations and spec.taps:
            try:
                study.parameters.list_head_combinations(job.backbone, spec)
            except ValueError as error:
                raise ValueError(f"head_combinations.{job.backbone}: {error}") from None


def _make_paths_relative(parameters: Parameters, project_directory: Path) -> Parameters:
    """Keep the user's home directory out of the manifest."""
    convert = partial(_make_source_relative, project_directory=project_directory)
    return parameters.model_copy(
        update={
            "plugins": tuple(map(convert, parameters.plugins)),
            "datasets": tuple(map(convert, parameters.datasets)),
            "ood_datasets": {key: convert(path) for key, path in parameters.ood_datasets.items()},
        }
    )


def _make_source_relative(source: str, project_directory: Path) -> str:
    if not Path(source).is_absolute():
        return source
    path = format_relative_path(Path(source), project_directory.resolve())
    return f"./{path}" if is_bare_word(path) else path  # A directory may be called cifar10.
