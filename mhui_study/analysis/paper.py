"""The values that Yang et al. report. They are shown beside measured values, never mixed in."""

import re

import pandas as pd

from mhui_study.config.grid import TABLE_EPSILONS

CITATION = "Yang et al., “Multi-Head Uncertainty Inference for Adversarial Attack Detection”"
SCORES = ("max_probability", "entropy")
FIGURE_NUMBERS = {"googlenet": 2, "resnet18": 3}

# Mean AUROC on CIFAR-10 with GoogLeNet: (Max.P., entropy) at each of the five ε.
_TABLE_1 = {
    "1-3,10": [(69.03, 69.77), (74.29, 75.29), (83.17, 84.36), (91.13, 90.80), (89.35, 91.29)],
    "7-10": [(77.52, 77.56), (79.91, 80.02), (84.06, 84.20), (85.36, 85.41), (95.69, 96.00)],
    "4-10": [(76.98, 77.06), (80.83, 81.19), (86.66, 87.04), (92.35, 91.89), (97.90, 97.78)],
    "1-6,10": [(71.12, 71.48), (77.79, 78.47), (87.33, 88.33), (94.47, 95.33), (97.61, 98.44)],
    "1-10": [(82.70, 80.55), (83.52, 83.93), (87.90, 88.91), (94.31, 95.32), (99.04, 99.19)],
}
# Accuracy with GoogLeNet: the means, then the standard deviations.
_TABLE_2 = {
    "cifar10": (
        [67.6, 71.6, 81.6, 84.4, 88.3, 89.6, 92.0, 93.5, 93.2],
        [1.1, 1.3, 1.1, 1.2, 0.8, 0.5, 0.4, 0.4, 0.6],
    ),
    "svhn": (
        [65.8, 69.6, 79.8, 85.1, 88.6, 91.3, 92.5, 94.6, 95.2],
        [3.0, 2.7, 2.3, 1.5, 1.2, 1.1, 0.7, 0.3, 0.3],
    ),
}
_METHODS = ["mc_dropout", "dpn", "rkl", "dsui", "mhui"]
_TABLE_3 = {
    "cifar10": ([93.22, 93.55, 93.67, 92.89, 93.11], [0.67, 0.34, 0.58, 0.77, 0.61]),
    "svhn": ([93.60, 93.29, 93.32, 93.50, 94.12], [0.14, 0.23, 0.24, 0.34, 0.11]),
}

TABLE_1 = pd.DataFrame(
    {"family": "cifar10", "heads": heads, "paper_epsilon": eps, "score": score, "paper_mean": auroc}
    for heads, row in _TABLE_1.items()
    for eps, pair in zip(TABLE_EPSILONS, row, strict=True)
    for score, auroc in zip(SCORES, pair, strict=True)
)
TABLE_2 = pd.concat(
    pd.DataFrame({"family": family, "head": range(1, 10), "paper_mean": means, "paper_std": stds})
    for family, (means, stds) in _TABLE_2.items()
)
TABLE_3 = pd.concat(
    pd.DataFrame({"family": family, "method": _METHODS, "paper_mean": means, "paper_std": stds})
    for family, (means, stds) in _TABLE_3.items()
)


def get_family(dataset: str) -> str:
    """Return the paper's data set of which `dataset` is a subset, or `dataset` itself."""
    return re.sub(r"^(cifar10|svhn)-.*", r"\1", dataset)


def join_reported(measured: pd.DataFrame, reported: pd.DataFrame) -> pd.DataFrame:
    """Return `measured` with the `paper_*` columns of `reported`, NaN where no row matches."""
    table = measured.assign(family=measured["dataset"].map(get_family))
    return table.merge(reported.assign(backbone="googlenet"), how="left").drop(columns="family")
