"""Cache the two training stages that notebook 1 defines: the backbone, and the heads."""

from collections.abc import Callable
from pathlib import Path

import pandas as pd
from safetensors.torch import load
from torch import nn

from mhui_core.data.images import Images
from mhui_core.data.synthetic import generate_synthetic_images
from mhui_core.methods.base import Method
from mhui_core.models.multihead import MultiHead
from mhui_core.registry import ASSETS_DIRECTORY, BACKBONES
from mhui_study.config.values import SYNTHETIC
from mhui_study.experiments.context import JobContext, compute_bundled_checksums, write_tensors
from mhui_study.experiments.datasets import load_source
from mhui_study.storage.cache import CHECKPOINT_FILENAME
from mhui_study.storage.records import write_table

TRAINING_CODE = (
    "mhui_core.attacks",
    "mhui_core.data",
    "mhui_core.methods",
    "mhui_core.models",
    "mhui_core.training",
    "mhui_core.utils",
    "mhui_study.experiments.datasets",
    "mhui_study.experiments.training",
)

type TrainFunction[Model] = Callable[[JobContext, Model, Path], pd.DataFrame]


def load_ood_images(context: JobContext) -> Images | None:
    """Return the out-of-domain training images of the job, or None if its method uses none."""
    if not context.method.uses_ood:
        return None
    source = context.parameters.ood_datasets[context.job.dataset]
    if source == SYNTHETIC:
        return generate_synthetic_images(context.data.train)
    return load_source(source, context.study.project_directory, context.parameters.image_size).train


def load_or_train_backbone(
    context: JobContext,
    build_model: Callable[[JobContext], Method] | None = None,
    train_model: TrainFunction[Method] | None = None,
) -> tuple[Method, pd.DataFrame]:
    """Return the job's trained classifier in evaluation mode, and one row per epoch.

    `build_model(context)` creates it, and `train_model(context, model, checkpoint)` trains it
    unless the cache has its weights. Both default to those in the saved notebook 1.
    """
    definitions = context.definitions
    definitions.update(build_model=build_model, train_model=train_model)
    model = definitions["build_model"](context).to(context.device)
    if not context.parameters.trains_backbone(context.job):
        return model.eval(), pd.read_csv(ASSETS_DIRECTORY / f"{context.job.backbone}-history.csv")
    history = _load_or_train(
        context,
        lambda: model,
        lambda checkpoint: definitions["train_model"](context, model, checkpoint),
        compute_backbone_key(context),
    )
    return model.eval(), history


def load_or_train_heads(
    context: JobContext,
    build_heads: Callable[[JobContext, nn.Module], MultiHead] | None = None,
    train_heads: TrainFunction[MultiHead] | None = None,
) -> tuple[MultiHead, pd.DataFrame]:
    """Return the job's backbone with trained heads in evaluation mode, and one row per epoch.

    `build_heads(context, backbone)` attaches them, and `train_heads(context, model, checkpoint)`
    trains them unless the cache has their weights. Both default to those in the saved notebook 1.
    """
    definitions = context.definitions
    definitions.update(build_heads=build_heads, train_heads=train_heads)
    classifier, _ = load_or_train_backbone(context)
    model = definitions["build_heads"](context, classifier.backbone)
    history = _load_or_train(
        context,
        lambda: model.heads,
        lambda checkpoint: definitions["train_heads"](context, model, checkpoint),
        compute_heads_key(context),
        compute_backbone_key(context),
    )
    return model.eval(), history


def load_or_train_model(context: JobContext) -> nn.Module:
    """Return the model that the job evaluates: with heads if its method has them."""
    if context.method.has_heads:
        return load_or_train_heads(context)[0]
    return load_or_train_backbone(context)[0]


def compute_backbone_key(context: JobContext) -> str:
    """Return the cache key of the job's trained classifier."""
    parameters, job = context.parameters, context.job
    names = ["build_model", *["train_model"] * parameters.trains_backbone(job)]
    return context.compute_key(
        "backbone",
        TRAINING_CODE,
        definitions=describe_definitions(context, *names),
        backbone=[job.backbone, BACKBONES[job.backbone].load()],
        method=context.method.load(),
        parameters=parameters.describe_job(job)["backbone"],
        data=context.study.describe_data(job) | {"test_images": None},
        initial_weights=parameters.pretrained and compute_bundled_checksums()[job.backbone],
    )


def compute_heads_key(context: JobContext) -> str:
    """Return the cache key of the job's trained heads."""
    spec = BACKBONES[context.job.backbone]
    return context.compute_key(
        "heads",
        TRAINING_CODE,
        definitions=describe_definitions(context, "build_heads", "train_heads"),
        upstream=compute_backbone_key(context),
        architecture=[spec.taps, spec.hidden_layers],
        parameters=context.parameters.describe_job(context.job)["heads"],
    )


def describe_definitions(context: JobContext, *names: str) -> list[str]:
    """Return the digest of each of the notebook definitions `names`."""
    return list(map(context.definitions.get_digest, names))


def _load_or_train(
    context: JobContext,
    get_module: Callable[[], nn.Module],
    train: Callable[[Path], pd.DataFrame],
    key: str,
    upstream_key: str | None = None,
) -> pd.DataFrame:
    """Load the entry `key` into `get_module()`, which `train` may replace; return the history."""

    def build(directory: Path) -> None:
        write_table(directory / "history.csv", train(directory / CHECKPOINT_FILENAME))
        write_tensors(directory / "weights.safetensors", get_module().state_dict())

    with context.open_cache_entry(key, build, upstream_key) as directory:
        get_module().load_state_dict(load((directory / "weights.safetensors").read_bytes()))
        return pd.read_csv(directory / "history.csv")
