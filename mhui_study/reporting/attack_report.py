"""The attack benchmark's report: its text, tables and figures, computed from a run's tables."""

from collections.abc import Iterator

import pandas as pd

from mhui_detector.evaluation.corruptions import LOSSLESS, label_corruption
from mhui_study.analysis.attack_tables import (
    add_postprocessing,
    select_first_postprocessing,
    summarize_detection,
    summarize_postprocessing,
)
from mhui_study.analysis.run_tables import JOB_COLUMNS, SETTING, RunTables, select_setting
from mhui_study.analysis.validity import is_at_chance
from mhui_study.config.attack_parameters import AttackParameters
from mhui_study.config.display_names import format_count, format_setting, get_display_name
from mhui_study.reporting import attack_layouts as layouts
from mhui_study.reporting.page import Overview, ReportItem, ReportPage
from mhui_study.storage.records import write_table
lazy from mhui_study.reporting.plots import attacks as plots

_ERROR_NOTE = "± is one DeLong standard error over the images."
_HELD_OUT_NOTE = "No built-in detector is fitted or tuned on what is marked †."
_ATTACK_COLUMNS = [*JOB_COLUMNS, "attack", "epsilon", "postprocessing", "images", "fooled"]
# The detectors that the findings always describe.
_MAIN_METHODS = ["robust", "attack_head", "mhui"]


def add_summary(page: ReportPage, run: RunTables) -> list[ReportItem]:
    """Add the first screen to `page`: the detection rates of `run` at the threshold."""
    if (summary := _summarize_valid_rows(run)).empty:
        return []
    caption = (
        "In percent. Detected: successful attacks that score above the threshold, which is set "
        f"for {100 * _get_parameters(run).false_alarm_rate:g}% false alarms. {_HELD_OUT_NOTE}"
    )
    aurocs = _select_valid_rows(run, run["auroc"])
    figure = plots.plot_detection_by_attack(aurocs, "flagged_fooled", "Detected (%)")
    return [
        page.add_table("summary", summary, layouts.format_summary(summary), "Detection", caption),
        page.add_figure(
            "detection_by_attack",
            figure,
            "Detection rate by attack",
            f"Successful attacks that are flagged at the threshold{_describe_files(aurocs)}.",
        ),
    ]


def add_postprocessing_summary(page: ReportPage, run: RunTables) -> list[ReportItem]:
    """Add the results of `run` for each post-processing to `page`, if it has several."""
    if (summary := summarize_postprocessing(run["auroc"]))["postprocessing"].nunique() < 2:
        return []
    page.start_section("Detection after post-processing")
    note = (
        "An attack counts if it still succeeds after the file is saved, and the negatives are the "
        "clean images after the same post-processing."
    )
    figure = plots.plot_auroc_by_postprocessing(summary)
    caption = f"The mean over the attacks. {note}"
    items = [page.add_figure("auroc_by_postprocessing", figure, "AUROC by file type", caption)]
    views = {
        "mean_detection_rate": ("Detection rate", "The mean over the attacks, in percent."),
        "mean_auroc": ("Mean AUROC", "The mean over the attacks."),
        "worst_auroc": ("Worst AUROC", "The minimum over the attacks."),
    }
    for column, (title, caption) in views.items():
        values = summary[[*SETTING, "method", "postprocessing", "images", column]]
        text = layouts.format_postprocessing_summary(summary, column)
        items.append(page.add_table(f"postprocessing_{column}", values, text, title, caption))
    return items


