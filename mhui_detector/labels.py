"""Replace missing labels by the classifier's predictions, and reject labels that do not match."""

import torch
from torch import Tensor, nn

from mhui_core.data.images import Images
from mhui_core.utils.checks import check_labels
from mhui_core.utils.hardware import get_model_device
from mhui_detector.method import check_finite, count_pixels, get_chunk_size
from mhui_detector.sources import UNLABELLED

MIN_CHECKED_IMAGES, MAX_CHECKED_IMAGES = 16, 256
# Labels are misnumbered if renumbering the classes would raise the accuracy by more than this.
MAX_RENUMBERING_GAIN = 0.3


def complete_labels(classifier: nn.Module, images: Images) -> Images:
    """Return the shuffled `images` with the predictions of `classifier` for missing labels.

    Raises ValueError if their labels plainly are not the classifier's class indices.
    """
    labels, is_missing = images.labels.clone(), images.labels == UNLABELLED
    if len(indices := (~is_missing).nonzero()[:MAX_CHECKED_IMAGES, 0]):
        probabilities = _predict_logits(classifier, images, indices).softmax(1)
        check_labels(labels[~is_missing], int((~is_missing).sum()), probabilities.shape[1])
        check_label_agreement(labels[indices], probabilities)
    if len(indices := is_missing.nonzero()[:, 0]):
        labels[indices] = _predict_logits(classifier, images, indices).argmax(1)
    return Images(images.pixels, labels)


def check_label_agreement(labels: Tensor, probabilities: Tensor) -> None:
    """Raise ValueError if `labels`, (images,), contradict `probabilities`, (images, classes).

    Low accuracy alone is no reason, since a weak classifier has that with the right labels.
    """
    image_count, class_count = probabilities.shape
    confidences, predictions = probabilities.max(1)
    accuracy = _compute_fraction(predictions == labels)
    if image_count < MIN_CHECKED_IMAGES or accuracy > 0.7:
        return
    chance = _compute_fraction(predictions[:, None] == labels)
    standard_error = (max(chance * (1 - chance), 1 / image_count) / image_count) ** 0.5
    is_at_chance = accuracy < chance + 2 * standard_error
    # An untrained classifier has near-uniform probabilities, or predicts a single class.
    is_trained = (
        confidences.mean() > min(10 / class_count, (1 + 1 / class_count) / 2)
        and predictions.bincount().max() < 0.8 * image_count
    )
    # The upper confidence bound of the accuracy is a small part of what the classifier claims.
    excess_bound = accuracy - chance + 2 * standard_error
    is_unrelated = is_at_chance and excess_bound < (confidences.mean() - chance) / 3
    is_misnumbered = (
        _estimate_renumbered_accuracy(labels, predictions) > accuracy + MAX_RENUMBERING_GAIN
    )
    # Such as a data set's own numbering of a few of the classifier's classes.
    is_other_range = (
        labels.max() < class_count / 10 and _compute_fraction(predictions > labels.max()) > 0.9
    )
    if (is_trained and (is_unrelated or is_misnumbered)) or (is_at_chance and is_other_range):
        raise ValueError(
            f"the labels do not match the classifier: they span {int(labels.min())} to "
            f"{int(labels.max())} of its {class_count} classes, and agree with {accuracy:.0%} of "
            "its predictions; pass its own class indices, or the images without labels"
        )


def _estimate_renumbered_accuracy(labels: Tensor, predictions: Tensor) -> float:
    """Return the leave-one-out accuracy of mapping each label to its commonest prediction.

    Where several labels share that prediction, only the label with the most such images counts.
    """
    classes, label_indices = labels.unique(return_inverse=True)
    counts = torch.zeros(len(classes), int(predictions.max()) + 2)
    counts.index_put_((label_indices, predictions), torch.ones(len(labels)), accumulate=True)
    top = counts.topk(2, dim=1)
    hit_counts = top.values[:, 0] * (top.values[:, 0] > top.values[:, 1] + 1)
    by_prediction = counts.new_zeros(counts.shape[1])
    by_prediction.scatter_reduce_(0, top.indices[:, 0], hit_counts, "amax")
    return float(by_prediction.sum()) / len(labels)


def _compute_fraction(mask: Tensor) -> float:
    return mask.float().mean().item()


@torch.no_grad()
def _predict_logits(classifier: nn.Module, images: Images, indices: Tensor) -> Tensor:
    """Return the logits of `images[indices]` on the CPU, without copying all those images."""
    device = get_model_device(classifier)
    chunks = indices.split(get_chunk_size(device, count_pixels(images)))
    logits = torch.cat([classifier(images[chunk].to(device).floats()) for chunk in chunks])
    check_finite(logits)
    return logits.cpu()
