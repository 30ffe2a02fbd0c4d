"""One interface to any classifier: images in [0, 1] in, a tensor of logits out."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mhui_core.models.isolation import is_stateless, isolate_model, list_layers
from mhui_core.models.outputs import extract_logits
from mhui_core.utils.checks import check_logits, promote_to_float32
from mhui_core.utils.hardware import get_model_device

Preprocess = Callable[[Tensor], Tensor]


class ClassifierAdapter(nn.Module):
    """Maps images, (batch, channels, height, width) in [0, 1], to logits, (batch, classes).

    Images may have any floating-point dtype and memory layout. Logits are float32, or float64 for
    a double-precision `model`. Each call applies `preprocess`, runs `model` in evaluation mode
    with frozen weights, and leaves it unchanged.
    """

    classifier: nn.Module
    preprocess: Preprocess | None
    _original: ClassifierAdapter | None

    def __init__(self, model: nn.Module, preprocess: Preprocess | None = None) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"the model must be an nn.Module, not {type(model).__name__}")
        reject_quantized(model)
        # Not submodules, so that a parent's `train`, `to` and `requires_grad_` skip them.
        vars(self).update(classifier=unwrap_model(model), preprocess=preprocess, _original=None)
        self.training = self.is_copy = self._is_validated = False
        self._needs_isolation = True

    def adopt_copy(self, copy: nn.Module) -> ClassifierAdapter:
        """Return an adapter that owns `copy`, a frozen copy of the classifier, as a submodule."""
        adapter = ClassifierAdapter(copy, self.preprocess)
        adapter.classifier, vars(adapter)["_original"] = copy, self
        adapter.is_copy, adapter._is_validated = True, self._is_validated
        adapter._needs_isolation = not is_stateless(copy)
        return adapter

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """Yield the classifier's parameters, detached."""
        return (weight.detach() for weight in self.classifier.parameters())

    @property
    def original(self) -> ClassifierAdapter:
        """The adapter of the user's own model: this one, unless it owns a copy."""
        return self._original or self

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which the classifier computes."""
        return get_model_dtype(self.classifier)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits, (batch, classes)."""
        return promote_to_float32(self.apply_to_classifier(compute_logits, images))

    def head_logits(self, images: Tensor) -> Tensor:
        """Return (batch, heads, classes). A classifier without heads counts as one head."""
        return promote_to_float32(self.apply_to_classifier(compute_head_logits, images))

    @contextmanager
    def isolate(self) -> Iterator[None]:
        """Apply `isolate_model` to the user's modules. Each call of the adapter does so itself."""
        with ExitStack() as stack:
            if self._needs_isolation:
                stack.enter_context(isolate_model(self.classifier))
            if isinstance(self.preprocess, nn.Module):
                stack.enter_context(isolate_model(self.preprocess))
            yield

    def apply_to_classifier[Output](
        self, function: Callable[[nn.Module, Tensor], Output], images: Tensor
    ) -> Output:
        """Return `function(classifier, preprocessed images)`, with the classifier isolated."""
        with self.isolate():
            if self.preprocess is not None:
                dtype = torch.promote_types(self.dtype, torch.float32)
                images = self.preprocess(_copy_contiguous(images, dtype))
            return function(self.classifier, images)

    @torch.no_grad()
    def validate(self, images: Tensor) -> None:
        """Raise `ValueError` unless the logits of `images` are valid and deterministic."""
        if self._is_validated:
            return
        if (
            self.preprocess is not None
            or self.dtype.itemsize < 4
            or not is_stateless(self.classifier)
        ):
            images, random_state = images[:4], _get_random_state()
            logits = self(images)
            check_logits(logits.to(self.dtype))
            # A random flip, for example, often gives the same output twice.
            for _ in range(1 if _get_random_state() == random_state else 20):
                if not are_logits_close(self(images), logits, tolerance=1e-5):
                    raise ValueError(
                        "the model is stochastic: it returns different logits for the same images "
                        "in evaluation mode; make it deterministic (F.dropout, for example, "
                        "needs training=self.training)"
                    )
        self._is_validated = True

    @torch.no_grad()
    def probe(self, image_shape: tuple[int, ...]) -> Tensor:
        """Validate the model, and return its logits for `create_probe_images`, on the CPU.

        Also raises `ValueError` if an image's logits depend on the other images of its batch.
        """
        images = create_probe_images(image_shape).to(get_model_device(self))
        try:
            self.validate(images)
            logits: Tensor = self(images)
            check_logits(logits)
            in_other_batch = self(torch.cat([images[:1], 1 - images[1:] / 2]))
        except (RuntimeError, AssertionError) as error:
            raise ValueError(
                f"the classifier fails on images of shape {image_shape}; "
                f"does it need a preprocess? {error}"
            ) from error
        if not are_logits_close(in_other_batch[0], logits[0]):
            raise ValueError(
                "the model's logits for an image depend on the other images in the batch, "
                "as with BatchNorm(track_running_stats=False)"
            )
        return logits.cpu()


