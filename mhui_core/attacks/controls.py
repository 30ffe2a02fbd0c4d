"""Controls, which show what a detection result under FGSM or PGD depends on."""

import torch
from torch import Tensor, nn
from torchvision.models.googlenet import Inception

from mhui_core.attacks.base import Epsilon, accept_epsilon_list, define_attack, take_step
from mhui_core.attacks.gradient import compute_gradient_sign, pgd
from mhui_core.models.adapter import adapt_classifier, compute_head_logits
from mhui_core.models.builders import load_pretrained_backbone
from mhui_core.utils.contexts import use_seed


@accept_epsilon_list
@define_attack
def noise(model: nn.Module, images: Tensor, labels: Tensor, *, eps: Epsilon) -> Tensor:
    """Return `images` ± `eps` with random signs: FGSM's magnitude without its direction."""
    signs = 2 * torch.randint(2, images.shape) - 1
    return take_step(images, signs.to(images), eps)


@accept_epsilon_list
@define_attack
def fgsm_heads(model: nn.Module, images: Tensor, labels: Tensor, *, eps: Epsilon) -> Tensor:
    """Return FGSM against the mean prediction of all heads of `model`, a `MultiHead`."""

    def compute_mean_logits(inputs: Tensor) -> Tensor:
        return compute_head_logits(model, inputs).log_softmax(-1).logsumexp(1)

    return take_step(images, compute_gradient_sign(compute_mean_logits, images, labels), eps)


@accept_epsilon_list
@define_attack
def fgsm_transfer(model: nn.Module, images: Tensor, labels: Tensor, *, eps: Epsilon) -> Tensor:
    """Return FGSM against the bundled CIFAR-10 ResNet-18, whatever the gradient of `model`."""
    surrogate = load_pretrained_backbone("resnet18").to(images.device)
    return take_step(images, compute_gradient_sign(surrogate, images, labels), eps)


@define_attack
def pgd_transfer(
    model: nn.Module, images: Tensor, labels: Tensor, *, eps: float, steps: int = 20
) -> Tensor:
    """Return `steps` of PGD against a bundled CIFAR-10 network of another architecture.

    That is the ResNet-18 if `model` has inception blocks, and otherwise the GoogLeNet.
    """
    layers = adapt_classifier(model).classifier.modules()
    name = "resnet18" if any(isinstance(layer, Inception) for layer in layers) else "googlenet"
    with use_seed(0):  # Building a network draws random numbers.
        surrogate = load_pretrained_backbone(name).to(images.device)
    return pgd(surrogate, images, labels, eps=eps, steps=steps)
