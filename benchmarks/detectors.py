"""Benchmark cases that score images: the detector, its classifier alone, and pytorch-ood."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from PIL import Image
from pytorch_ood.detector import Gram, MultiMahalanobis
from torch import Tensor, nn

import mhui_core as mh
from benchmarks.project import prepare_command
from benchmarks.timing import Task
from benchmarks.workloads import load_images

Scorer = Callable[[Tensor], Tensor]
FIT_IMAGE_COUNT = 600


def prepare_scoring(build_scorer: Callable[[str], Scorer], name: str, batch_size: int) -> Task:
    images, scorer = load_images(min(256, 50 * batch_size)).floats(), build_scorer(name)

    @torch.no_grad()
    def score_batches(images: Tensor) -> list[Tensor]:
        return [scorer(batch) for batch in images.split(batch_size)]

    score_batches(images[:batch_size])
    return partial(score_batches, images)


def prepare_fit(name: str) -> Task:
    images = load_images(10_000)
    # The sample has 5,000 images, and a fit keeps duplicates on one side of its split.
    images.pixels[5000:] = images.pixels[5000:].flip(2)
    return partial(mh.Detector(mh.load_pretrained(name)).fit, images)


def prepare_detect_command(name: str) -> Task:
    directory = TemporaryDirectory()
    for index, pixels in enumerate(load_images(10_000).pixels.numpy()):
        Image.fromarray(pixels).save(Path(directory.name, f"{index}.png"))
    return lambda: prepare_command("detect", directory.name, "--detector", name, check=True)()


def _load_classifier(name: str) -> nn.Module:
    return mh.load_pretrained(name).backbone.to(memory_format=torch.contiguous_format)


def _load_detector(name: str) -> Scorer:
    return mh.Detector.pretrained(name).score


def _load_attack_head(name: str) -> Scorer:
    """The time of a score does not depend on how well the head is fitted."""
    return _fit_method("attack_head", name, epochs=1)


def _fit_method(method: str, name: str, epochs: int | None = None) -> Scorer:
    detector = mh.Detector(mh.load_pretrained(name), method=method)
    return detector.fit(load_images(FIT_IMAGE_COUNT), epochs=epochs, evaluate=False).score


def _fit_pytorch_ood(build: Callable[[list[nn.Module], nn.Module], Any], name: str) -> Scorer:
    """With the library's defaults, on the stem and each stage or Inception block."""
    stages = [nn.Sequential()]
    for layer in _load_classifier(name).children():
        stages[-1].append(layer)
        if list(layer.parameters()):
            stages.append(nn.Sequential())
    *layers, head, _ = stages
    batches = load_images(FIT_IMAGE_COUNT).iterate_batches(100, torch.device("cpu"))
    detector = build(list(layers), head).fit([(x.contiguous(), labels) for x, labels in batches])
    scorer: Scorer = detector.predict
    return scorer


def _build_gram(layers: list[nn.Module], head: nn.Module) -> Gram:
    return Gram(head, layers, num_classes=10)


def _build_mahalanobis(layers: list[nn.Module], _head: nn.Module) -> MultiMahalanobis:
    return MultiMahalanobis(layers)


SCORERS: dict[str, Callable[[str], Scorer]] = {
    "detector": _load_detector,
    "attack head alone": _load_attack_head,
    "classifier alone": _load_classifier,
    "MultiMahalanobis": partial(_fit_pytorch_ood, _build_mahalanobis),
    "Gram": partial(_fit_pytorch_ood, _build_gram),
    "MultiMahalanobis, ours": partial(_fit_method, "multi_mahalanobis"),
    "Gram, ours": partial(_fit_method, "gram"),
}