def adapt_classifier(model: nn.Module) -> ClassifierAdapter:
    """Return `model` if it is an adapter, and otherwise an adapter for it."""
    return model if isinstance(model, ClassifierAdapter) else ClassifierAdapter(model)


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return `model` without the wrappers of `torch.compile` and data parallelism."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_model(model.module)
    compiled = model._modules["_orig_mod"] if "_orig_mod" in model._modules else None
    return model if compiled is None else unwrap_model(compiled)


def get_model_dtype(model: nn.Module) -> torch.dtype:
    """Return the dtype of the first weight matrix or kernel of `model`, or else float32."""
    tensors = chain(model.parameters(), model.buffers())
    # Normalisation layers often stay float32 in a half-precision model.
    return next((t.dtype for t in tensors if t.is_floating_point() and t.ndim > 1), torch.float32)


def call_model(model: nn.Module, images: Tensor) -> Any:
    """Return the raw output of `model` for a contiguous copy of `images` in the model's dtype."""
    if isinstance(model, ClassifierAdapter):
        return model(images)
    return model(_copy_contiguous(images, get_model_dtype(model)))


def compute_logits(model: nn.Module, images: Tensor) -> Tensor:
    """Return the logits, (batch, classes), of `model` in its current mode and dtype."""
    logits = extract_logits(call_model(model, images), model)
    if logits.ndim == 1 and len(images) == 1:  # `squeeze()` also removes a batch axis of size 1.
        return logits[None]
    return logits.flatten(1) if logits.shape[2:] == (1, 1) else logits


def compute_head_logits(model: nn.Module, images: Tensor) -> Tensor:
    """Return `model.head_logits(images)`, or the logits as the only head: (batch, 1, classes)."""
    method = getattr(model, "head_logits", None)
    return method(images) if callable(method) else compute_logits(model, images)[:, None]


def _copy_contiguous(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Models may call `view` on their input, or normalise it in place."""
    return images.to(dtype, memory_format=torch.contiguous_format, copy=True)


def reject_quantized(model: nn.Module) -> None:
    """Raise `ValueError` if `model` has quantized layers or integer weights."""
    for layer in list_layers(model):
        weight = layer._parameters["weight"] if "weight" in layer._parameters else None
        package = type(layer if weight is None else weight).__module__
        has_integers = weight is not None and weight.dtype in (torch.int8, torch.uint8)
        if has_integers or ".quantized." in package or package.startswith("torchao."):
            raise ValueError(
                f"the model has a quantized {type(layer).__name__} layer, and so no gradient; "
                "pass the floating-point model from before quantization"
            )


def _get_random_state() -> tuple[object, ...]:
    generators = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        generators += torch.cuda.get_rng_state_all()
    numpy_state: Any = np.random.get_state()
    return random.getstate(), numpy_state[2], *(state.numpy().tobytes() for state in generators)


def create_probe_images(image_shape: tuple[int, ...]) -> Tensor:
    """Return three fixed images, (3, channels, height, width).

    Saved detectors hold their logits. `RandomState` has the same stream in every NumPy release.
    """
    generator = np.random.RandomState(0)
    colors, noise = generator.rand(3, image_shape[0], 1, 1), generator.rand(3, *image_shape)
    return torch.from_numpy(0.6 * colors + 0.4 * noise).float()


def are_logits_close(actual: Tensor, expected: Tensor, tolerance: float = 0.01) -> bool:
    """Return whether all differences are within `tolerance` × the largest expected magnitude.

    The default allows for the rounding of another device.
    """
    bound = tolerance * expected.abs().max().item()
    return actual.shape == expected.shape and torch.allclose(
        actual.to(expected), expected, 0, bound
    )
