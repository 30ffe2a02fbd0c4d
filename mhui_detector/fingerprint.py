"""Identify a classifier: by a portable checksum on disk, and by a fast fingerprint in memory."""

from collections.abc import Callable, Sequence
from ctypes import memoryview_at
from hashlib import sha256

import torch
from torch import Tensor, nn
from xxhash import xxh3_64_intdigest

_SCALAR_TYPES = {bool, int, float, str, type(None)}
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_ROW_BYTES = 4 * 4093


def compute_checksum(classifier: nn.Module) -> str:
    """Return the SHA-256 of the weights of `classifier`, whatever their names, layout or device."""
    digest = sha256()
    for weight in classifier.state_dict().values():
        if isinstance(weight, Tensor) and weight.is_floating_point():
            # A NumPy view of the weight itself would make its storage non-resizable for good.
            copy = weight.detach().to("cpu", torch.float32, copy=True)
            digest.update(copy.contiguous().numpy().data)
    return digest.hexdigest()


def compute_fingerprint(
    roots: Sequence[Callable[..., object] | None], *, include_attributes: bool
) -> list[object]:
    """Return a value that changes when the modules or functions `roots` do.

    It covers the identity of every submodule, their hooks, and every byte of their parameters and
    buffers, since torch's version counters miss `.data` edits and fused optimizers. With
    `include_attributes` it covers what a copy would not follow: attributes that are tensors,
    scalars, tuples of scalars or functions.
    """
    modules = [root for root in roots if isinstance(root, nn.Module)]
    visited = set(modules)
    tensors: list[Tensor | None] = []
    fingerprint: list[object] = [*roots]
    for module in modules:  # The list grows as it is read; `Module.modules` is much slower.
        for child in module._modules.values():
            fingerprint.append(child)
            if child is not None and child not in visited:
                visited.add(child)
                modules.append(child)
        fingerprint += (*module._forward_hooks, *module._forward_pre_hooks)
        tensors += (*module._parameters.values(), *module._buffers.values())
        if include_attributes:
            attributes = vars(module)
            for name in attributes.keys() - _MODULE_ATTRIBUTES:
                if type(value := attributes[name]) is Tensor:
                    tensors.append(value)
                elif type(value) in _SCALAR_TYPES or _is_tuple_or_function(value):
                    fingerprint.append(value)
    present = [tensor for tensor in tensors if tensor is not None]
    fingerprint += [_hash_on_cpu(tensor) for tensor in present if tensor.is_cpu]
    if on_device := [tensor for tensor in present if not tensor.is_cpu]:
        fingerprint += (on_device[0].device, _hash_on_device(on_device))
    return fingerprint


def _is_tuple_or_function(value: object) -> bool:
    """Return whether `value` is a tuple of scalars, or a callable."""
    return _SCALAR_TYPES.issuperset(map(type, value)) if type(value) is tuple else callable(value)


def _hash_on_cpu(tensor: Tensor) -> tuple[object, ...]:
    """Hash the memory of `tensor` without copying it."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if not (tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)):
        tensor = tensor.contiguous()
    # A NumPy view would cost more than the hash of a small tensor.
    memory = memoryview_at(tensor.data_ptr(), tensor.nbytes, readonly=True)
    return tensor.stride(), xxh3_64_intdigest(memory)


def _hash_on_device(tensors: Sequence[Tensor]) -> int:
    """Hash the row and column sums of the bits of `tensors`, so that little leaves the device."""
    parts = [tensor.detach().reshape(-1).view(torch.uint8) for tensor in tensors]
    padding = parts[0].new_zeros(-sum(map(len, parts)) % _ROW_BYTES)
    words = torch.cat([*parts, padding]).view(-1, _ROW_BYTES).view(torch.int32)
    return xxh3_64_intdigest(torch.cat([words.sum(0), words.sum(1)]).cpu().numpy().data)
