"""The report of `mhui evaluate`: one detector's table, ROC curves and example images."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import torch

from mhui_detector.evaluation.corruptions import label_corruption
from mhui_detector.evaluation.engine import Evaluation, Variant
from mhui_detector.evaluation.summary import EvaluationSummary, summarize_evaluation
from mhui_detector.evaluation.tables import tabulate_detection, tabulate_false_alarms
from mhui_study.config.display_names import format_count
from mhui_study.reporting.page import Overview, ReportPage
from mhui_study.reporting.plots.evaluation import plot_examples, plot_roc_curves
from mhui_study.storage.provenance import collect_provenance

EXAMPLE_COUNT = 6


def write_evaluation_report(
    evaluation: Evaluation, directory: Path, *, subject: str, facts: Mapping[str, str] | None = None
) -> Path:
    """Write the report of `evaluation`'s first detector into `directory`; return the page's path.

    The page, `report.html`, is self-contained; its tables and figures are also separate files.
    `subject` follows the title, and `facts` are further lines of the setup, by label. Both are
    shown as plain text.
    """
    image_count = len(evaluation.clean)
    name, page = next(iter(evaluation.detectors)), ReportPage(Path(directory))
    summary = summarize_evaluation(evaluation, name)
    _add_tables(page, evaluation, summary)
    page.start_section("ROC curves")
    caption = "Over all thresholds, per attack and file type. A dot is the detector's threshold."
    page.add_figure("roc_curves", plot_roc_curves(evaluation, name), "Detection", caption)
    _add_examples(page, evaluation, name)

    correct_count = int(evaluation.compute_is_correct().sum())
    overview = Overview(
        title="Evaluation of a detector",
        introduction=(
            f"The detector flags {summary.false_alarms['clean']:.1f}% of "
            f"{format_count(image_count, 'clean image')}. The attacks know the classifier, but "
            "not the detector; one that knows both evades it more often."
        ),
        setup=[
            *(f"{label}: {_replace_surrogates(text)}" for label, text in (facts or {}).items()),
            f"The prediction equals the label for {correct_count:,} of {image_count:,} images. An "
            "attack is successful if such a prediction differs after the file is saved.",
            "The negatives of each AUROC are all clean images after the same post-processing.",
            f"The threshold is {evaluation.compute_threshold(name):.4g}.",
        ],
        findings={},
        warnings=summary.warnings,
        is_collapsible=False,
    )
    provenance = collect_provenance(evaluation.device.type, torch.get_num_threads())
    parameters = {"seed": evaluation.seed, **vars(evaluation.protocol)}
    parameters["conditions"] = list(map(str, evaluation.protocol.conditions))
    manifest = {"study": _replace_surrogates(subject), "parameters": parameters}
    return page.write(overview, manifest | provenance)


def _add_tables(page: ReportPage, evaluation: Evaluation, summary: EvaluationSummary) -> None:
    caption = "Successful attacks, their AUROC in percent, and how many of them are flagged."
    text = {"": summary.format_attacks()}
    page.add_table("detection", tabulate_detection(evaluation), text, "Detection", caption)
    page.start_section("Benign corruptions")
    rates = {label_corruption(name): f"{rate:.1f}%" for name, rate in summary.false_alarms.items()}
    caption = "Clean images that are flagged. No built-in detector is fitted on those marked †."
    text = {"": pd.Series(rates).to_frame("Flagged")}
    page.add_table("false_alarms", tabulate_false_alarms(evaluation), text, "False alarms", caption)


def _add_examples(page: ReportPage, evaluation: Evaluation, name: str) -> None:
    """Show the attack with the most successes after the last post-processing."""
    protocol = evaluation.protocol
    variants = [
        Variant(condition, protocol.postprocessing[-1]) for condition in protocol.conditions
    ]
    variant = max(variants, key=lambda item: int(evaluation.compute_is_successful(item).sum()))
    is_successful = evaluation.compute_is_successful(variant)
    ranked = evaluation.compute_scores(name, variant).argsort()
    ranked = ranked[is_successful[ranked]] if is_successful.any() else ranked
    ranks = torch.linspace(0, len(ranked) - 1, min(EXAMPLE_COUNT, len(ranked))).round().long()
    indices = ranked[ranks].tolist()
    page.start_section("Examples")
    page.add_figure(
        "examples",
        plot_examples(evaluation, name, variant, indices),
        f"{variant.condition}, {label_corruption(variant.corruption)}",
        f"{'Successful' if is_successful.any() else 'Failed'} attacks, from the lowest score to "
        "the highest.",
        is_photographic=True,
    )


def _replace_surrogates(text: object) -> str:
    """A file name that is not valid UTF-8 has surrogates, which cannot be written to the page."""
    return str(text).encode(errors="replace").decode()
