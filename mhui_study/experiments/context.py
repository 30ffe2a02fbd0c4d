"""One job of one run, as its notebooks see it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from time import perf_counter
from typing import Any

import pandas as pd
import torch
from safetensors.torch import load, save
from torch import Tensor

from mhui_core.models.builders import validate_backbone
from mhui_core.registry import ASSETS_DIRECTORY, METHODS, PRETRAINED, BackboneSpec, MethodSpec
from mhui_core.utils.files import write_atomically
from mhui_study.config.grid import Job
from mhui_study.config.parameters import EXECUTION_KEYS
from mhui_study.config.project import get_notebook_path
from mhui_study.experiments.datasets import Splits, load_source, split_dataset
from mhui_study.experiments.definitions import Definitions, read_code_cells
from mhui_study.storage.keys import compute_cache_key, compute_source_digest
from mhui_study.storage.provenance import collect_provenance, resolve_device
from mhui_study.storage.records import compute_checksum, read_record, write_record, write_table
from mhui_study.storage.runs import Study, get_job_directory


class JobContext:
    """The parameters, data and cache of `job` in `study`, which saves to `run_directory`."""

    def __init__(self, study: Study, job: Job, run_directory: Path) -> None:
        self.study = study
        self.parameters = study.parameters
        self.job = job
        self.run_directory = run_directory
        self.definitions = Definitions(study)
        self._cache_records: dict[str, dict[str, Any]] = {}

    def __repr__(self) -> str:
        return f"Job {self.job} of {self.parameters.name}/{self.run_directory.name}"

    @property
    def method(self) -> MethodSpec:
        """The registry entry of the job's method."""
        return METHODS[self.job.method]

    @property
    def device(self) -> torch.device:
        """The device that the job computes on."""
        return resolve_device(self.parameters.device)

    @cached_property
    def data(self) -> Splits:
        """The job's images. With `evaluation_split: calibration`, `test` has calibration images."""
        source = self.parameters.get_dataset_source(self.job.dataset)
        dataset = load_source(source, self.study.project_directory, self.parameters.image_size)
        if dataset.checksum != self.study.data[self.job.dataset]["checksum"]:
            raise ValueError(f"{source} has changed since the run began")
        splits = split_dataset(dataset, self.parameters)
        if self.parameters.evaluation_split == "calibration":
            return replace(splits, test=splits.calibration[: self.parameters.test_images])
        return splits

    @property
    def image_size(self) -> tuple[int, int]:
        """The height and width of the job's images."""
        _, height, width, _ = self.data.train.pixels.shape
        return height, width

    @cached_property
    def backbone_spec(self) -> BackboneSpec:
        """The registry entry of the job's backbone, with automatic taps filled in."""
        return validate_backbone(
            self.job.backbone,
            len(self.data.classes),
            image_size=self.image_size,
            width=self.parameters.width,
            stem_stride=self.parameters.get_stem_stride(self.job.backbone),
            methods=[self.job.method],
            method_options=self.parameters.method_options,
        )

    def compute_key(self, stage: str, code: Iterable[str], **inputs: Any) -> str:
        """Return the cache key of `stage`, which runs the modules or packages `code` on `inputs`.

        The job's seed, the data's checksum and the execution settings are added. See
        `compute_digest` for the types of `inputs`.
        """
        checksum = self.study.data[self.job.dataset]["checksum"]
        execution = self.parameters.model_dump(include=EXECUTION_KEYS)
        common_inputs = [self.job.seed, checksum, sorted(execution.items())]
        return compute_cache_key(
            stage, code, self.study.plugin_files, common_inputs=common_inputs, **inputs
        )

    def compute_job_key(self) -> str:
        """Return the key of the job's tables, which covers everything that its notebooks run."""
        notebooks = self.parameters.list_notebooks(self.job)
        names = set(self.parameters.notebook_definitions)
        if not self.parameters.trains_backbone(self.job):
            names -= {"train_model"}
        if not self.method.has_heads:
            names -= {"build_heads", "train_heads"}
        return self.compute_key(
            "job",
            self.parameters.code_modules,
            job=self.job,
            parameters=self.parameters.describe_job(self.job),
            data=self.study.describe_data(self.job),
            bundled_weights=compute_bundled_checksums(),
            plugins=sorted(map(compute_source_digest, self.study.plugin_files.values())),
            cells=[
                read_code_cells(get_notebook_path(self.study.project_directory, name))
                for name in notebooks
            ],
            definitions=list(map(self.definitions.get_digest, sorted(names))),
        )

    @contextmanager
    def open_cache_entry(
        self, key: str, build: Callable[[Path], None], upstream_key: str | None = None
    ) -> Iterator[Path]:
        """Yield the directory of the entry `key`; see `Cache.open_entry` for the arguments."""

        def build_with_provenance(directory: Path) -> dict[str, Any]:
            start = perf_counter()
            build(directory)
            return {"seconds": round(perf_counter() - start, 1), **self._collect_provenance()}

        with self.study.cache.open_entry(key, build_with_provenance, upstream_key) as directory:
            self._cache_records[key] = self.study.cache.read_record(key) or {}
            yield directory

    def load_or_compute(
        self, key: str, compute: Callable[[], Tensor], upstream_key: str | None = None
    ) -> Tensor:
        """Return the CPU tensor of the entry `key`, from the cache or from `compute()`."""

        def build(directory: Path) -> None:
            write_tensors(directory / "values.safetensors", {"values": compute()})

        with self.open_cache_entry(key, build, upstream_key) as directory:
            return load((directory / "values.safetensors").read_bytes())["values"]

    def add_job_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with the columns `dataset` and `backbone`, which plots expect."""
        return table.assign(dataset=self.job.dataset, backbone=self.job.backbone)

    def save(self, notebook: str, **tables: pd.DataFrame) -> None:
        """Write each of `tables` as CSV, and then the record that marks `notebook` as finished."""
        directory = get_job_directory(self.run_directory, self.job)
        checksums = {}
        for name, table in tables.items():
            write_table(path := directory / f"{name}.csv", table)
            checksums[path.name] = compute_checksum(path)
        key, notebooks = self.compute_job_key(), self.parameters.list_notebooks(self.job)
        stages, computed_stages = self._summarize_stages()
        for name in notebooks[: notebooks.index(notebook)]:
            path = directory / f"{name}.json"
            if path.exists() and (previous := read_record(path))["key"] == key:
                stages = previous["computed_from"] | stages
                computed_stages |= set(previous["computed_from"]) - set(previous["cached"])
        record = {
            "key": key,
            "notebooks": notebooks,
            "tables": checksums,
            **self._collect_provenance(),
            **self.definitions.describe(),
            "computed_from": stages,
            "cached": [stage for stage in stages if stage not in computed_stages],
        }
        write_record(directory / f"{notebook}.json", record)

    def _summarize_stages(self) -> tuple[dict[str, dict[str, Any]], set[str]]:
        """Return each used stage's provenance with its total seconds, and those of this run."""
        stages: dict[str, dict[str, Any]] = {}
        computed_stages = set()
        for key, record in self._cache_records.items():
            stage = key.rpartition("-")[0]
            seconds = stages.get(stage, {}).get("seconds", 0) + record["provenance"]["seconds"]
            stages[stage] = record["provenance"] | {"seconds": round(seconds, 1)}
            if record["run_id"] == self.study.run_id:
                computed_stages.add(stage)
        return stages, computed_stages

    def _collect_provenance(self) -> dict[str, Any]:
        return collect_provenance(self.parameters.device, torch.get_num_threads())


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Write `tensors`, which may share memory, to the safetensors file `path`."""
    copies = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(copies))


def compute_bundled_checksums() -> dict[str, str]:
    """Return the checksum of each bundled network's weights, by backbone name."""
    return {name: compute_checksum(ASSETS_DIRECTORY / f"{name}.safetensors") for name in PRETRAINED}
