"""Measurements averaged over seeds, and their layout as tables of text."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from mhui_study.analysis.run_tables import SETTING
from mhui_study.config import display_names

type Layouts = dict[str, pd.DataFrame]
"""Tables of text, by subtitle."""


def aggregate_seeds(table: pd.DataFrame, by: Sequence[str], value: str) -> pd.DataFrame:
    """Return `mean`, `std`, `seeds` and `images` of the column `value`, per setting and `by`.

    If `table` has `<value>_se`, `low` and `high` bound a 95% interval over the test images.
    """
    groups = table.groupby([*SETTING, *by], sort=False)
    summary = groups.agg(
        mean=(value, "mean"), std=(value, "std"), seeds=(value, "count"), images=("images", "max")
    )
    if f"{value}_se" in table:
        # The standard error of a mean is at most the mean of the standard errors.
        half_width = 1.96 * groups[f"{value}_se"].mean()
        summary["low"] = (summary["mean"] - half_width).clip(lower=0)
        summary["high"] = (summary["mean"] + half_width).clip(upper=100)
    return summary.round(4).reset_index()


def pivot_text(table: pd.DataFrame, rows: Sequence[str], columns: Sequence[str]) -> pd.DataFrame:
    """Pivot the column `text` of `table` by `rows` and `columns`, in order of first appearance."""
    pivoted = table.pivot(index=list(rows), columns=list(columns), values="text")
    index, header = (table.set_index(list(keys)).index.unique() for keys in (rows, columns))
    pivoted = pivoted.reindex(index=index, columns=header).fillna("")
    return pivoted.rename_axis(index=[None] * len(rows), columns=[None] * len(columns))


@dataclass(frozen=True)
class Summary:
    """`values` from `aggregate_seeds`, to be pivoted by the columns `rows` and `columns`."""

    values: pd.DataFrame
    rows: Sequence[str]
    columns: Sequence[str]
    epsilon_scale: float
    split: str = "test"

    def format_tables(self) -> Layouts:
        """Return a table of text per setting, by a subtitle that explains its one kind of interval.

        That is the standard deviation if there are several seeds, else the 95% interval.
        """
        tables = {}
        for setting, values in self.values.groupby(SETTING, sort=False):
            text, note = _format_means(values["mean"], values["std"]), ""
            seed_counts = set(values["seeds"])
            if values.filter(["std", "paper_std"]).notna().any(axis=None):
                note = "; ± is the standard deviation over seeds"
                note += " (absent for 1 seed)" * (1 in seed_counts)
            elif "low" in values:
                note = "; brackets hold the 95% interval over these images"
                bounds = values[["low", "high"]].itertuples(index=False)
                text += [f" [{a:.1f}, {b:.1f}]" if pd.notna(a) else "" for a, b in bounds]
            subtitle = (
                f"{display_names.format_setting(*setting)}: "
                f"{display_names.format_seed_counts(seed_counts)}, "
                f"{display_names.format_count(values['images'].max(), f'{self.split} image')}{note}"
            )
            tables[subtitle] = self._pivot_values(values.assign(text=text, source="Measured"))
        return tables

    def _pivot_values(self, values: pd.DataFrame) -> pd.DataFrame:
        rows, columns = list(self.rows), list(self.columns)
        if "paper_mean" in values and not (reported := values.dropna(subset="paper_mean")).empty:
            text = _format_means(reported["paper_mean"], reported.get("paper_std"))
            reported = reported.assign(source="Paper", text=text)
            values = pd.concat([values, reported]).sort_index(kind="stable")
            rows += ["source"] if columns else []
        rows, columns = rows or ["source"], columns or ["source"]
        labels = {key: values[key].map(self._format_label, column=key) for key in rows + columns}
        return pivot_text(values.assign(**labels), rows, columns)

    def _format_label(self, value: float, column: str) -> str:
        if column == "paper_epsilon":
            return display_names.format_epsilon(value, self.epsilon_scale)
        return display_names.get_display_name(column, value)


def _format_means(means: pd.Series, deviations: pd.Series | None) -> pd.Series:
    # The offset makes a decimal tie such as 80.55 round up despite its binary representation.
    text = (means + 1e-9).map("{:.1f}".format).where(means.notna(), "")
    if deviations is None:
        return text
    return text + deviations.map(" ± {:.1f}".format).where(deviations.notna(), "")
