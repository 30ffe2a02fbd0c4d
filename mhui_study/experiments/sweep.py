"""Cache the sweep that notebook 2 defines: every head's logits, clean and under each attack."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mhui_core.data.images import Images
from mhui_core.registry import ATTACKS
from mhui_core.utils.files import write_atomically
from mhui_core.utils.hardware import get_inference_batch_size
from mhui_core.utils.progress import create_progress_bar
from mhui_study.config.grid import Condition, select_table_conditions
from mhui_study.experiments.context import JobContext, compute_bundled_checksums
from mhui_study.experiments.training import (
    TRAINING_CODE,
    compute_backbone_key,
    compute_heads_key,
    describe_definitions,
    load_or_train_model,
)

SWEEP_CODE = (*TRAINING_CODE, "mhui_core.sweep", "mhui_study.experiments.sweep")
MAX_CALIBRATION_SWEEP_IMAGES = 500


@dataclass(frozen=True, repr=False)
class SweepLogits:
    """A sweep's result. Indexing by a condition gives its logits, (images, heads, classes)."""

    logits: np.ndarray
    """(images, 1 + conditions, heads, classes), clean first; usually memory-mapped."""
    labels: Tensor
    conditions: Sequence[Condition]

    def __repr__(self) -> str:
        return "Logits: {} images × {} conditions × {} heads × {} classes".format(
            *self.logits.shape
        )

    def __getitem__(self, condition: Condition) -> Tensor:
        return torch.tensor(self.logits[:, 1 + self.conditions.index(condition)])

    @property
    def clean(self) -> Tensor:
        """The logits of the clean images, (images, heads, classes)."""
        return torch.tensor(self.logits[:, 0])

    @property
    def heads(self) -> tuple[int, ...]:
        """The indices of all heads, from 1."""
        return tuple(range(1, self.logits.shape[2] + 1))

    @property
    def swept_conditions(self) -> list[Condition]:
        """The conditions of the swept attack, without the controls."""
        return [item for item in self.conditions if item.attack == self.conditions[0].attack]

    @property
    def table_conditions(self) -> list[Condition]:
        """The entries of `swept_conditions` that the tables show."""
        return select_table_conditions(self.swept_conditions)


def load_or_run_sweep(
    context: JobContext,
    attack: Callable[..., Tensor] | None = None,
    run_sweep: Callable[..., Iterable[Tensor]] | None = None,
) -> SweepLogits:
    """Return the logits of the job's evaluation images under `attack` and the controls.

    `run_sweep(context, model, batches, plan)` computes them unless they are cached. Both
    functions default to those in the saved notebook 2.
    """
    context.definitions.update(attack=attack, run_sweep=run_sweep)
    return _load_or_run(context, "sweep", lambda: context.data.test, _list_conditions(context))


def load_or_run_calibration_sweep(context: JobContext) -> SweepLogits:
    """Return a short sweep of the job's calibration images, for choices between outputs."""
    attack_name = context.definitions.attack_name
    return _load_or_run(
        context,
        "calibration",
        lambda: context.data.calibration[:MAX_CALIBRATION_SWEEP_IMAGES],
        [item._replace(attack=attack_name) for item in context.parameters.table_conditions],
    )


def compute_stage_keys(context: JobContext) -> dict[str, str]:
    """Return the cache keys of the job's stages in order; each depends on the previous one."""
    keys = {"backbone": compute_backbone_key(context)}
    if context.method.has_heads:
        keys["heads"] = compute_heads_key(context)
    return keys | {"sweep": _compute_sweep_key(context, "sweep", _list_conditions(context))}


def _list_conditions(context: JobContext) -> list[Condition]:
    return context.parameters.list_conditions(context.job, context.definitions.attack_name)


def _create_plan(context: JobContext, conditions: Sequence[Condition]) -> list[tuple[Any, Any]]:
    """Return (attack, its ε in pixel units) for each attack; the first is the notebook's."""
    return [
        (
            ATTACKS[name].load() if index else context.definitions["attack"],
            [condition.epsilon for condition in group],
        )
        for index, (name, group) in enumerate(groupby(conditions, lambda item: item.attack))
    ]


def _compute_model_key(context: JobContext) -> str:
    return (compute_heads_key if context.method.has_heads else compute_backbone_key)(context)


def _compute_sweep_key(context: JobContext, stage: str, conditions: Sequence[Condition]) -> str:
    (_, epsilons), *controls = _create_plan(context, conditions)
    return context.compute_key(
        stage,
        SWEEP_CODE,
        definitions=describe_definitions(context, "run_sweep"),
        upstream=_compute_model_key(context),
        plan=[context.definitions.get_digest("attack"), epsilons, controls],
        images=[context.parameters.evaluation_split, context.study.describe_data(context.job)],
        reduced_precision=context.parameters.reduced_precision,
        transfer_weights=compute_bundled_checksums(),
    )


def _load_or_run(
    context: JobContext,
    stage: str,
    get_images: Callable[[], Images],
    conditions: Sequence[Condition],
) -> SweepLogits:
    def iterate_logits(images: Images) -> Iterator[Tensor]:
        model, plan = load_or_train_model(context), _create_plan(context, conditions)
        batches = images.iterate_batches(get_inference_batch_size(context.device), context.device)
        with create_progress_bar("Sweep", len(images), unit="image") as progress:
            for logits in context.definitions["run_sweep"](context, model, batches, plan):
                yield logits
                progress.update(len(logits))

    def build(directory: Path) -> None:
        images = get_images()
        _write_rows(directory / "logits.npy", iterate_logits(images), len(images))
        _write_rows(directory / "labels.npy", [images.labels], len(images))

    key = _compute_sweep_key(context, stage, conditions)
    with context.open_cache_entry(key, build, _compute_model_key(context)) as directory:
        logits = np.load(directory / "logits.npy", mmap_mode="r")
        return SweepLogits(logits, torch.from_numpy(np.load(directory / "labels.npy")), conditions)


def _write_rows(path: Path, batches: Iterable[Tensor], row_count: int) -> None:
    """Append `batches` to an `.npy` file. With a memory map, a full disk would be a crash."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        for batch in (tensor.contiguous().numpy() for tensor in batches):
            if file.tell() == 0:
                header = np.lib.format.header_data_from_array_1_0(batch)
                header["shape"] = (row_count, *batch.shape[1:])
                np.lib.format.write_array_header_1_0(file, header)
            file.write(batch.tobytes())
