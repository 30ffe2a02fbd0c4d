"""The training loop, shared by every method's backbone and by all heads."""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from io import BytesIO
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor, nn

from mhui_core.training.cuda_graph import CapturedStep
from mhui_core.training.recipes import Recipe
from mhui_core.utils.contexts import use_seed
from mhui_core.utils.files import write_atomically
from mhui_core.utils.hardware import autocast, get_model_device
from mhui_core.utils.progress import create_progress_bar

OPTIMIZERS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}


def run_training_loop(
    model: nn.Module,
    compute_loss: Callable[[Tensor, int], Tensor],
    example_count: int,
    recipe: Recipe,
    *,
    validate: Callable[[], dict[str, float]],
    seed: int,
    checkpoint: Path | None,
    title: str,
    max_gradient_norm: float | None = None,
    peak_rates: Mapping[nn.Module, float] | None = None,
) -> pd.DataFrame:
    """Train `model` in place, leave it in evaluation mode, and return one row per epoch.

    `compute_loss(indices, epoch)` returns a scalar for a batch of indices below `example_count`,
    which are on the model's device. `validate()` supplies each row's further columns. Every epoch
    has its own seed, so a run that resumes from `checkpoint` ends with the same weights as an
    uninterrupted one. `peak_rates` maps the parts of `model` to their highest learning rates.
    `title` labels the progress bar. The loop synchronises with the device once per epoch.
    """
    device = get_model_device(model)
    groups = [
        {"params": list(part.parameters()), "rate_factor": min(1, peak / recipe.learning_rate)}
        for part, peak in (peak_rates or {model: math.inf}).items()
    ]
    optimizer = OPTIMIZERS[recipe.optimizer](groups, weight_decay=recipe.weight_decay, fused=True)
    history: list[dict[str, float]] = []
    if checkpoint and checkpoint.exists():
        weights, moments, history = torch.load(checkpoint, map_location="cpu", weights_only=True)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    is_captured = recipe.cuda_graph and device.type == "cuda"
    for group in optimizer.param_groups:
        # A CUDA graph would keep a Python float constant, so there the rate is a tensor.
        group["lr"] = torch.zeros((), device=device) if device.type == "cuda" else 0.0
        group["capturable"] = is_captured

    def run_step(indices: Tensor, epoch: int) -> Tensor:
        optimizer.zero_grad()
        with autocast(device, recipe.reduced_precision):
            loss = compute_loss(indices, epoch)
        loss.backward()
        if max_gradient_norm:
            nn.utils.clip_grad_norm_(model.parameters(), max_gradient_norm)
        optimizer.step()
        # Inside a caller's autocast block, the casts of the old weights would stay cached.
        torch.clear_autocast_cache()
        return loss.detach()

    # A last, smaller batch would distort BatchNorm's statistics and need a second graph.
    epoch_size = min(recipe.images_per_epoch or example_count, example_count)
    batch_size = min(recipe.batch_size, epoch_size)
    step_count = epoch_size // batch_size

    def run_epoch(epoch: int) -> Iterator[Tensor]:
        step: Callable[[Tensor], Tensor] = partial(run_step, epoch=epoch)
        step = CapturedStep(step, device) if is_captured else step
        batches = torch.randperm(example_count).to(device).split(batch_size)[:step_count]
        for index, indices in enumerate(batches):
            _set_learning_rate(optimizer, recipe.compute_learning_rate(epoch + index / step_count))
            yield step(indices)
            progress.update()

    total, done = recipe.epochs * step_count, len(history) * step_count
    with create_progress_bar(title, total, done=done) as progress:
        for epoch in range(len(history), recipe.epochs):
            model.train()
            with use_seed(seed, epoch):
                mean_loss = torch.stack(list(run_epoch(epoch))).mean().item()
            if not math.isfinite(mean_loss):
                raise FloatingPointError(
                    f"{title}: the loss is {mean_loss} in epoch {epoch + 1}; lower learning_rate"
                )
            model.eval()
            history.append({"epoch": epoch + 1, "loss": mean_loss, **validate()})
            progress.set_postfix(epoch=epoch + 1, loss=mean_loss, refresh=False)
            if checkpoint:
                _save_checkpoint(checkpoint, (model.state_dict(), optimizer.state_dict(), history))
    optimizer.zero_grad()
    model.eval()
    return pd.DataFrame(history)


def _set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        if isinstance(group["lr"], Tensor):
            group["lr"].fill_(group["rate_factor"] * rate)
        else:
            group["lr"] = group["rate_factor"] * rate


def _save_checkpoint(checkpoint: Path, state: object) -> None:
    """Serialise in memory first, since `torch.save` reports a full disk as an internal error."""
    torch.save(state, buffer := BytesIO())
    with write_atomically(checkpoint) as path:
        path.write_bytes(buffer.getbuffer())
