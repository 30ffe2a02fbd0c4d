"""The robust head: an adversarially trained network that checks the classifier's prediction."""

from copy import deepcopy

from safetensors.torch import load_file
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_core.methods.adversarial_training import AdversarialTraining
from mhui_core.models.adapter import ClassifierAdapter, Preprocess, compute_logits
from mhui_core.models.builders import build_backbone
from mhui_core.registry import ASSETS_DIRECTORY
from mhui_core.training.classifier import train_classifier
from mhui_core.training.recipes import Recipe
from mhui_detector.method import count_pixels

BUNDLED_WEIGHTS = ASSETS_DIRECTORY / "robust.safetensors"
BUNDLED_WIDTH, BUNDLED_CLASSES, BUNDLED_IMAGE_SHAPE = 0.5, 10, (3, 32, 32)
FINE_TUNING_STEPS = 2
# Pixels per training batch: 64 images of 32×32, and never fewer than `MIN_BATCH_SIZE`.
BATCH_PIXELS, MIN_BATCH_SIZE = 2**16, 16


class TrainableCopy(nn.Module):
    """A float32 copy of the classifier behind `adapter`, for images in [0, 1]."""

    preprocess: Preprocess | None

    def __init__(self, adapter: ClassifierAdapter) -> None:
        super().__init__()
        try:
            self.model = deepcopy(adapter.classifier).float()
        except (RuntimeError, TypeError) as error:
            raise ValueError(f'method="robust" must copy the classifier: {error}') from error
        vars(self)["preprocess"] = adapter.preprocess  # The user's module is not trained or saved.

    def forward(self, images: Tensor) -> Tensor:
        inputs = self.preprocess(images.clone()) if self.preprocess else images
        return compute_logits(self.model, inputs)


def load_bundled_network() -> nn.Module:
    """Return the CIFAR-10 network that `params/robust.yaml` trains."""
    network = build_backbone("resnet18", BUNDLED_CLASSES, width=BUNDLED_WIDTH)
    network.load_state_dict(load_file(BUNDLED_WEIGHTS))
    return network


def fine_tune_network(
    network: nn.Module, images: Images, *, eps: float, epochs: int, seed: int
) -> None:
    """Train `network` in place for `epochs` on `images` and their PGD copies within `eps`."""
    recipe = Recipe(
        epochs=epochs,
        batch_size=max(MIN_BATCH_SIZE, BATCH_PIXELS // count_pixels(images)),
        optimizer="adamw",
        learning_rate=5e-4,
        weight_decay=0.05,
        schedule="smooth_one_cycle",
        cycle_fraction=0.9,
    )
    method = AdversarialTraining(network.requires_grad_(), eps=eps, steps=FINE_TUNING_STEPS)
    # A mirrored image may belong to another class.
    train_classifier(method, images, recipe, flip=False, seed=seed)
