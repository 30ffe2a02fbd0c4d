"""A run's verdict on each claim, with the comparisons behind it."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from mhui_study.analysis import paper, verdicts
from mhui_study.analysis.block_statistics import BLOCK_TABLES, BlockStatistics, NotMeasuredError
from mhui_study.analysis.claims import FURTHER_QUESTIONS, PAPER_CLAIMS, Claim
from mhui_study.analysis.intervals import compute_confidence_level
from mhui_study.analysis.run_tables import SETTING, RunTables, select_setting
from mhui_study.config.display_names import get_display_name
from mhui_study.storage.runs import CUSTOM_SCORE_PREFIX

CLAIM_KEY = [*SETTING, "claim", "score"]
# The stored columns. `bar` holds the comparison's margin.
_ESTIMATE_COLUMNS = ["comparison", "estimate", "low", "high", "bar"]
CLAIM_COLUMNS = [
    *(*CLAIM_KEY, "statement", "paper", "verdict", "reason"),
    *(*_ESTIMATE_COLUMNS, "seeds", "images"),
]


def evaluate_claims(
    run: RunTables,
    claims: Sequence[Claim] = PAPER_CLAIMS + FURTHER_QUESTIONS,
    overrides: Mapping[str, pd.DataFrame] | None = None,
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a table of verdicts on `claims`, and a table of all their comparisons.

    The first has a row per `CLAIM_KEY`: `CLAIM_COLUMNS`, which describe the weakest comparison,
    and `evidence`, the deciding comparison as text. `overrides` replaces block tables of `run`.
    """
    tables = {name: run[name] for name in BLOCK_TABLES} | dict(overrides or {})
    claim_rows, comparison_rows = [], []
    for dataset, backbone in run.settings:
        selected = {name: select_setting(t, dataset, backbone) for name, t in tables.items()}
        image_count = run.manifest["data"][dataset]["test_images"]
        for claim in claims:
            if claim.settings and (paper.get_family(dataset), backbone) not in claim.settings:
                continue
            for score in paper.SCORES if claim.is_per_score else [""]:
                key = dict(zip(CLAIM_KEY, (dataset, backbone, claim.number, score), strict=True))
                row, comparisons = _evaluate_claim(
                    claim, score, BlockStatistics(selected), image_count, run
                )
                claim_rows.append(key | row)
                comparison_rows += [key | comparison for comparison in comparisons]
    return (
        pd.DataFrame(claim_rows, columns=[*CLAIM_COLUMNS, "evidence"]),
        pd.DataFrame(comparison_rows, columns=[*CLAIM_KEY, *_ESTIMATE_COLUMNS]),
    )


def _evaluate_claim(
    claim: Claim, score: str, statistics: BlockStatistics, image_count: int, run: RunTables
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    row = {"statement": claim.statement, "paper": claim.reported, "images": image_count}
    try:
        statistics.require_methods(claim.methods)
        groups = claim.compare(statistics, score)
    except NotMeasuredError as error:
        return row | {"verdict": verdicts.UNTESTED, "reason": str(error), "evidence": ""}, []
    comparisons = [_describe_comparison(comparison) for group in groups for comparison in group]
    row |= min(comparisons, key=lambda comparison: comparison["estimate"] - comparison["bar"])
    row["seeds"] = " and ".join(map(str, sorted(statistics.seed_counts)))
    row["evidence"] = _format_evidence(*verdicts.find_deciding_comparison(groups))
    row["reason"] = next(_list_unmet_requirements(claim, score, statistics, image_count, run), "")
    row["verdict"] = verdicts.UNTESTED if row["reason"] else verdicts.decide_verdict(groups)
    return row, comparisons


def _list_unmet_requirements(
    claim: Claim, score: str, statistics: BlockStatistics, image_count: int, run: RunTables
) -> Iterator[str]:
    if run.split != "test":
        yield f"scored on {run.split} images"
    if run.attack != "fgsm":
        yield "the swept attack is not FGSM"
    if run.manifest.get("score_definitions", {}).get(score, "").startswith(CUSTOM_SCORE_PREFIX):
        yield "the score was edited"
    if run.parameters.pretrained:
        yield "no network was trained from scratch"
    if image_count < verdicts.MIN_TEST_IMAGES:
        yield f"fewer than {verdicts.MIN_TEST_IMAGES:,} test images"
    for method in claim.methods if claim.settings else ():
        if statistics.get_accuracy(method).mean(axis=1).min() < verdicts.MIN_ACCURACY:
            yield f"{get_display_name('method', method)} is under {verdicts.MIN_ACCURACY}% accuracy"


def _describe_comparison(comparison: verdicts.Comparison) -> dict[str, Any]:
    estimate = comparison.estimate
    values = (
        round(v, 2) for v in (estimate.value, *estimate.compute_interval(), comparison.margin)
    )
    return dict(zip(_ESTIMATE_COLUMNS, [comparison.name, *values], strict=True))


def _format_evidence(comparison: verdicts.Comparison, comparison_count: int) -> str:
    low, high = comparison.estimate.compute_interval(comparison_count)
    level = 100 * compute_confidence_level(comparison_count)
    return (
        f"{comparison.name}: {comparison.estimate.value:z.1f}, "
        f"{level:.4g}% CI [{low:z.2f}, {high:z.2f}]; margin {comparison.margin:g}"
    )