def add_detection(page: ReportPage, run: RunTables) -> list[ReportItem]:
    """Add the detection rates and AUROCs of `run` for each attack to `page`."""
    aurocs = run["auroc"]
    page.start_section("Detection by attack")
    views = {
        "flagged_fooled": ("Detection rate", "Successful attacks (%) flagged at the threshold."),
        "auroc_fooled": (
            "AUROC of successful attacks",
            f"Against all clean images. Below 50, attacks score lower than those. {_ERROR_NOTE}",
        ),
        "auroc": (
            "AUROC of all adversarial images",
            f"Some attacks return an image unchanged if it is misclassified already, or if they "
            f"fail, and no detector can flag those. {_ERROR_NOTE}",
        ),
    }
    items = []
    for column, (title, caption) in views.items():
        values = aurocs.filter([*_ATTACK_COLUMNS, column, f"{column}_se"])
        rows = select_first_postprocessing(aurocs) if column == "auroc" else aurocs
        text = layouts.format_by_attack(rows, column)
        items.append(
            page.add_table(column, aurocs if column == "auroc" else values, text, title, caption)
        )
    figure = plots.plot_detection_by_attack(aurocs, "auroc_fooled", "AUROC (%)")
    caption = f"Successful attacks against all clean images{_describe_files(aurocs)}."
    return [*items, page.add_figure("auroc_by_attack", figure, "AUROC by attack", caption)]


def add_false_alarms(page: ReportPage, run: RunTables) -> ReportItem:
    """Add the false-alarm rates of `run` under each benign corruption to `page`."""
    page.start_section("Benign corruptions")
    table, caption = run["false_alarms"], "Clean and corrupted images (%) that are flagged."
    text = layouts.format_false_alarms(table)
    return page.add_table("false_alarms", table, text, "False alarms", caption)


def add_adaptive(page: ReportPage, run: RunTables) -> list[ReportItem]:
    """Add the adaptive attacker's success rates in `run` to `page`, if it has any."""
    if (table := get_adaptive_table(run)).empty:
        return []
    page.start_section("Adaptive attacks")
    by_attack = run["adaptive_attacks"]
    attacker = "the better of selective and orthogonal PGD" if by_attack.empty else "any attack"
    caption = (
        "Correctly classified images (%) that become misclassified and are not flagged within "
        f"each L∞ budget, by {attacker}. With no detector, the attack is plain PGD."
    )
    figure = plots.plot_adaptive_success(table)
    items = [
        page.add_table("adaptive", table, layouts.format_adaptive(table), "Success", caption),
        page.add_figure("success_by_budget", figure, "Success by budget", caption),
    ]
    if by_attack.empty:
        return items
    parameters = _get_parameters(run)
    caption = (
        f"In percent, with {parameters.adaptive_steps} steps, {parameters.adaptive_restarts} "
        f"restarts of APGD and {parameters.adaptive_queries:,} queries of Square. The last row "
        "adds a run with twice the steps and queries. The attack on the robust head alone is "
        "granted any classifier output, and the evasion of the attack head."
    )
    text = layouts.format_adaptive_attacks(by_attack)
    return [*items, page.add_table("adaptive_attacks", by_attack, text, "By attack", caption)]


def add_attack_success(page: ReportPage, run: RunTables) -> ReportItem:
    """Add the attacks' success rates in `run` to `page`, and write the clean accuracies."""
    page.start_section("The attacks")
    write_table(page.directory / "tables" / "accuracy.csv", run["accuracy"])
    caption = (
        "Correctly classified images (%) that are misclassified after the attack and 8-bit "
        "quantization, and the median L2 norm of those perturbations."
    )
    table = run["success"]
    text = layouts.format_success(table)
    if add_postprocessing(table)["postprocessing"].nunique() > 1:
        for method, rows in table.groupby("method", sort=False):
            prefix = f"Success after post-processing. {get_display_name('method', method)}"
            tables = layouts.format_by_postprocessing(rows, "success")
            text |= {f"{prefix}, {subtitle}": rates for subtitle, rates in tables.items()}
    return page.add_table("success", table, text, "Attack success", caption)


def get_adaptive_table(run: RunTables) -> pd.DataFrame:
    """Return the adaptive attacker's table of `run`, which release 0.1.0 stored as `knowing`."""
    return run["knowing"] if run["adaptive"].empty else run["adaptive"]


