"""Train a classifier, or any method, from augmented images."""

from contextlib import ExitStack
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_core.methods.base import Batch, Method
from mhui_core.training.activation_checkpointing import (
    exceeds_activation_budget,
    use_activation_checkpointing,
)
from mhui_core.training.augmentation import augment_images
from mhui_core.training.loop import run_training_loop
from mhui_core.training.preparation import prepare_for_training
from mhui_core.training.recipes import Recipe
from mhui_core.utils.hardware import autocast, get_inference_batch_size, get_model_device


@torch.inference_mode(False)
@torch.enable_grad()
def train_classifier(
    model: nn.Module,
    images: Images,
    recipe: Recipe,
    *,
    calibration: Images | None = None,
    out_of_domain: Images | None = None,
    flip: bool = True,
    seed: int = 0,
    checkpoint: Path | None = None,
) -> pd.DataFrame:
    """Train `model` in place, on its device: a `Method` by its own loss, others by cross-entropy.

    `out_of_domain` images are for the methods that need them. `flip` lets the augmentation mirror
    images. `seed` sets the batch order and the augmentation. Training saves its state to
    `checkpoint` after every epoch, and resumes from it. Returns one row per epoch, with the loss
    and, given `calibration` images, the accuracy on them in percent.
    """
    images.validate()
    method = model if isinstance(model, Method) else Method(model)
    device = get_model_device(method)
    compute_method_loss = torch.compile(method.loss) if recipe.compile else method.loss
    images = images.to(device)
    ood_images = out_of_domain.to(device) if out_of_domain else None

    def compute_loss(indices: Tensor, epoch: int) -> Tensor:
        batch, ood_batch = images[indices], None
        if recipe.augmentation:
            batch = augment_images(batch, flip=flip)
        if ood_images:
            ood_indices = torch.randint_like(indices, len(ood_images))
            ood_batch = augment_images(ood_images[ood_indices], flip=True).floats(
                torch.channels_last
            )
        inputs = batch.floats(torch.channels_last)
        return compute_method_loss(Batch(inputs, batch.labels, epoch, ood_batch))

    images_per_step = min(recipe.batch_size, len(images)) * (2 if ood_images else 1)
    with prepare_for_training(method, images), ExitStack() as stack:
        with autocast(device, recipe.reduced_precision):
            if exceeds_activation_budget(method.backbone, images[:1].floats(), images_per_step):
                stack.enter_context(use_activation_checkpointing(method.backbone))
        return run_training_loop(
            method,
            compute_loss,
            len(images),
            recipe,
            validate=lambda: _evaluate_checks(method, calibration) if calibration else {},
            seed=seed,
            checkpoint=checkpoint,
            title="Backbone",
            max_gradient_norm=method.max_gradient_norm,
            peak_rates=method.peak_rates(),
        )


@torch.no_grad()
def _evaluate_checks(method: Method, images: Images) -> dict[str, float]:
    """Return the percentage of `images` that pass each of the method's checks."""
    device = get_model_device(method)
    batches = images.iterate_batches(2 * get_inference_batch_size(device), device)
    results = [method.checks(*batch) for batch in batches]
    return {
        name: 100 * sum(int(result[name].sum()) for result in results) / len(images)
        for name in results[0]
    }
