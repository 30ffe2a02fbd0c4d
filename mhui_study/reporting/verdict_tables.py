"""Verdicts and readings of Eq. 3 as tables of text, by subtitle."""

import pandas as pd

from mhui_study.analysis.claims import PAPER_CLAIMS
from mhui_study.analysis.run_tables import SETTING
from mhui_study.analysis.verdicts import FAILS, HOLDS, INCONCLUSIVE, UNTESTED
from mhui_study.config.display_names import format_count, format_setting, get_display_name
from mhui_study.reporting.summary import Layouts, pivot_text


def format_answer(claims: pd.DataFrame) -> str:
    """Return one sentence that counts the verdicts in `claims`, a table from `evaluate_claims`."""
    counts = claims["verdict"].value_counts()
    if set(counts.index) == {UNTESTED}:
        return "This run cannot tell."
    verdicts = [v for v in (HOLDS, FAILS, INCONCLUSIVE, UNTESTED) if v in counts]
    listing = ", ".join(f"{counts[verdict]} × {verdict}" for verdict in verdicts)
    return f"Verdicts by claim, setting and score: {listing}."


def format_verdict_matrix(claims: pd.DataFrame) -> pd.DataFrame:
    """Return a row per claim of the paper and a column per setting of `claims`.

    `claims` comes from `evaluate_claims`. A cell names the scores only where they disagree, and
    has a dash where the paper makes no such claim.
    """
    labels = {claim.number: f"{claim.number}. {claim.statement}" for claim in PAPER_CLAIMS}
    cells = pd.DataFrame(
        {"claim": labels[claim], "setting": format_setting(*setting), "text": _join_verdicts(rows)}
        for (claim, *setting), rows in claims.groupby(["claim", *SETTING], sort=False)
        if claim in labels
    )
    matrix = pivot_text(cells, ["claim"], ["setting"]).reindex(list(labels.values())).fillna("")
    matrix.loc[(matrix == "").all(axis=1), matrix.columns[0]] = "not tested: setting not run"
    return matrix.replace("", "–")


def format_claim_tables(claims: pd.DataFrame) -> Layouts:
    """Return per setting the rows of `claims`, each with its deciding comparison."""
    layouts = {}
    for setting, rows in claims.groupby(SETTING, sort=False):
        table = pd.DataFrame(
            {
                "Verdict": rows["verdict"] + rows["reason"].map(lambda text: text and f": {text}"),
                "Deciding comparison": rows["evidence"],
                "Seeds": rows["seeds"].astype(object).fillna(""),
            }
        )
        if (rows["paper"] != "").any():
            table["The paper"] = rows["paper"]
        images = format_count(rows["images"].max(), "image")
        layouts[f"{format_setting(*setting)}: {images}"] = table.set_axis(_label_claims(rows))
    return layouts


def format_distance_tables(distances: pd.DataFrame) -> Layouts:
    """Return per setting the rows of `compute_table_1_distances`."""
    return {
        format_setting(*setting): pd.DataFrame(
            {
                "RMS distance": rows["rms_distance"].map("{:.2f}".format),
                "Values compared": rows["value_count"].map("{} of 50".format),
            }
        ).set_axis(rows["variant"].tolist())
        for setting, rows in distances.groupby(SETTING, sort=False)
    }


def format_reading_ranking(ranking: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `rank_readings`."""
    table = ranking.set_index("variant").rename_axis(None).round(1).astype(str)
    return table.set_axis(["Hold", "Do not hold", "Changed", "Mean AUROC"], axis=1)


def format_reading_changes(reading_verdicts: pd.DataFrame, variant: str) -> Layouts:
    """Return per setting the verdicts of `evaluate_readings` by default and under `variant`."""
    selected = reading_verdicts[reading_verdicts["variant"] == variant]
    return {
        format_setting(*setting): pd.DataFrame(
            {
                "Default reading": rows["default_verdict"],
                "Most favourable reading": rows["verdict"],
                "Changes": rows["is_changed"].map({True: "yes", False: "no"}),
            }
        ).set_axis(_label_claims(rows))
        for setting, rows in selected.groupby(SETTING, sort=False)
    }


def _label_claims(claims: pd.DataFrame) -> pd.MultiIndex:
    statements = claims["claim"] + ". " + claims["statement"]
    scores = [get_display_name("score", score) for score in claims["score"]]
    return pd.MultiIndex.from_arrays([statements.tolist(), scores])


def _join_verdicts(rows: pd.DataFrame) -> str:
    verdicts = rows["verdict"].mask(rows["verdict"] == UNTESTED, "not tested: " + rows["reason"])
    if verdicts.nunique() == 1:
        return str(verdicts.iloc[0])
    pairs = zip(rows["score"], verdicts, strict=True)
    return "; ".join(f"{get_display_name('score', score)} {verdict}" for score, verdict in pairs)
