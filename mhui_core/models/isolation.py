"""Run a user's model in evaluation mode without copying or changing it."""

import inspect
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

# In evaluation mode, the layers of these packages are deterministic and write no attribute.
STATELESS_PACKAGES = ("torch.nn.modules.", "torchvision.models.", "torchvision.ops.", "mhui_core.")
STOCHASTIC_LAYERS = (nn.FractionalMaxPool2d, nn.FractionalMaxPool3d)  # The exceptions.
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_CONTAINER_TYPES = frozenset([list, dict, set, deque, OrderedDict, defaultdict, Counter])
# One lock for all models, because two models can share layers.
_LOCK = RLock()


def list_layers(model: nn.Module) -> list[nn.Module]:
    """Return `model.modules()` breadth-first, and faster, because no names are built."""
    layers, visited = [model], {id(model)}
    for layer in layers:
        for child in layer._modules.values():
            if id(child) not in visited and child is not None:
                visited.add(id(child))
                layers.append(child)
    return layers


def has_hooks(layer: nn.Module) -> bool:
    """Return whether `layer` has hooks, or a `forward` that was assigned to the instance."""
    if isinstance(layer, LazyModuleMixin):  # Its hook only initialises it.
        return False
    return "forward" in vars(layer) or bool(
        layer._forward_hooks
        or layer._forward_pre_hooks
        or layer._backward_hooks
        or layer._backward_pre_hooks
    )


def is_stateless(model: nn.Module) -> bool:
    """Return whether a forward pass of `model` runs only code from `STATELESS_PACKAGES`."""
    return all(map(_is_stateless_layer, list_layers(model)))


def _is_stateless_layer(layer: nn.Module) -> bool:
    return is_library_layer(layer) and type(layer) not in STOCHASTIC_LAYERS and not has_hooks(layer)


def is_library_layer(layer: nn.Module) -> bool:
    """Return whether the class of `layer` is defined in one of `STATELESS_PACKAGES`."""
    return type(layer).__module__.startswith(STATELESS_PACKAGES)


@contextmanager
def isolate_model(model: nn.Module, *, may_write: bool = False) -> Iterator[None]:
    """Put `model` in evaluation mode with frozen weights, and undo all changes on exit.

    Every layer gets a temporary attribute dictionary. The layers themselves stay the same
    objects, so hooks and closures that refer to them keep working. `may_write` also protects the
    buffers of stateless layers, for a block that switches to training mode.
    """
    with _LOCK, ExitStack() as stack:
        layers = list_layers(model)
        may_write = may_write or not all(map(_is_stateless_layer, layers))
        # An overridden `train` or `eval` may do more than set the flag, such as merge weights.
        call_eval = may_write and _has_mode_override(layers)
        for layer in layers:
            if isinstance(layer, torch.jit.ScriptModule | LazyModuleMixin):
                if getattr(layer, "training", False):
                    stack.callback(setattr, layer, "training", True)
                    layer.training = False
            elif may_write or layer.training or layer._parameters or layer._buffers:
                _substitute_attributes(layer, stack, may_write, clone_weights=call_eval)
        stack.enter_context(disable_compilation(model))
        if call_eval:
            with torch.no_grad():
                model.eval()
        yield


def _substitute_attributes(
    layer: nn.Module, stack: ExitStack, may_write: bool, *, clone_weights: bool
) -> None:
    original = vars(layer)
    temporary = original | {
        "training": False,
        "_parameters": {k: _detach(v, clone_weights) for k, v in layer._parameters.items()},
        "_buffers": {k: _detach(v, may_write) for k, v in layer._buffers.items()},
    }
    if may_write:
        temporary["_modules"] = dict(layer._modules)
        for name in original.keys() - _MODULE_ATTRIBUTES:
            value = original[name]
            if isinstance(value, Tensor):
                temporary[name] = _detach(value, clone=True)
            elif type(value) in _CONTAINER_TYPES and not _is_stateless_layer(layer):
                _restore_on_exit(value, stack)
    stack.callback(object.__setattr__, layer, "__dict__", original)
    object.__setattr__(layer, "__dict__", temporary)


def _detach(tensor: Tensor | None, clone: bool) -> Tensor | None:
    if tensor is None:
        return None
    # Autograd rejects tensors that were created in inference mode, but not their clones.
    return tensor.detach().clone() if clone or tensor.is_inference() else tensor.detach()


def _restore_on_exit(container: Any, stack: ExitStack, *, is_nested: bool = False) -> None:
    """Restore `container`, and a dictionary's containers, in place: hooks may refer to them."""
    items = container.copy()
    stack.callback(container.extend if hasattr(container, "extend") else container.update, items)
    stack.callback(container.clear)  # Callbacks run in reverse order.
    if isinstance(items, dict) and not is_nested:
        for item in items.values():
            if type(item) in _CONTAINER_TYPES:
                _restore_on_exit(item, stack, is_nested=True)


def _has_mode_override(layers: list[nn.Module]) -> bool:
    """Return whether `eval()` would run custom code, which is not a training loop named `train`."""
    overriding = [
        layer
        for layer in layers
        if (type(layer).train, type(layer).eval) != (nn.Module.train, nn.Module.eval)
    ]
    return (
        bool(overriding)
        and any(getattr(layer, "training", False) for layer in layers)
        and all(map(_has_mode_signatures, overriding))
    )


def _has_mode_signatures(layer: nn.Module) -> bool:
    parameter = next(iter(inspect.signature(layer.train).parameters.values()), None)
    try:
        inspect.signature(layer.train).bind(False)
        inspect.signature(layer.eval).bind()
    except TypeError:
        return False
    return parameter is not None and (
        parameter.name in ("mode", "args") or isinstance(parameter.default, bool)
    )


@contextmanager
def disable_compilation(model: nn.Module) -> Iterator[None]:
    """Run compiled layers of `model` eagerly: compiled code ignores hooks that are added later."""
    if torch.compiler.is_compiling() or not any(map(_is_compiled, list_layers(model))):
        yield
    else:
        with _LOCK, torch.compiler.set_stance("force_eager"):
            yield


def _is_compiled(layer: nn.Module) -> bool:
    return layer._compiled_call_impl is not None or "_orig_mod" in layer._modules
