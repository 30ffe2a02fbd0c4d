"""Train the heads of a `MultiHead` on its frozen backbone."""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn import functional as F

from mhui_core.data.images import Images
from mhui_core.models.inference import fuse_for_inference
from mhui_core.models.isolation import isolate_model
from mhui_core.models.multihead import MultiHead
from mhui_core.models.taps import read_pooled_features
from mhui_core.training.augmentation import augment_images
from mhui_core.training.loop import run_training_loop
from mhui_core.training.recipes import Recipe
from mhui_core.utils.checks import check_labels
from mhui_core.utils.contexts import use_seed
from mhui_core.utils.hardware import autocast, get_inference_batch_size, get_model_device
from mhui_core.utils.progress import create_progress_bar

# Features are cached in float16, unless the first image's come this close to its limit of 65,504.
MAX_HALF_FEATURE = 1000


@torch.inference_mode(False)
@torch.enable_grad()
def train_heads(
    model: MultiHead,
    images: Images,
    recipe: Recipe,
    *,
    calibration: Images | None = None,
    flip: bool = True,
    seed: int = 0,
    checkpoint: Path | None = None,
) -> pd.DataFrame:
    """Train new heads for `model` in place, with its backbone frozen.

    The heads share no weights, so training them together equals training them in sequence.
    Without `recipe.augmentation`, the backbone runs once per image and its features are cached.
    The keywords are those of `train_classifier`. Returns one row per epoch, with the mean loss
    and, given `calibration` images, each head's accuracy on them in percent.
    """
    images.validate()
    check_labels(images.labels, len(images), model.num_classes)
    device = get_model_device(model)
    sample = images[:1].to(device).floats()
    with use_seed(seed), torch.no_grad():
        model.reset_heads()
        with isolate_model(model.backbone):
            sample_features, _ = model.features(sample)
        model.apply_heads(sample_features)  # This initialises the lazy layers.
    feature_sizes = [features.shape[1] for features in sample_features]
    backbone = fuse_for_inference(model.backbone, tuple(sample.shape[1:]), model.taps)
    is_reduced = recipe.reduced_precision and backbone.dtype == torch.float32
    is_large = max(float(features.abs().max()) for features in sample_features) > MAX_HALF_FEATURE
    dtype = torch.float32 if is_large else torch.float16

    @torch.no_grad()
    def extract_features(batch: Tensor) -> Tensor:
        with autocast(device, is_reduced):
            features, _ = read_pooled_features(backbone, batch, model.layouts, model.taps)
        limit = torch.finfo(dtype).max
        return torch.cat(features, dim=1).to(dtype).clamp(-limit, limit)

    def compute_logits(features: Tensor) -> Tensor:
        return model.apply_heads(features.to(device).float().split(feature_sizes, dim=1))

    def cache_features(source: Images) -> Tensor:
        # The system's temporary directory may be in memory.
        directory = checkpoint.parent if checkpoint else None
        row_bytes = dtype.itemsize * sum(feature_sizes)
        return _cache_features(extract_features, source, row_bytes, device, directory).view(dtype)

    inputs = images.pixels.to(device) if recipe.augmentation else cache_features(images)
    labels = images.labels.to(device)
    if inputs.device != device:
        recipe = recipe.model_copy(update={"cuda_graph": False})
    calibration_features = cache_features(calibration) if calibration else None

    def compute_loss(indices: Tensor, _epoch: int) -> Tensor:
        batch, batch_labels = inputs[indices.to(inputs.device)], labels[indices]
        if recipe.augmentation:
            batch = extract_features(
                augment_images(Images(batch, batch_labels), flip=flip).floats()
            )
        targets = batch_labels[:, None].expand(-1, len(feature_sizes)).flatten()
        return F.cross_entropy(compute_logits(batch).flatten(0, 1), targets)

    @torch.no_grad()
    def validate() -> dict[str, float]:
        if not calibration or calibration_features is None:
            return {}
        logits = torch.cat([compute_logits(batch) for batch in calibration_features.split(1000)])
        counts = (logits.argmax(-1).cpu() == calibration.labels.cpu()[:, None]).sum(0).tolist()
        return {f"head_{n}": 100 * count / len(calibration) for n, count in enumerate(counts, 1)}

    return run_training_loop(
        model.heads,
        compute_loss,
        len(images),
        recipe,
        validate=validate,
        seed=seed,
        checkpoint=checkpoint,
        title="Heads",
    )


def _cache_features(
    extract_features: Callable[[Tensor], Tensor],
    images: Images,
    row_bytes: int,
    device: torch.device,
    directory: Path | None,
) -> Tensor:
    """Return the bytes of the features, (images, `row_bytes`).

    They stay on a GPU if they fit into a quarter of its free memory. Otherwise they are mapped
    from a temporary file in `directory`, so that memory does not grow with the data.
    """

    def iterate_features() -> Iterator[Tensor]:
        with create_progress_bar("Features", len(images), unit="image") as progress:
            for batch, _ in images.iterate_batches(2 * get_inference_batch_size(device), device):
                yield extract_features(batch).view(torch.uint8)
                progress.update(len(batch))

    byte_count = len(images) * row_bytes
    if device.type == "cuda" and byte_count < torch.cuda.mem_get_info(device)[0] / 4:
        return torch.cat(list(iterate_features()))
    if directory:
        directory.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=directory) as file:
        file.writelines(features.cpu().numpy().tobytes() for features in iterate_features())
        file.flush()
        return torch.from_numpy(np.memmap(file, np.uint8, mode="r+")).view(len(images), -1)
