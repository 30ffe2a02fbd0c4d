"""The stored block means of one data set and backbone, from which comparisons are estimated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mhui_study.config.display_names import get_display_name

BLOCK_TABLES = ("accuracy_blocks", "auroc_blocks", "combination_blocks")


class NotMeasuredError(Exception):
    """The run lacks a measurement that a claim needs."""


@dataclass
class BlockStatistics:
    """Look-ups in `tables`, each of which returns percentages of shape (seeds, blocks)."""

    tables: Mapping[str, pd.DataFrame]
    seed_counts: set[int] = field(default_factory=set)
    """The seed count of every measurement returned so far."""

    def require_methods(self, methods: Sequence[str]) -> None:
        """Raise `NotMeasuredError` unless all `methods` were run."""
        available = set(self._select_rows("auroc_blocks")["method"])
        if missing := [get_display_name("method", m) for m in methods if m not in available]:
            verb = "was" if len(missing) == 1 else "were"
            raise NotMeasuredError(f"{', '.join(missing)} {verb} not run")

    def get_auroc(
        self, method: str, score: str, epsilons: Sequence[float], attack: str = "fgsm"
    ) -> pd.DataFrame:
        """Return the AUROC of `method` and `score` under `attack`, averaged over `epsilons`."""
        rows = self._select_rows("auroc_blocks", method=method, attack=attack, score=score)
        return self._average_rows(rows, "paper_epsilon", epsilons)

    def get_combination_auroc(self, heads: str, score: str, epsilon: float) -> pd.DataFrame:
        """Return MH-UI's AUROC for `heads`, such as "1-3,10", at the paper's `epsilon`."""
        rows = self._select_rows("combination_blocks", heads=heads, score=score)
        return self._average_rows(rows, "paper_epsilon", [epsilon])

    def get_accuracy(self, method: str, heads: Sequence[int] | None = None) -> pd.DataFrame:
        """Return the accuracy of `method`, averaged over `heads` or of its final classifier."""
        rows = self._select_rows("accuracy_blocks", method=method)
        return self._average_rows(rows, "head", heads or [rows["head"].max()])

    def _select_rows(self, table_name: str, **filters: str) -> pd.DataFrame:
        if (rows := self.tables[table_name]).empty:
            raise NotMeasuredError(f"the run has no {table_name}.csv")
        for column, value in filters.items():
            if (rows := rows[rows[column] == value]).empty:
                raise NotMeasuredError(f"{get_display_name(column, value)} was not run")
        return rows

    def _average_rows(
        self, rows: pd.DataFrame, column: str, values: Sequence[float]
    ) -> pd.DataFrame:
        matches = np.isclose(rows[column].to_numpy()[:, None], values)
        if (missing := np.array(values)[~matches.any(0)]).size:
            label = column.replace("paper_epsilon", "ε =")
            raise NotMeasuredError(f"{label} {missing[0]:g} was not run")
        rows = rows[matches.any(1)]
        # Another data set of the run may have more block columns.
        means = rows.filter(like="block_").dropna(axis=1).groupby(rows["seed"]).mean()
        self.seed_counts.add(len(means))
        return means
