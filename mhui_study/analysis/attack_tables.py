"""The attack benchmark's tables. Rates are in percent, and NaN where no image counts."""

import pandas as pd
lazy import torch

from mhui_detector.evaluation.corruptions import LOSSLESS
from mhui_detector.evaluation.protocol import WORST_CASE_DOUBLED
from mhui_study.analysis.run_tables import SETTING
lazy from mhui_detector.evaluation import tables
lazy from mhui_study.experiments.attack_benchmark import AttackBenchmark

# The `score` column of the detectors that compute one of the sweep's scores.
_SCORE_NAMES = {"mhui": "entropy", "softmax": "max_probability"}
_VARIANT_COLUMNS = ["attack", "epsilon", "postprocessing"]
_SUBLEVEL_EPSILONS = (0.25 / 255, 0.5 / 255)


def tabulate_accuracy(benchmark: AttackBenchmark) -> pd.DataFrame:
    """Return one row: the accuracy of `benchmark`'s classifier on clean images."""
    accuracy = tables.compute_rate(benchmark.compute_is_correct())
    row = {
        "method": benchmark.network_name,
        "head": benchmark.context.backbone_spec.num_heads,
        "accuracy": accuracy,
    }
    return pd.DataFrame([row | {"images": len(benchmark.clean)}])


def tabulate_success(benchmark: AttackBenchmark) -> pd.DataFrame:
    """Return a row per attack and post-processing: the success rate, and the L2 norm."""
    table = tables.tabulate_success(benchmark)
    table.insert(0, "method", benchmark.network_name)
    return _add_paper_epsilon(benchmark, table)


def tabulate_detection(benchmark: AttackBenchmark) -> pd.DataFrame:
    """Return a row per attack, post-processing and detector, with the sweep's key columns."""
    table = tables.tabulate_detection(benchmark)
    methods = table["method"].map(benchmark.detectors.methods)
    table.insert(table.columns.get_loc("auroc"), "heads", None)
    table.insert(table.columns.get_loc("auroc"), "score", methods.replace(_SCORE_NAMES))
    return _add_paper_epsilon(benchmark, table)


def tabulate_false_alarms(benchmark: AttackBenchmark) -> pd.DataFrame:
    """Return a row per corruption, "clean" included, and detector: the flagged rate."""
    return tables.tabulate_false_alarms(benchmark)


def tabulate_adaptive(benchmark: AttackBenchmark) -> dict[str, pd.DataFrame]:
    """Return the adaptive attacker's tables by name, or none if it has no detector or ε.

    `adaptive` has the success rate of all attacks together within each ε; its `method` is the
    attacked detector, or "none" for plain PGD. `adaptive_attacks` has each attack's own rate.
    """
    adaptive, rows = benchmark.adaptive, []
    if not (adaptive.epsilons and benchmark.adaptive_detectors):
        return {}
    for method, quantize in (("none_unrounded", False), ("none", True)):
        is_successful = torch.zeros(len(adaptive.images), dtype=torch.bool)
        for eps in [*(() if quantize else _SUBLEVEL_EPSILONS), *adaptive.epsilons]:
            is_successful |= adaptive.search_undefended(eps, quantize=quantize)
            rows.append((method, eps, tables.compute_rate(is_successful), len(is_successful)))
    by_attack = pd.concat(map(adaptive.tabulate, benchmark.adaptive_detectors), ignore_index=True)
    worst_case = by_attack[by_attack["attack"] == WORST_CASE_DOUBLED].drop(columns="attack")
    combined = pd.concat([pd.DataFrame(rows, columns=worst_case.columns), worst_case])
    return {"adaptive": combined.reset_index(drop=True), "adaptive_attacks": by_attack}


def add_postprocessing(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with the column `postprocessing`, which results of format 1 lack."""
    return table if "postprocessing" in table else table.assign(postprocessing=LOSSLESS)


def select_first_postprocessing(table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `table` with its first post-processing, which is lossless by default."""
    table = add_postprocessing(table)
    return table[table["postprocessing"].isin(table["postprocessing"][:1])]


def summarize_detection(aurocs: pd.DataFrame, false_alarms: pd.DataFrame) -> pd.DataFrame:
    """Return each detector's mean and worst case over attacks and post-processing.

    `aurocs` and `false_alarms` are a run's tables. Seeds are averaged first, and an attack counts
    if it succeeded on any image. The `lossless_` and `lossy_` columns are means over those files.
    """
    keys, rows = [*SETTING, "method"], []
    false_alarm_rates = false_alarms.groupby([*keys, "change"])["false_alarms"].mean()
    measured = add_postprocessing(aurocs).dropna(subset="auroc_fooled")
    for key, table in measured.groupby(keys, sort=False):
        by_attack = table.groupby(_VARIANT_COLUMNS, sort=False, dropna=False, as_index=False)
        means = by_attack[["flagged_fooled", "auroc_fooled"]].mean()
        lossless, lossy = (means[(means["postprocessing"] == LOSSLESS) == x] for x in (True, False))
        lowest_rate = means.loc[means["flagged_fooled"].idxmin()]
        lowest_auroc = means.loc[means["auroc_fooled"].idxmin()]
        rates = false_alarm_rates.loc[key]
        corrupted_rates = rates.drop("clean")
        rows.append(
            dict(zip(keys, key, strict=True))
            | {
                "images": table["images"].max(),
                "attacks": len(means),
                "mean_detection_rate": means["flagged_fooled"].mean(),
                "lossless_detection_rate": lossless["flagged_fooled"].mean(),
                "lossy_detection_rate": lossy["flagged_fooled"].mean(),
                "lowest_detection_rate": lowest_rate["flagged_fooled"],
                **{f"lowest_detection_{name}": lowest_rate[name] for name in _VARIANT_COLUMNS},
                "clean_false_alarms": rates["clean"],
                "highest_false_alarms": corrupted_rates.max(),
                "worst_corruption": corrupted_rates.idxmax() if len(corrupted_rates) else None,
                "mean_auroc": means["auroc_fooled"].mean(),
                "lossless_auroc": lossless["auroc_fooled"].mean(),
                "lossy_auroc": lossy["auroc_fooled"].mean(),
                **{f"worst_{name}": lowest_auroc[name] for name in _VARIANT_COLUMNS},
                "worst_auroc": lowest_auroc["auroc_fooled"],
            }
        )
    summary = pd.DataFrame(rows)
    return summary.round(dict.fromkeys(summary.filter(regex="(rate|auroc)$"), 4))


def summarize_postprocessing(aurocs: pd.DataFrame) -> pd.DataFrame:
    """Return per detector and post-processing the mean and lowest values over the attacks."""
    keys = [*SETTING, "method", "postprocessing"]
    by_attack = add_postprocessing(aurocs).groupby(
        [*keys, "attack", "epsilon"], sort=False, dropna=False
    )
    means = by_attack[["flagged_fooled", "auroc_fooled", "images"]].mean()
    summary = means.groupby(keys, sort=False).agg(
        mean_detection_rate=("flagged_fooled", "mean"),
        mean_auroc=("auroc_fooled", "mean"),
        worst_auroc=("auroc_fooled", "min"),
        images=("images", "max"),
    )
    return summary.astype({"images": int}).round(4).reset_index()


def _add_paper_epsilon(benchmark: AttackBenchmark, table: pd.DataFrame) -> pd.DataFrame:
    paper_epsilons = benchmark.parameters.paper_epsilon_scale * table["epsilon"]
    table.insert(table.columns.get_loc("epsilon") + 1, "paper_epsilon", paper_epsilons)
    return table
