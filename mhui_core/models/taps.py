"""Select inner layers of a network, and read their outputs during its forward pass."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from mhui_core.models.adapter import (
    adapt_classifier,
    compute_logits,
    create_probe_images,
    unwrap_model,
)
from mhui_core.models.isolation import disable_compilation
from mhui_core.models.layouts import (
    FeatureLayout,
    find_batch_axis,
    get_layer,
    get_network,
    get_single_output,
    observe_layers,
)
from mhui_core.utils.hardware import get_model_device

MAX_TAPS = 8


def read_feature_maps[Value](
    model: nn.Module,
    images: Tensor,
    layouts: Mapping[str, FeatureLayout],
    reduce: Callable[[str, Tensor], Value],
) -> tuple[list[Value], Tensor]:
    """Return `reduce(name, feature_map)` for each layer in `layouts`, and the logits.

    `feature_map` is (batch, channels, height, width). `reduce` must not return a view of it,
    because a later in-place activation may overwrite it.
    """
    values: dict[str, list[Value]] = {name: [] for name in layouts}

    def record_value(name: str, output: Tensor | None) -> None:
        if output is None or not 2 <= output.ndim <= 4:
            raise ValueError(
                f"tap {name!r} must return one feature map, token sequence or vector per image"
            )
        values[name].append(reduce(name, layouts[name].to_feature_map(output, images.shape[0])))

    layers = {name: get_layer(model, name) for name in layouts}
    with observe_layers(layers, record_value), disable_compilation(model):
        logits = compute_logits(unwrap_model(model), images)
    return [get_single_output(name, outputs) for name, outputs in values.items()], logits


def read_pooled_features(
    model: nn.Module,
    images: Tensor,
    layouts: Mapping[str, FeatureLayout],
    pool_sizes: Mapping[str, int],
) -> tuple[list[Tensor], Tensor]:
    """Return each tap, average-pooled to at most its pool size squared and flat, and the logits."""

    def pool(name: str, feature_map: Tensor) -> Tensor:
        height, width = (min(pool_sizes[name], side) for side in feature_map.shape[2:])
        return F.adaptive_avg_pool2d(feature_map, (height, width)).flatten(1)

    return read_feature_maps(model, images, layouts, pool)


@torch.no_grad()
def select_taps(model: nn.Module, image_shape: tuple[int, ...]) -> list[str]:
    """Return the names of up to `MAX_TAPS` block outputs, evenly spaced from shallow to deep.

    `image_shape` is (channels, height, width).
    """
    adapter, blocks = adapt_classifier(model), dict(_iterate_blocks(get_network(model)))
    images = create_probe_images(image_shape).to(get_model_device(adapter))

    def record_shapes(batch: Tensor) -> list[tuple[str, torch.Size]]:
        calls = []
        with observe_layers(
            blocks,
            lambda name, output: calls.append((name, getattr(output, "shape", torch.Size()))),
        ):
            adapter(batch)
        return calls

    calls, larger_shapes = record_shapes(images[:2]), dict(record_shapes(images))
    call_counts = Counter(name for name, _ in calls)
    # A stage is a block with weights and what follows it: normalisation, activation, pooling.
    stages: list[list[str]] = []
    for name, shape in calls:
        if _count_weights(blocks[name]):
            stages.append([])
        is_per_image = find_batch_axis(shape, larger_shapes.get(name, shape)) is not None
        if stages and is_per_image and call_counts[name] == 1:
            stages[-1].append(name)
    # The last stage outputs the logits.
    candidates = [stage[-1] for stage in stages[:-1] if stage]
    if not candidates:
        raise ValueError("the model has no inner layer that can be tapped automatically; pass taps")
    indices = np.linspace(len(candidates) - 1, 0, min(len(candidates), MAX_TAPS)).round()
    return [candidates[int(index)] for index in reversed(indices)]


def _iterate_blocks(
    network: nn.Module, prefix: str = "", weight_count: int | None = None
) -> Iterator[tuple[str, nn.Module]]:
    """Yield the children, expanding containers and any child that holds most of the weights."""
    weight_count = weight_count or _count_weights(network)
    for name, child in network.named_children():
        if isinstance(child, nn.Sequential | nn.ModuleList | nn.ModuleDict):
            yield from _iterate_blocks(child, f"{prefix}{name}.", weight_count)
        elif _count_weights(child) > max(1, 0.7 * weight_count):
            yield from _iterate_blocks(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _count_weights(network: nn.Module) -> int:
    """Return the number of weight matrices and kernels."""
    return sum(weight.ndim > 1 for weight in network.parameters())
