"""Train the attack head's network: its encoder on crops, then its last layers on whole images."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from mhui_core.training.loop import run_training_loop
from mhui_core.training.recipes import Recipe
from mhui_detector.attack_head.crops import iterate_crop_batches, view_crops
from mhui_detector.attack_head.examples import Examples
from mhui_detector.attack_head.network import AttackNetwork
from mhui_detector.attack_head.post_processing import KINDS, PRISTINE
from mhui_detector.attack_head.sources import Sources

WHITENING_CROP_COUNT = 1000
PAIRS_PER_IMAGE = 2
# A small data set needs as many steps, and new combinations of its images supply the examples.
MIN_PAIRS_PER_EPOCH, MIN_PAIR_PIXELS_PER_EPOCH = 1280, 2**20
# A longer run takes larger batches and not more steps than this, which suits a GPU.
MAX_STEP_COUNT, MIN_PAIRS_PER_BATCH, MAX_PAIRS_PER_BATCH = 4000, 32, 256
ENCODER_LEARNING_RATE, ENCODER_KIND_WEIGHT = 0.012, 0.3
OUTPUT_LEARNING_RATE, OUTPUT_KIND_WEIGHT = 0.005, 0.6
OUTPUT_EPOCHS, OUTPUT_STEPS_PER_EPOCH, MIN_OUTPUT_BATCH_SIZE = 15, 80, 64
# Attacks at the decision boundary count less, or clean images near that boundary would get the
# highest scores.
BOUNDARY_WEIGHT = 0.4
# Pristine images from `simulate_cameras` are one more kind, after those in `KINDS`.
SIMULATED_CAMERA, KIND_COUNT = len(KINDS), len(KINDS) + 1


def train_encoder(network: AttackNetwork, sources: Sources, *, epochs: int, seed: int) -> None:
    """Train `network` on pairs of crops from `sources`, without head statistics.

    An epoch has `PAIRS_PER_IMAGE` pairs per source image, or more for a small data set.
    """
    crops = view_crops(sources.images)
    indices = tuple(torch.randint(count, (WHITENING_CROP_COUNT,)) for count in crops.shape[:3])
    network.fit_whitening(crops[indices].float() / 255)
    min_pair_count = min(MIN_PAIRS_PER_EPOCH, MIN_PAIR_PIXELS_PER_EPOCH // crops.shape[-2:].numel())
    pair_count = max(PAIRS_PER_IMAGE * len(crops), min_pair_count)
    batch_size = min(
        MAX_PAIRS_PER_BATCH, max(MIN_PAIRS_PER_BATCH, epochs * pair_count // MAX_STEP_COUNT)
    )
    batches = iterate_crop_batches(sources, batch_size)
    is_adversarial = torch.arange(2 * batch_size, device=crops.device) % 2 == 1

    def compute_loss(_indices: Tensor, _epoch: int) -> Tensor:
        pairs, kinds = next(batches)
        outputs = network.classify(network.encode(pairs.flatten(0, 1)), None)
        kinds = kinds[:, None].expand(-1, 2).flatten()
        return _compute_losses(*outputs, is_adversarial, kinds, ENCODER_KIND_WEIGHT).mean()

    recipe = _create_recipe(epochs, batch_size, ENCODER_LEARNING_RATE)
    run_training_loop(
        network,
        compute_loss,
        pair_count,
        recipe,
        validate=dict,
        seed=seed,
        checkpoint=None,
        title="Attack head",
    )


def train_output(network: AttackNetwork, batches: Iterable[Examples], *, seed: int) -> None:
    """Train the layers after `network`'s encoder on `batches` of examples, and align the kinds."""
    with torch.no_grad():
        rows = [(network.encode(batch.images), *batch[1:]) for batch in batches]
    features, statistics, kinds, is_adversarial, is_simulated = map(
        torch.cat, zip(*rows, strict=True)
    )
    kinds = kinds.masked_fill(is_simulated & (kinds == PRISTINE), SIMULATED_CAMERA)
    weights = 1 - (1 - BOUNDARY_WEIGHT) * is_adversarial * statistics[:, -1] ** (1 / 3)

    def compute_loss(indices: Tensor, _epoch: int) -> Tensor:
        outputs = network.classify(features[indices], statistics[indices])
        losses = _compute_losses(
            *outputs, is_adversarial[indices], kinds[indices], OUTPUT_KIND_WEIGHT
        )
        return (weights[indices] * losses).mean()

    batch_size = max(MIN_OUTPUT_BATCH_SIZE, len(features) // OUTPUT_STEPS_PER_EPOCH)
    recipe = _create_recipe(OUTPUT_EPOCHS, batch_size, OUTPUT_LEARNING_RATE)
    title = "Attack head's output"
    run_training_loop(
        network,
        compute_loss,
        len(features),
        recipe,
        validate=dict,
        seed=seed,
        checkpoint=None,
        title=title,
    )
    with torch.no_grad():
        log_odds, _ = network.classify(features, statistics)
    network.alignment.fit(log_odds[~is_adversarial], kinds[~is_adversarial])


def _compute_losses(
    log_odds: Tensor, kind_logits: Tensor, is_adversarial: Tensor, kinds: Tensor, kind_weight: float
) -> Tensor:
    """Return the loss per example.

    Only benign examples teach the kinds. The network thus names the likeliest benign explanation
    of any image; otherwise it would take a codec's faint noise for an attack on a pristine file.
    """
    losses = F.binary_cross_entropy_with_logits(log_odds, is_adversarial.float(), reduction="none")
    kind_losses = F.cross_entropy(kind_logits, kinds, reduction="none")
    return losses + kind_weight * ~is_adversarial * kind_losses


def _create_recipe(epochs: int, batch_size: int, learning_rate: float) -> Recipe:
    return Recipe(
        epochs=epochs,
        batch_size=batch_size,
        optimizer="adamw",
        learning_rate=learning_rate,
        weight_decay=0.05,
        schedule="smooth_one_cycle",
        cycle_fraction=0.9,
        reduced_precision=False,
    )