def build_overview(run: RunTables) -> Overview:
    """Return the text of the report of the attack benchmark `run`."""
    summary, adaptive = _summarize_valid_rows(run), _select_valid_rows(run, get_adaptive_table(run))
    rate = 100 * _get_parameters(run).false_alarm_rate
    findings = {
        format_setting(*setting): [
            *_describe_detection(select_setting(summary, *setting)),
            *_describe_adaptive(select_setting(adaptive, *setting)),
        ]
        for setting in run.settings
    }
    introduction = (
        f"How many successful attacks each detector flags at a threshold for {rate:g}% false "
        "alarms. These attacks know the classifier, but not the detector."
    )
    if not adaptive.empty:
        defended = adaptive[~adaptive["method"].isin(layouts.UNDEFENDED)]
        max_epsilon = defended["epsilon"].max()
        by_method = defended[defended["epsilon"] == max_epsilon].groupby("method", sort=False)
        evasions = [
            f"{get_display_name('method', method)} on {success:.0f}%"
            for method, success in by_method["success"].mean().items()
        ]
        introduction += (
            f" An adaptive attacker, who knows both, evades {', '.join(evasions)} of the images "
            f"at {layouts.format_levels(max_epsilon)}."
        )
    return Overview(
        title="Detectors under stronger attacks",
        introduction=introduction,
        setup=list(_describe_setup(run)),
        findings={subtitle: sentences for subtitle, sentences in findings.items() if sentences},
        warnings=list(_list_warnings(run)),
    )


def format_headline(run: RunTables) -> str:
    """Return the warnings and the detection rates of `run`, narrow enough for a terminal."""
    paragraphs = [f"Warning: {warning}" for warning in _list_warnings(run)]
    for subtitle, table in layouts.format_summary(_summarize_valid_rows(run)).items():
        rates = table.loc[:, :"False alarms, clean"].to_string()
        paragraphs.append(f"Successful attacks and clean images flagged (%). {subtitle}\n{rates}")
    return "\n\n".join(paragraphs)


def format_markdown(run: RunTables, method: str = "robust") -> dict[str, str]:
    """Return Markdown tables of `run` for the docs, by the name of what they show.

    "summary", "postprocessing", "false_alarms" and "adaptive" cover every detector. "auroc",
    "detection_rate" and "adaptive_attacks" cover the detector `method`, and are empty without it.
    """

    def select_method(table: pd.DataFrame) -> pd.DataFrame:
        return table if table.empty else table[table["method"] == method]

    aurocs, adaptive = run["auroc"], get_adaptive_table(run)
    by_attack = select_method(run["adaptive_attacks"])
    sections = {
        "summary": layouts.format_summary(_summarize_valid_rows(run)),
        "postprocessing": layouts.format_postprocessing_summary(
            summarize_postprocessing(aurocs), "mean_auroc"
        ),
        "auroc": layouts.format_by_postprocessing(select_method(aurocs), "auroc_fooled"),
        "detection_rate": layouts.format_by_postprocessing(select_method(aurocs), "flagged_fooled"),
        "false_alarms": layouts.format_false_alarms(run["false_alarms"]),
        "adaptive": {} if adaptive.empty else layouts.format_adaptive(adaptive),
        "adaptive_attacks": {} if by_attack.empty else layouts.format_adaptive_attacks(by_attack),
    }
    return {name: layouts.format_markdown_tables(tables) for name, tables in sections.items()}


def _describe_files(aurocs: pd.DataFrame) -> str:
    """Name the post-processing that the figures by attack show, unless it is the only one."""
    first, *others = add_postprocessing(aurocs)["postprocessing"].unique()
    return f" (files: {label_corruption(first)})" if others else ""


def _get_parameters(run: RunTables) -> AttackParameters:
    if not isinstance(run.parameters, AttackParameters):
        raise ValueError(f"{run.run_directory} is no attack benchmark; its kind is not 'attacks'")
    return run.parameters


