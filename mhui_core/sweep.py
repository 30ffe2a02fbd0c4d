"""Attack the same images at many values of ε, and record every head's logits."""

from collections.abc import Iterable, Iterator, Sequence

import pandas as pd
import torch
from torch import Tensor, nn

from mhui_core import scores
from mhui_core.attacks.base import Attack, run_attack
from mhui_core.attacks.gradient import fgsm
from mhui_core.metrics import compute_detection_table
from mhui_core.models.adapter import unwrap_model
from mhui_core.models.inference import create_predictor, fuse_for_inference
from mhui_core.models.multihead import MultiHead
from mhui_core.registry import SCORES
from mhui_core.utils.checks import (
    check_epsilon,
    check_images,
    check_labels,
    check_positive,
    promote_to_float32,
)
from mhui_core.utils.contexts import disable_tf32, use_seed
from mhui_core.utils.hardware import get_model_device

Plan = Sequence[tuple[Attack, Sequence[float]]]


def compute_sweep_logits(
    model: nn.Module,
    batches: Iterable[tuple[Tensor, Tensor]],
    plan: Plan,
    *,
    reduced_precision: bool = False,
    seed: int = 0,
) -> Iterator[Tensor]:
    """Yield logits, (images, conditions, heads, classes), for each (images, labels) batch.

    The conditions are the clean images, then each attack of `plan` at each of its ε values.
    `reduced_precision` applies to the predictions, and never to the attacks' gradients.
    """
    for index, (images, labels) in enumerate(batches):
        if index == 0:
            model = fuse_for_inference(model, tuple(images.shape[1:]))
            predict = create_predictor(model, reduced_precision=reduced_precision)
        with disable_tf32():
            logits = [predict(images)]
            check_labels(labels, len(images), logits[0].shape[-1])
            for attack, epsilons in plan:
                with use_seed(seed, index):
                    logits += map(predict, run_attack(attack, model, images, labels, epsilons))
        yield torch.stack(logits, dim=1)


def fgsm_sweep(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    epsilons: Iterable[float],
    batch_size: int = 50,
    reduced_precision: bool = False,
) -> pd.DataFrame:
    """Return the AUROC and accuracy under FGSM, in percent, with a row per ε and score.

    `images` are (count, channels, height, width) in [0, 1], and `epsilons` are in pixel units. A
    `MultiHead` is scored by MH-UI and any other classifier by its softmax; registered scores are
    included. One gradient per batch of `batch_size` serves all ε. `reduced_precision` predicts in
    bfloat16 where the hardware supports it.
    """
    check_images(images)
    check_positive(batch_size=batch_size)
    if len(labels) != len(images):
        raise ValueError(f"{len(images)} images need as many labels, not {len(labels)}")
    if not (epsilons := [float(eps) for eps in epsilons]):
        raise ValueError("epsilons is empty")
    for eps in epsilons:
        check_epsilon(eps)

    labels, device = torch.as_tensor(labels).cpu(), get_model_device(model)
    pairs = zip(images.detach().split(batch_size), labels.split(batch_size), strict=True)
    batches = ((promote_to_float32(x.to(device)), y) for x, y in pairs)
    plan = [(fgsm, epsilons)]
    logits = compute_sweep_logits(model, batches, plan, reduced_precision=reduced_precision)
    clean, *adversarial = torch.cat(list(logits)).unbind(1)

    heads = None if isinstance(unwrap_model(model), MultiHead) else [clean.shape[1]]
    functions = {**(scores.SOFTMAX_SCORES if heads else scores.MHUI_SCORES), **SCORES.load_all()}
    tables = [compute_detection_table(clean, x, labels, functions, heads) for x in adversarial]
    return pd.concat(tables, keys=epsilons, names=["epsilon"]).droplevel(1).reset_index()
