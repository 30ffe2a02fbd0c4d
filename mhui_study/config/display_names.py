"""Display names and number formats for the identifiers in stored tables."""

from collections.abc import Collection, Mapping
from typing import Any

from mhui_core.registry import ATTACKS, BACKBONES, METHODS, SAMPLE_DATASET, SCORES
from mhui_detector.registry import DETECTORS

_REGISTRIES: Mapping[str, Mapping[str, Any]] = {
    "backbone": BACKBONES,
    "method": METHODS,
    "attack": ATTACKS,
    "score": SCORES,
}
_DISPLAY_NAMES = {
    "dataset": {
        SAMPLE_DATASET: "CIFAR-10 sample",
        "cifar10": "CIFAR-10",
        "cifar100": "CIFAR-100",
        "svhn": "SVHN",
        "svhn-subset": "SVHN subset",
        "cifar100-subset": "CIFAR-100 subset",
    },
    "method": {name: spec.display_name for name, spec in DETECTORS.items()}
    | {
        "mean": "Mean of the heads",
        "bundled": "Bundled classifier",
        "trained": "Classifier",
        "none": "No detector",
        "none_unrounded": "No detector, not quantized",
    },
    "score": {"max_probability": "Max.P.", "entropy": "Ent.", "precision": "α₀"},
}


def add_display_names(display_names: Mapping[str, Mapping[str, str]]) -> None:
    """Add `display_names`, by column and name, such as a stored run has for its plugins."""
    for column, names in display_names.items():
        _DISPLAY_NAMES.setdefault(column, {}).update(names)


def get_display_name(column: str, value: object) -> str:
    """Return the display name of `value` in `column`; an unregistered name is shown as it is."""
    name = str(value)
    if column in ("head", "heads"):
        return f"{column.title()} {name}"
    if name in _REGISTRIES.get(column, {}):
        return str(_REGISTRIES[column][name].display_name)
    return _DISPLAY_NAMES.get(column, {}).get(name, name)


def format_setting(dataset: str, backbone: str) -> str:
    """Return a label such as "CIFAR-10, GoogLeNet"."""
    return f"{get_display_name('dataset', dataset)}, {get_display_name('backbone', backbone)}"


def format_epsilon(paper_epsilon: float, scale: float) -> str:
    """Return `paper_epsilon` in the paper's units and in 8-bit levels; pixel ε is it / `scale`."""
    return f"ε = {paper_epsilon:.4g} ({255 * paper_epsilon / scale:.4g}/255)"


def format_epsilon_range(paper_epsilons: Collection[float]) -> str:
    """Return the count and range of `paper_epsilons`, such as "20 ε from 0.05 to 1"."""
    low, high = min(paper_epsilons), max(paper_epsilons)
    if low == high:
        return f"ε = {low:.4g}"
    return f"{len(set(paper_epsilons))} ε from {low:.4g} to {high:.4g}"


def format_seed_counts(counts: Collection[int]) -> str:
    """Return the range of `counts`, such as "1 to 3 seeds"."""
    low, high = int(min(counts)), int(max(counts))
    return f"{low} to " * (low != high) + format_count(high, "seed")


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, in the plural unless `count` is 1."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
