"""How the comparison with the paper depends on the reading of its Eq. 3."""

import pandas as pd

from mhui_study.analysis import paper
from mhui_study.analysis.claim_evaluation import CLAIM_KEY, evaluate_claims
from mhui_study.analysis.claims import PAPER_CLAIMS
from mhui_study.analysis.run_tables import SETTING, RunTables
from mhui_study.analysis.verdicts import FAILS, HOLDS


def compute_table_1_distances(run: RunTables) -> pd.DataFrame:
    """Return a row per setting and `variant`, nearest first; empty without Table 1's setting.

    `rms_distance` is in AUROC points, between the mean over seeds and the paper's Table 1.
    `value_count` is the number of its 50 values that the run has.
    """
    columns = [*SETTING, "variant"]
    if (variants := run["variants"]).empty or run.attack != "fgsm":
        return pd.DataFrame()
    groups = _expand_scores(variants).groupby([*columns, "heads", "paper_epsilon", "score"])
    table = paper.join_reported(groups["auroc"].mean().reset_index(), paper.TABLE_1)
    table = table.assign(error=(table["auroc"] - table["paper_mean"]) ** 2).dropna(subset="error")
    summary = table.groupby(columns)["error"].agg(rms_distance="mean", value_count="count")
    summary["rms_distance"] = (summary["rms_distance"] ** 0.5).round(4)
    return summary.reset_index().sort_values([*SETTING, "rms_distance"], ignore_index=True)


def evaluate_readings(run: RunTables) -> pd.DataFrame:
    """Return `evaluate_claims`' rows for the paper's claims, once per `variant`.

    `default_verdict` is the verdict under the project's reading, and `is_changed` whether
    `verdict` differs from it. Empty if the run has no `variant_blocks.csv`.
    """
    if (variant_blocks := run["variant_blocks"]).empty:
        return pd.DataFrame()
    default, _ = evaluate_claims(run, PAPER_CLAIMS)
    blocks = run["auroc_blocks"]
    is_mhui = blocks["method"] == "mhui"
    all_heads = blocks.loc[is_mhui, [*SETTING, "method", "heads"]].drop_duplicates()
    tables = []
    for variant, rows in _expand_scores(variant_blocks).groupby("variant", sort=False):
        overrides = {
            "auroc_blocks": pd.concat([blocks[~is_mhui], rows.merge(all_heads)], ignore_index=True),
            "combination_blocks": rows,
        }
        claims, _ = evaluate_claims(run, PAPER_CLAIMS, overrides)
        tables.append(claims.assign(variant=variant, default_verdict=default["verdict"]))
    table = pd.concat(tables, ignore_index=True)
    table["is_changed"] = table["verdict"] != table["default_verdict"]
    return table[list(dict.fromkeys(["variant", *CLAIM_KEY, *table]))]


def rank_readings(run: RunTables, reading_verdicts: pd.DataFrame) -> pd.DataFrame:
    """Return a row per `variant` of `evaluate_readings(run)`, most favourable to the paper first.

    The order is by most verdicts that hold, then fewest that fail, then the highest `mean_auroc`
    over all values in `variants.csv`.
    """
    verdicts = reading_verdicts["verdict"]
    counts = pd.DataFrame(
        {
            "hold_count": verdicts == HOLDS,
            "fail_count": verdicts == FAILS,
            "changed_count": reading_verdicts["is_changed"],
        }
    )
    ranking = counts.groupby(reading_verdicts["variant"], sort=False).sum()
    ranking["mean_auroc"] = run["variants"].groupby("variant")["auroc"].mean().round(4)
    return ranking.sort_values(
        ["hold_count", "fail_count", "mean_auroc"], ascending=[False, True, False]
    ).reset_index()


def _expand_scores(table: pd.DataFrame) -> pd.DataFrame:
    """Keep MH-UI's rows. A variant with neither of the paper's scores uses its own for both."""
    table = table[table["method"] == "mhui"]
    has_paper_score = table["score"].isin(paper.SCORES).groupby(table["variant"]).transform("any")
    copies = [table[~has_paper_score].assign(score=score) for score in paper.SCORES]
    return pd.concat([table[has_paper_score], *copies]).sort_index(kind="stable", ignore_index=True)
