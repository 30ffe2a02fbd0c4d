"""Find the batch and channel axes of inner layers' outputs, by probing the network."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from threading import get_ident

import torch
from torch import Tensor, nn
from torchvision.ops import Permute

from mhui_core.models.adapter import (
    ClassifierAdapter,
    adapt_classifier,
    are_logits_close,
    create_probe_images,
    unwrap_model,
)
from mhui_core.models.isolation import is_library_layer
from mhui_core.utils.hardware import get_model_device

PROJECTIONS = (nn.Linear, nn.Conv1d, nn.Conv2d)
# What data parallelism and `torch.compile` add to the names of layers.
WRAPPER_PREFIXES = ("module", "_orig_mod")


@dataclass(frozen=True)
class FeatureLayout:
    """The axes of a layer's output."""

    batch_axis: int = 0
    channel_axis: int | None = None
    """Counted with the batch axis first. None: 1 for a feature map, and the last for tokens."""

    def to_feature_map(self, output: Tensor, batch_size: int) -> Tensor:
        """Return `output` as (batch, channels, height, width). Tokens and vectors become 1×1."""
        output = output.movedim(self.batch_axis, 0)
        if output.shape[0] != batch_size:  # Window attention has several rows per image.
            output = output.unflatten(0, (batch_size, -1)).mean(1)
        channel_axis = self.channel_axis or (-1 if output.ndim == 3 else 1)
        if output.ndim == 3:
            output = output.mean(2 if channel_axis == 1 else 1)
        return output[..., None, None] if output.ndim == 2 else output.movedim(channel_axis, 1)


def get_network(model: nn.Module) -> nn.Module:
    """Return the user's network inside adapters and wrappers."""
    model = unwrap_model(model)
    return get_network(model.classifier) if isinstance(model, ClassifierAdapter) else model


def get_layer(model: nn.Module, name: str) -> nn.Module:
    """Return the layer `name` of `model`, with or without its wrappers' prefixes."""
    network, path = get_network(model), name
    while path:
        with suppress(AttributeError):
            return network.get_submodule(path)
        prefix, _, path = path.partition(".")
        if prefix not in WRAPPER_PREFIXES:
            break
    names = [name for name, _ in network.named_modules() if name]
    raise ValueError(f"the backbone has no layer {name!r}; its layers are {names}")


@contextmanager
def observe_layers(
    layers: Mapping[str, nn.Module], callback: Callable[[str, Tensor | None], Tensor | None]
) -> Iterator[None]:
    """Call `callback(name, first output tensor)` after each layer runs in this thread.

    A tensor that `callback` returns replaces the layer's output.
    """
    thread = get_ident()

    def hook(name: str, _layer: nn.Module, _inputs: object, output: object) -> Tensor | None:
        return callback(name, _get_first_tensor(output)) if get_ident() == thread else None

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_hook(partial(hook, name)))
        yield


def _get_first_tensor(output: object) -> Tensor | None:
    if isinstance(output, Mapping):
        output = list(output.values())
    if isinstance(output, tuple | list) and output:
        return _get_first_tensor(output[0])
    return output if isinstance(output, Tensor) else None


def find_batch_axis(two_images: torch.Size, three_images: torch.Size) -> int | None:
    """Return the one axis that grows between a layer's output shapes for two and three images."""
    if not 2 <= len(two_images) == len(three_images) <= 4:
        return None
    axes = [axis for axis, size in enumerate(two_images) if size != three_images[axis]]
    return (
        axes[0] if len(axes) == 1 and 3 * two_images[axes[0]] == 2 * three_images[axes[0]] else None
    )


def get_single_output[Output](name: str, outputs: list[Output]) -> Output:
    """Return the only element of `outputs`, which tap `name` produced in one forward pass."""
    if len(outputs) != 1:
        raise ValueError(f"tap {name!r} must run once per forward pass, not {len(outputs)} times")
    return outputs[0]


