"""Find the logits in a model's structured output, which may also hold features."""

import re
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

# Tried in order. timm calls its pooled features `pre_logits`.
LOGIT_NAME_PATTERNS = ("logits?", "(?!.*pre_?logit).*logit.*", "out(put)?")
MAX_NESTING_DEPTH = 3


def extract_logits(output: object, model: nn.Module) -> Tensor:
    """Return the logits in `output`, a tensor or a nest of objects, mappings and sequences.

    They are identified by name, or else by the widths of the linear layers of `model`.
    """
    if isinstance(logits := getattr(output, "logits", output), Tensor):
        return logits
    tensors = list(_iterate_tensors(output))
    for pattern in LOGIT_NAME_PATTERNS:
        for name, tensor in tensors:
            if re.fullmatch(pattern, name):
                return tensor
    candidates = [x for _, x in tensors if x.ndim == 2] or [x for _, x in tensors[:1]]
    if len(candidates) == 1:
        return candidates[0]
    # Logits come out of a linear layer, and features go into one.
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear)]
    feature_widths = {layer.in_features for layer in layers}
    logit_widths = {layer.out_features for layer in layers} - feature_widths
    candidates = [x for x in candidates if x.shape[1] in logit_widths] or candidates
    widths = [x.shape[1] for x in candidates]
    if not widths or widths[0] > min(widths) or widths[0] in feature_widths:
        raise ValueError(
            f"cannot identify the logits in the model's output of type {type(output).__name__}; "
            "return them alone, or under the name 'logits'"
        )
    return candidates[0]


def _iterate_tensors(value: object, name: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """Yield each batch of floats in `value`, with its innermost key or attribute name."""
    if isinstance(value, Tensor):
        if value.is_floating_point() and value.ndim:
            yield name.lower(), value
    elif depth < MAX_NESTING_DEPTH:
        for key, item in _list_items(value):
            if "aux" not in key.lower():  # An auxiliary classifier's output.
                yield from _iterate_tensors(item, key or name, depth + 1)


def _list_items(value: object) -> list[tuple[str, object]]:
    if isinstance(value, Mapping):
        return [(str(key), item) for key, item in value.items()]
    if isinstance(value, tuple | list):
        return list(zip(getattr(value, "_fields", [""] * len(value)), value, strict=True))
    names = getattr(value, "__dict__", None) or getattr(value, "__slots__", ())
    return [(name, getattr(value, name, None)) for name in names]
