"""Trace a fitted detector into a self-contained module for `torch.export` and ONNX."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchvision import transforms
from torchvision.transforms import v2

from mhui_core.models.adapter import create_probe_images
from mhui_detector.method import DetectionMethod


class DetectorModule(nn.Module):
    """A classifier and its detector, as the graph `traced` from images to scores and logits."""

    def __init__(self, traced: nn.Module, threshold: float) -> None:
        super().__init__()
        self.traced, self.threshold = traced, threshold

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, (batch, classes), the scores, (batch,), and the flags, (batch,).

        `images` is float32 in [0, 1], (batch, channels, height, width), at the detector's shape.
        """
        scores, logits = self.traced(images)
        # A graph cannot raise an error, so a NaN score is flagged.
        return logits, scores, (scores > self.threshold) | scores.isnan()


class _Examination(nn.Module):
    """Does not register the method's modules, so that their weights are traced as constants."""

    def __init__(self, examine: Callable[[Tensor], tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.examine = examine

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        scores, logits = self.examine(images)
        return scores.to(images.device), logits[:, -1]


class _PortableFunctions(TorchFunctionMode):
    """Replaces the baselines' functions that ONNX lacks by elementary ones."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        replacements: dict[Any, Any] = {
            torch.cdist: _compute_distances,
            torch.digamma: _compute_digamma,
        }
        return replacements.get(func, func)(*args, **(kwargs or {}))


def _compute_distances(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = "") -> Tensor:
    """Equivalent to `torch.cdist`."""
    distances: Tensor = torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, dim=-1)
    return distances


def _compute_digamma(values: Tensor) -> Tensor:
    """Return ψ(`values`) within 1e-10, by ten steps of its recurrence and its asymptotic series.

    The result is NaN for values that are not positive.
    """
    shifted = values.where(values > 0, torch.nan) + 10
    square = shifted.reciprocal().square()
    series = shifted.log() - 0.5 / shifted - square * (1 / 12 - square * (1 / 120 - square / 252))
    return series - sum((values + step).reciprocal() for step in range(10))


@torch.inference_mode(False)
@torch.no_grad()
def export_method(method: DetectionMethod, threshold: float) -> DetectorModule:
    """Return a module with copies of the weights of `method`, which flags above `threshold`.

    Raises ValueError if `method` or its classifier cannot be traced for every batch size.
    """
    images = create_probe_images(method.image_shape).to(method.device)
    examination = _Examination(method.examine)
    try:
        # torchvision's first `normalize` branches on a tensor's values, and its successor does not.
        with (
            patch.object(transforms.functional, "normalize", v2.functional.normalize),
            _PortableFunctions(),
        ):
            program = torch.export.export(
                examination, (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
            )
        module = DetectorModule(_copy_graph(program.module(check_guards=False)), threshold).eval()
        for batch in (images[:1], images[1:]):
            torch.testing.assert_close(
                module.traced(batch), examination(batch), rtol=1e-2, atol=1e-2
            )
    except Exception as error:  # Tracing runs the user's code, which may raise anything.
        reason = str(error).strip().partition("\n")[0]
        raise ValueError(
            f"{type(method).__name__} or its classifier cannot be exported; both must use only "
            "torch operations, with no branch on a tensor's values, and x.shape[0] for len(x) "
            f"({type(error).__name__}: {reason})"
        ) from error
    return module


def _copy_graph(traced: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Return a plain module with the graph of `traced`, and copies of its constants as buffers.

    `traced` itself rejects `eval()`, and shares memory with the classifier.
    """
    root = nn.Module()
    for index, node in enumerate(traced.graph.find_nodes(op="get_attr")):
        value, node.target = attrgetter(node.target)(traced), f"constant_{index}"
        if isinstance(value, Tensor):
            root.register_buffer(node.target, value.detach().clone())
        else:
            root.add_module(node.target, value)
    return torch.fx.GraphModule(root, traced.graph)
