"""CW and DeepFool from foolbox, and APGD and Square from AutoAttack. They need `mhui[attacks]`.

An image is returned unchanged if it is already misclassified, or if CW, APGD or Square fails on
it. The libraries' default budgets take hours on a CPU, so the defaults here are smaller.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
lazy from foolbox.attacks.carlini_wagner import L2CarliniWagnerAttack
lazy from foolbox.attacks.deepfool import L2DeepFoolAttack
lazy from foolbox.models.pytorch import PyTorchModel
lazy from pyautoattack.autopgd_base import APGDAttack
lazy from pyautoattack.square import SquareAttack

from mhui_core.attacks.base import Epsilon, accept_epsilon_list, define_attack, pad_batch
from mhui_core.attacks.gradient import compute_gradient_sign
from mhui_core.utils.checks import check_labels, check_logits, check_positive
from mhui_core.utils.contexts import use_seed


@accept_epsilon_list
@define_attack
def carlini_wagner(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    eps: Epsilon | None = None,
    steps: int = 40,
    searches: int = 3,
    confidence: float = 0.5,
    constant: float = 0.1,
    step_size: float = 0.005,
) -> Tensor:
    """Return the nearest images in L2 at which a wrong class has a logit margin of `confidence`.

    Carlini and Wagner (2017). Each of the `searches` takes `steps` Adam steps of `step_size` with
    another weight on the misclassification, starting from `constant`. With `confidence=0`, rounding
    to 8 bits undoes the attack. `eps`, if given, clips the final perturbation.
    """
    check_positive(steps=steps, searches=searches)
    with _require_attacks_extra():
        attack = L2CarliniWagnerAttack(
            binary_search_steps=searches,
            steps=steps,
            stepsize=step_size,
            confidence=confidence,
            initial_const=constant,
            abort_early=False,  # It tests the whole batch's loss, which Adam's first steps raise.
        )
    return _run_minimum_norm(attack, model, images, labels, eps)


@accept_epsilon_list
@define_attack
def deepfool(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    *,
    eps: Epsilon | None = None,
    steps: int = 50,
    overshoot: float = 0.5,
) -> Tensor:
    """Return the result of up to `steps` L2 steps to the nearest linearised decision boundary.

    Moosavi-Dezfooli et al. (2016). The perturbation is scaled by 1 + `overshoot`, so that it
    survives rounding to 8 bits. `eps`, if given, clips the final perturbation.
    """
    check_positive(steps=steps)
    with _require_attacks_extra():
        attack = L2DeepFoolAttack(steps=steps, overshoot=overshoot)
    return _run_minimum_norm(attack, model, images, labels, eps)


@define_attack
def apgd(
    model: nn.Module, images: Tensor, labels: Tensor, *, eps: float, steps: int = 30
) -> Tensor:
    """Return `steps` of PGD with momentum and adaptive step sizes (Croce and Hein, 2020)."""
    check_positive(steps=steps)
    with _require_attacks_extra():
        attack = APGDAttack(_Float32Logits(model), eps=eps, n_iter=steps)
    return _attack_correct(model, images, labels, partial(_run_autoattack, attack))


@define_attack
def square(
    model: nn.Module, images: Tensor, labels: Tensor, *, eps: float, queries: int = 1000
) -> Tensor:
    """Return the result of a random search over squares of ±`eps` (Andriushchenko et al., 2020).

    It takes up to `queries` forward passes, and no gradient.
    """
    check_positive(queries=queries)
    with _require_attacks_extra():
        attack = SquareAttack(_Float32Logits(model), eps=eps, n_queries=queries)
    run = partial(_run_autoattack, attack)
    return _attack_correct(model, images, labels, run, needs_gradient=False)


def _attack_correct(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    attack: Callable[[Tensor, Tensor], Tensor],
    *,
    needs_gradient: bool = True,
) -> Tensor:
    """Apply `attack` to the correctly classified images, and return the others unchanged."""
    adversarial = images.clamp(0, 1)
    logits = model(adversarial).detach()
    check_logits(logits)
    check_labels(labels, *logits.shape)
    labels = labels.to(logits.device, torch.long)
    if needs_gradient:
        compute_gradient_sign(model, adversarial[:4], labels[:4])
    if (is_correct := logits.argmax(1) == labels).any():
        result = attack(adversarial[is_correct].float(), labels[is_correct])
        adversarial[is_correct] = result.detach().to(adversarial)
    return adversarial


def _run_minimum_norm(
    attack: Any, model: nn.Module, images: Tensor, labels: Tensor, eps: Epsilon | None
) -> Tensor:
    adversarial = _attack_correct(model, images, labels, partial(_run_foolbox, attack, model))
    return _clip_perturbation(adversarial, images, eps)


def _run_foolbox(attack: Any, model: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
    wrapped = PyTorchModel(_Float32Logits(model), bounds=(0, 1), device=images.device)
    adversarial = attack.run(wrapped, images, labels)
    # Where CW finds nothing it returns a black image, which would count as a success.
    return torch.where(adversarial.any((1, 2, 3), keepdim=True), adversarial, images)


def _run_autoattack(attack: Any, images: Tensor, labels: Tensor) -> Tensor:
    attack.seed = int(torch.randint(2**31, ()))
    with use_seed(attack.seed):  # The attack reseeds torch's global generator.
        adversarial: Tensor = attack.perturb(images, labels)
    return adversarial


class _Float32Logits(nn.Module):
    """Both libraries mix the logits with float32 tensors of their own."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, images: Tensor) -> Tensor:
        logits: Tensor = self.model(pad_batch(images))
        return logits[: len(images)].float()


def _clip_perturbation(adversarial: Tensor, images: Tensor, eps: Epsilon | None) -> Tensor:
    if isinstance(eps, Sequence):
        return torch.stack([_clip_perturbation(adversarial, images, value) for value in eps])
    return adversarial if eps is None else adversarial.clamp(images - eps, images + eps)


@contextmanager
def _require_attacks_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        package = str(error.name).partition(".")[0]
        raise ModuleNotFoundError(
            f"{package} is not installed; install MH-UI's extra: pip install '.[attacks]'"
        ) from error
