"""The paper's five claims and three further questions, each as groups of comparisons."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

from mhui_study.analysis import paper
from mhui_study.analysis.block_statistics import BlockStatistics
from mhui_study.analysis.intervals import (
    ACCURACY_DEVIATION_FACTOR,
    AUROC_DEVIATION_FACTOR,
    estimate_difference,
)
from mhui_study.analysis.verdicts import Comparison, ComparisonGroups
from mhui_study.config.display_names import get_display_name
from mhui_study.config.grid import SWEEP_EPSILONS, TABLE_EPSILONS

BASELINES = ("mc_dropout", "dpn", "rkl", "dsui")
PAPER_METHODS = ("mhui", *BASELINES)
SMALL_EPSILONS = [eps for eps in SWEEP_EPSILONS if eps <= 0.2]
LARGE_EPSILONS = [eps for eps in SWEEP_EPSILONS if eps > 0.2]
# Non-inferiority margins, in percentage points.
AUROC_MARGIN, ACCURACY_MARGIN = 2, 1
CIFAR, SVHN, RESNET = ("cifar10", "googlenet"), ("svhn", "googlenet"), ("cifar10", "resnet18")

_estimate_auroc = partial(estimate_difference, deviation_factor=AUROC_DEVIATION_FACTOR)
_estimate_accuracy = partial(estimate_difference, deviation_factor=ACCURACY_DEVIATION_FACTOR)


@dataclass(frozen=True)
class Claim:
    """A statement, and the comparisons that test it."""

    number: str
    statement: str
    compare: Callable[[BlockStatistics, str], ComparisonGroups]
    """Called with a setting's statistics and a score's name."""
    reported: str = ""
    """What the paper reports; empty for this project's own questions."""
    settings: Sequence[tuple[str, str]] = ()
    """The (dataset, backbone) pairs that the paper claims it for; empty for all."""
    methods: Sequence[str] = ("mhui",)
    is_per_score: bool = True


def _compare_head_depths(statistics: BlockStatistics, _score: str) -> ComparisonGroups:
    thirds = {"shallow": (1, 2, 3), "middle": (4, 5, 6), "deep": (7, 8, 9)}
    means = {name: statistics.get_accuracy("mhui", heads) for name, heads in thirds.items()}
    return [
        [
            Comparison(f"{deeper} − {name} heads", _estimate_accuracy(means[deeper], means[name]))
            for name, deeper in pairwise(thirds)
        ]
    ]


def _compare_head_combinations(statistics: BlockStatistics, score: str) -> ComparisonGroups:
    *subsets, all_heads = paper.TABLE_1["heads"].unique()

    def compare_subset(heads: str, eps: float) -> Comparison:
        aurocs = (statistics.get_combination_auroc(h, score, eps) for h in (all_heads, heads))
        name = f"heads {all_heads} − heads {heads} at ε = {eps:g}"
        return Comparison(name, _estimate_auroc(*aurocs))

    return [[compare_subset(heads, eps) for heads in subsets] for eps in TABLE_EPSILONS]


def _compare_accuracies(statistics: BlockStatistics, _score: str) -> ComparisonGroups:
    def compare_baseline(method: str) -> Comparison:
        difference = _estimate_accuracy(*map(statistics.get_accuracy, ("mhui", method)))
        return Comparison(
            _format_difference("method", "mhui", method), difference, -ACCURACY_MARGIN
        )

    return [[compare_baseline(method) for method in BASELINES]]


def _compare_methods(
    baselines: Sequence[str],
    epsilons: Sequence[float],
    margin: float,
    statistics: BlockStatistics,
    score: str,
) -> ComparisonGroups:
    def compare_baseline(method: str) -> Comparison:
        aurocs = (statistics.get_auroc(name, score, epsilons) for name in ("mhui", method))
        name = _format_difference("method", "mhui", method)
        return Comparison(name, _estimate_auroc(*aurocs), margin)

    return [[compare_baseline(method) for method in baselines]]


def _compare_with_target(
    target: float, statistics: BlockStatistics, score: str
) -> ComparisonGroups:
    estimate = _estimate_auroc(statistics.get_auroc("mhui", score, [1.0]), None)
    return [[Comparison("MH-UI at ε = 1", estimate, target)]]


def _compare_attacks(
    attacks: tuple[str, str],
    epsilons: Sequence[float],
    margin: float,
    statistics: BlockStatistics,
    score: str,
) -> ComparisonGroups:
    aurocs = (statistics.get_auroc("mhui", score, epsilons, attack) for attack in attacks)
    return [[Comparison(_format_difference("attack", *attacks), _estimate_auroc(*aurocs), margin)]]


def _format_difference(column: str, *names: str) -> str:
    return " − ".join(get_display_name(column, name) for name in names)


PAPER_CLAIMS = (
    Claim(
        "1",
        "Head accuracy rises with depth",
        _compare_head_depths,
        "Table 2: from under 68 to over 93",
        (CIFAR, SVHN),
        is_per_score=False,
    ),
    Claim(
        "2",
        "All ten heads are best at 3 or more of 5 ε",
        _compare_head_combinations,
        "Table 1: 8 of 10 cells",
        [CIFAR],
    ),
    Claim(
        "3",
        "Accuracy matches the other methods",
        _compare_accuracies,
        "Table 3: at most 0.6 lower",
        (CIFAR, SVHN),
        PAPER_METHODS,
        is_per_score=False,
    ),
    Claim(
        "4a",
        "MH-UI beats all four methods for ε > 0.2",
        partial(_compare_methods, BASELINES, LARGE_EPSILONS, 0),
        "Figs. 2 and 3: no values",
        (CIFAR, SVHN, RESNET),
        PAPER_METHODS,
    ),
    Claim(
        "4b",
        "MH-UI is non-inferior to all four for ε ≤ 0.2",
        partial(_compare_methods, BASELINES, SMALL_EPSILONS, -AUROC_MARGIN),
        "Figs. 2 and 3: no values",
        (CIFAR, SVHN, RESNET),
        PAPER_METHODS,
    ),
    Claim("5a", "AUROC approaches 98 on SVHN", partial(_compare_with_target, 97), "98", [SVHN]),
    Claim(
        "5b",
        "AUROC approaches 99 with ResNet-18",
        partial(_compare_with_target, 98),
        "99",
        [RESNET],
    ),
)
FURTHER_QUESTIONS = (
    Claim(
        "6a",
        "MH-UI beats the mean of its heads",
        partial(_compare_methods, ["mean"], SWEEP_EPSILONS, 0),
    ),
    Claim(
        "6b",
        "MH-UI beats the softmax baseline",
        partial(_compare_methods, ["softmax"], SWEEP_EPSILONS, 0),
    ),
    Claim(
        "7",
        "Large ε measures more than noise",
        partial(_compare_attacks, ("fgsm", "noise"), (0.5, 1.0), AUROC_MARGIN),
    ),
    Claim(
        "8",
        "MH-UI withstands FGSM aimed at all heads",
        partial(_compare_attacks, ("fgsm_heads", "fgsm"), TABLE_EPSILONS, -AUROC_MARGIN),
    ),
)
