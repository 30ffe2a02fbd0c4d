"""Replay a training step as one CUDA graph, which saves launching each of its kernels."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor


class CapturedStep:
    """Computes `step(indices)`: eagerly in the first call, and by graph replay in later ones.

    `indices` must keep their shape. `step` must not synchronise with `device`, and its Python
    code runs only in the first two calls.
    """

    def __init__(self, step: Callable[[Tensor], Tensor], device: torch.device) -> None:
        self._step, self._stream = step, _get_capture_stream(device)
        self._graph = torch.cuda.CUDAGraph()
        self._indices: Tensor | None = None
        self._loss: Tensor | None = None

    def __call__(self, indices: Tensor) -> Tensor:
        with torch.cuda.device(indices.device):
            if self._indices is None:
                self._indices = indices.clone()
                return self._warm_up(indices)
            self._indices.copy_(indices)
            if self._loss is None:
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._loss = self._step(self._indices)
            self._graph.replay()
            return self._loss.clone()

    def _warm_up(self, indices: Tensor) -> Tensor:
        """Allocate the optimizer's state and the stream's workspaces, which a capture cannot."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*constructed with capturable=True")
            loss = self._step(indices)
        torch.cuda.current_stream().wait_stream(self._stream)
        return loss


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One per device, since cuBLAS keeps a workspace for every stream that it has used."""
    return torch.cuda.Stream(device)
