"""What all attacks share: input validation, the classifier adapter, precision and ε lists."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any, cast

import torch
from torch import Tensor, nn

from mhui_core.models.adapter import ClassifierAdapter, adapt_classifier
from mhui_core.models.isolation import is_stateless
from mhui_core.utils.checks import check_epsilon, check_images, promote_to_float32
from mhui_core.utils.contexts import use_float32_gradients

Attack = Callable[..., Tensor]
Epsilon = float | Sequence[float]


def define_attack[Function: Attack](attack: Function) -> Function:
    """Decorate `attack`, so that it receives an adapter and validated float32 or float64 images."""

    @wraps(attack)
    def run_adapted(model: Any, images: Tensor, labels: Tensor, **options: Any) -> Tensor:
        if isinstance(options.get("eps"), Sequence) and not _accepts_list(run_adapted):
            raise TypeError("eps must be a number for this attack; run_attack takes a list")
        adapter = adapt_classifier(model)
        with prepare_attack(adapter, images, options.get("eps")) as inputs:
            labels = labels.clone() if isinstance(labels, Tensor) else labels
            return cast_like(attack(adapter, inputs, labels, **options), images)

    vars(run_adapted)["is_adapted"] = True
    return cast(Function, run_adapted)


def accept_epsilon_list[Function: Attack](attack: Function) -> Function:
    """Mark `attack` as returning (ε, batch, channels, height, width) for a list as `eps`."""
    vars(attack)["accepts_epsilon_list"] = True
    return attack


def _accepts_list(attack: Attack) -> bool:
    return getattr(attack, "accepts_epsilon_list", False)


def run_attack(
    attack: Attack,
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    epsilons: Sequence[float | None],
    **options: Any,
) -> Iterator[Tensor]:
    """Yield `attack(model, images, labels, eps=eps, **options)` for each of `epsilons`.

    FGSM, and any other attack that accepts a list, is called only once. A user's function gets
    the same adapter and validation as the built-in attacks, and its results are validated too.
    """
    function = attack.func if isinstance(attack, partial) else attack
    name = getattr(function, "__name__", type(function).__name__)
    if not getattr(function, "is_adapted", False):
        attack = define_attack(attack)
    run = partial(attack, adapt_classifier(model), images, labels, **options)
    is_shared = _accepts_list(function) and None not in epsilons
    for adversarial in run(eps=list(epsilons)) if is_shared else (run(eps=e) for e in epsilons):
        try:
            check_images(adversarial)
        except ValueError as error:
            raise ValueError(f"attack {name!r} returned invalid images: {error}") from error
        yield adversarial


@contextmanager
def prepare_attack(model: object, images: Tensor, eps: Epsilon | None) -> Iterator[Tensor]:
    """Validate the arguments, enable gradients, and yield a copy of `images` in full precision."""
    check_images(images)
    if isinstance(eps, Sequence) and not eps:
        raise ValueError("eps is an empty list")
    for value in eps if isinstance(eps, Sequence) else [eps]:
        if value is not None:
            check_epsilon(value)
    with use_float32_gradients(images.device), ExitStack() as stack:
        inputs = promote_to_float32(images.detach()).clone(memory_format=torch.contiguous_format)
        if isinstance(model, ClassifierAdapter):
            model.validate(inputs)
            if not is_stateless(model.classifier):
                # With activation checkpointing, the backward pass runs the model too.
                stack.enter_context(model.isolate())
        yield inputs


def cast_like(adversarial: Tensor, images: Tensor) -> Tensor:
    """Return `adversarial` in the dtype of `images`, never rounded away from `images`."""
    if not isinstance(adversarial, Tensor) or adversarial.shape[-4:] != images.shape:
        actual = getattr(adversarial, "shape", type(adversarial).__name__)
        raise ValueError(f"an attack must return a tensor of shape {images.shape}, not {actual}")
    images, adversarial = images.detach(), adversarial.detach()
    rounded = adversarial.to(images).contiguous()
    if images.dtype.itemsize >= 4:
        return rounded
    exceeds = (rounded.float() - images).abs() > (adversarial - images).abs()
    return torch.where(exceeds, rounded.nextafter(images), rounded)


def take_step(images: Tensor, direction: Tensor, size: Epsilon) -> Tensor:
    """Return `images` + `size`·`direction` clipped to [0, 1], stacked if `size` is a list."""
    if isinstance(size, Sequence):
        return torch.stack([take_step(images, direction, value) for value in size])
    return images.add(direction, alpha=size).clamp(0, 1)


def pad_batch(images: Tensor) -> Tensor:
    """On CUDA, append copies of the first image until the batch has one of a few sizes.

    An attack that drops finished images has a new batch size at most steps, and cuDNN builds an
    execution plan per layer for each size.
    """
    if not images.is_cuda:
        return images
    multiple = max(16, 2 ** len(images).bit_length() // 8)
    return torch.cat([images, images[:1].detach().expand(-len(images) % multiple, -1, -1, -1)])


def compute_input_gradient(loss: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
    """Return the gradient of `loss(images).sum()`. Does not synchronise with the device."""
    with use_float32_gradients(images.device), require_gradient():
        images = images.detach().clone().requires_grad_()
        return torch.autograd.grad(loss(images).sum(), images)[0]


@contextmanager
def require_gradient() -> Iterator[None]:
    """Turn autograd's errors into a `ValueError` that names the cause."""
    try:
        yield
    except RuntimeError as error:
        if not re.search("grad|derivative|differentiated|backward", str(error)):
            raise
        raise ValueError(
            "the model has no gradient with respect to its input, as after detach(), no_grad() or "
            f"a conversion to NumPy; remove that step, or use attacks.square. torch: {error}"
        ) from error


def check_gradient(gradient: Tensor) -> None:
    """Raise `ValueError` if following `gradient` would return the images unchanged."""
    if gradient.isnan().any():
        raise ValueError("the model's gradient with respect to its input contains NaN")
    if not gradient.any():
        raise ValueError(
            "the model's gradient with respect to its input is zero for every image, as after "
            "rounding or thresholding; remove that step, or use attacks.square"
        )