def _describe_setup(run: RunTables) -> Iterator[str]:
    parameters = _get_parameters(run)
    for label, sizes in run.manifest["data"].items():
        images = format_count(sizes["test_images"], f"{parameters.evaluation_split} image")
        yield (
            f"{get_display_name('dataset', label)}: {images} were attacked with their true labels. "
            f"Detectors were fitted on {sizes['train_images']:,} training images, and their "
            f"thresholds set on {sizes['calibration_images']:,} clean calibration images."
        )
    yield "Adversarial images were quantized to 8 bits before their success was counted."
    if lossy_names := [name for name in parameters.postprocessing if name != LOSSLESS]:
        labels = ", ".join(map(label_corruption, lossy_names))
        yield f"Lossy files are these, with success counted after saving: {labels}."
    is_format_1 = "knowing_steps" in run.manifest["parameters"]
    if parameters.pretrained_detector and (is_format_1 or "robust" in parameters.detectors):
        name = "attack head" if is_format_1 else "robust detector"
        yield f"The {name} is the bundled one, with its own fitting and calibration images."
    if is_format_1:
        yield "MH-UI's rows are those of the bundled heads, not of Detector(method='mhui')."
    if len(parameters.seeds) > 1:
        yield f"Values and their errors are means over {len(parameters.seeds)} seeds."


def _find_invalid_settings(run: RunTables) -> dict[tuple[str, str], str]:
    """Return the reason for each data set and backbone on which detection cannot be measured."""
    reasons = {}
    for setting in run.settings:
        class_count = run.manifest["data"][setting[0]].get("classes")
        accuracy, image_count = max(
            select_setting(run["accuracy"], *setting)[["accuracy", "images"]].to_numpy().tolist()
        )
        if class_count and is_at_chance(accuracy, int(image_count), class_count):
            reasons[setting] = f"the classifier is at chance ({accuracy:.1f}% accuracy)"
        elif not select_setting(run["auroc"], *setting)["fooled"].any():
            reasons[setting] = "no attack succeeds on any image"
    return reasons


def _select_valid_rows(run: RunTables, table: pd.DataFrame) -> pd.DataFrame:
    if table.empty:
        return table
    return table[~pd.MultiIndex.from_frame(table[SETTING]).isin(list(_find_invalid_settings(run)))]


def _summarize_valid_rows(run: RunTables) -> pd.DataFrame:
    return summarize_detection(_select_valid_rows(run, run["auroc"]), run["false_alarms"])


def _list_warnings(run: RunTables) -> Iterator[str]:
    for setting, reason in _find_invalid_settings(run).items():
        yield f"{format_setting(*setting)}: {reason}, so it says nothing about attack detection."
    if missing_count := len(run.parameters.jobs) - len(run.jobs):
        yield f"{missing_count} of {len(run.parameters.jobs)} jobs did not finish."


def _describe_detection(summary: pd.DataFrame) -> Iterator[str]:
    """Describe `_MAIN_METHODS` and the best of the other detectors."""
    if summary.empty:
        return
    ranked = summary.sort_values("mean_detection_rate", ascending=False, kind="stable")
    is_baseline = ~ranked["method"].isin(_MAIN_METHODS)
    ranked = ranked[~is_baseline | (is_baseline.cumsum() == 1)]
    attacks = layouts.label_variants(ranked, "lowest_detection_")
    for row, attack in zip(ranked.itertuples(), attacks, strict=True):
        sentence = (
            f"{get_display_name('method', row.method)} detects {row.mean_detection_rate:.1f}% of "
            f"successful attacks on average and {row.lowest_detection_rate:.1f}% at worst "
            f"({attack}). It flags {row.clean_false_alarms:.1f}% of clean images"
        )
        if pd.notna(row.highest_false_alarms):
            corruption = label_corruption(row.worst_corruption)
            sentence += (
                f", and up to {row.highest_false_alarms:.1f}% of corrupted ones ({corruption})"
            )
        yield sentence + "."


def _describe_adaptive(table: pd.DataFrame) -> Iterator[str]:
    if table.empty:
        return
    rates = table.pivot_table(index="epsilon", columns="method", values="success", sort=False)

    def format_median_budget(method: str) -> str:
        budgets = rates.index[rates[method] >= 50]
        if budgets.empty:
            return f"more than {layouts.format_levels(rates.index.max())}"
        return layouts.format_levels(budgets.min())

    for method in rates.columns.drop(list(layouts.UNDEFENDED)):
        yield (
            f"Against {get_display_name('method', method)}, an adaptive attacker succeeds on half "
            f"of the images within {format_median_budget(method)}; with no detector, within "
            f"{format_median_budget('none')}."
        )