@torch.no_grad()
def infer_layouts(
    model: nn.Module, names: Collection[str], image_shape: tuple[int, ...]
) -> dict[str, FeatureLayout]:
    """Return the layout of each layer in `names`, for images of `image_shape`.

    Shapes alone are ambiguous, so the batch axis is the one that grows with the batch, and the
    channel axis is the one along which a change to a single channel stays concentrated.
    """
    if _is_plain_cnn(get_network(model)):
        return dict.fromkeys(names, FeatureLayout(channel_axis=1))

    adapter = adapt_classifier(model)
    images = create_probe_images(image_shape).to(get_model_device(adapter))
    adapter.validate(images)
    taps = {name: get_layer(model, name) for name in names}
    outputs, sources = _record_outputs(adapter, images[:2], taps)
    larger_outputs, _ = _record_outputs(adapter, images, taps)
    layouts = {}
    for name, output in outputs.items():
        batch_axis = find_batch_axis(output.shape, larger_outputs[name].shape)
        if batch_axis is None:
            raise ValueError(
                f"tap {name!r} must return one feature map, token sequence or vector per image, "
                f"not shape {tuple(output.shape)} for 2 images"
            )
        channel_axis = None
        if output.ndim > 2 and (source := sources[name]):
            with observe_layers({name: source}, partial(_perturb_first_channel, source)):
                perturbed = _record_outputs(adapter, images[:2], taps)[0][name]
            channel_axis = _find_concentrated_axis((perturbed - output).movedim(batch_axis, 0))
        layouts[name] = layout = FeatureLayout(batch_axis, channel_axis)
        in_larger_batch = layout.to_feature_map(larger_outputs[name], 3)[:2]
        if not are_logits_close(in_larger_batch, layout.to_feature_map(output, 2), tolerance=0.05):
            raise ValueError(f"the output of tap {name!r} mixes the images of a batch")
    return layouts


def _is_plain_cnn(network: nn.Module) -> bool:
    """Return whether all layers of `network` are known to put channels on axis 1."""
    types = {type(layer) for layer in network.modules()}
    is_channels_first = nn.Conv2d in types and not types & {nn.LayerNorm, Permute}
    return is_channels_first and all(map(is_library_layer, network.modules()))


def _record_outputs(
    adapter: ClassifierAdapter, images: Tensor, taps: Mapping[str, nn.Module]
) -> tuple[dict[str, Tensor], dict[str, nn.Module | None]]:
    """Return each tap's output, and the last convolution or linear layer that ran up to it."""
    layers = get_network(adapter).named_modules()
    projections = {name: layer for name, layer in layers if isinstance(layer, PROJECTIONS)}
    executed: list[nn.Module | None] = [None]
    outputs: dict[str, list[Tensor]] = {name: [] for name in taps}
    sources = {}

    def record_output(name: str, output: Tensor | None) -> None:
        outputs[name].append(torch.empty(0) if output is None else output.float().clone())
        sources[name] = executed[-1]

    with (
        observe_layers(projections, lambda name, _: executed.append(projections[name])),
        observe_layers(taps, record_output),
    ):
        adapter(images)
    return {name: get_single_output(name, values) for name, values in outputs.items()}, sources


def _perturb_first_channel(layer: nn.Module, _name: str, output: Tensor | None) -> Tensor | None:
    if output is None:
        return None
    output = output.clone()
    output.select(-1 if isinstance(layer, nn.Linear) else 1, 0).add_(10 * output.abs().max() + 10)
    return output


def _find_concentrated_axis(difference: Tensor) -> int | None:
    """Return axis 1 or the last, whichever holds more of `difference` at a single index."""
    energy = difference.double().square()
    if not energy.sum() > 0:
        return None
    profiles = (energy.movedim(axis, 0).flatten(1).sum(1) for axis in (1, -1))
    first, last = (profile.max() / profile.mean() for profile in profiles)
    return 1 if first >= last else -1
