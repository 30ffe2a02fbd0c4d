"""Selection of the device, the batch size and the floating-point precision."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from mhui_core.utils.checks import promote_to_float32


def get_default_device() -> torch.device:
    """Return the CUDA or MPS device if there is one, and otherwise the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def get_model_device(model: nn.Module) -> torch.device:
    """Return the device of `model`'s first parameter, or the CPU if it has none."""
    return next(model.parameters(), torch.empty(0)).device


def get_inference_batch_size(device: torch.device) -> int:
    """Return the number of 32×32 images per batch that keeps `device` busy in a sweep."""
    return 500 if device.type == "cuda" else 50


def has_native_bf16(device: torch.device) -> bool:
    """Return whether `device` has bfloat16 instructions; emulation is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(features.get(f) for f in ("avx512_bf16", "amx_bf16"))


def autocast(device: torch.device, reduced_precision: bool) -> torch.autocast:
    """Return a bfloat16 context, enabled if `reduced_precision` is set and `device` has it."""
    enabled = reduced_precision and has_native_bf16(device)
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled)


def call_in_float32[Result](function: Callable[[Tensor], Result], values: Tensor) -> Result:
    """Return `function(values)`, computed in at least float32 even inside `autocast`."""
    with torch.autocast(values.device.type, enabled=False):
        return function(promote_to_float32(values))
