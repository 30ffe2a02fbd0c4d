"""The report of the ε sweep."""

from pathlib import Path

import pandas as pd

from mhui_study.analysis import readings
from mhui_study.analysis.claim_evaluation import CLAIM_COLUMNS, CLAIM_KEY, evaluate_claims
from mhui_study.analysis.run_tables import SETTING, RunTables
from mhui_study.analysis.validity import find_invalid_jobs, select_valid_rows
from mhui_study.config.display_names import get_display_name
from mhui_study.reporting import plots, verdict_tables
from mhui_study.reporting.overview import build_overview, get_main_score
from mhui_study.reporting.page import ReportItem, ReportPage
from mhui_study.reporting.summary import Summary
from mhui_study.storage.records import write_table

VERDICT_CAPTION = (
    "A claim holds if the deciding confidence interval (CI) lies above the margin, does not hold "
    "if it lies below, and is otherwise inconclusive. The CI covers test images and seeds. Its "
    "level exceeds 95% where the verdict rests on an interval widened for the claim's number of "
    "comparisons (Bonferroni)."
)


class SweepReport(ReportPage):
    """Writes the report of `run` into `directory`."""

    def __init__(self, run: RunTables, directory: Path) -> None:
        super().__init__(directory)
        self.run = run
        claims, comparisons = evaluate_claims(run)
        write_table(directory / "tables" / "comparisons.csv", comparisons)
        self._stored_claims = claims[CLAIM_COLUMNS]
        invalid = {(j.dataset, j.backbone) for j in find_invalid_jobs(run) if j.method == "mhui"}
        self.claims = claims[[key not in invalid for key in claims[SETTING].itertuples(False)]]

    def add_summary(self, name: str, summary: Summary, title: str, caption: str) -> ReportItem:
        """Add `summary` as the table `name`."""
        return self.add_table(name, summary.values, summary.format_tables(), title, caption)

    def add_headline(self) -> list[ReportItem]:
        """Add the first screen: a verdict per claim of the paper, and the main figure."""
        items = []
        if not (claims := self.claims[self.claims["paper"] != ""]).empty:
            matrix = verdict_tables.format_verdict_matrix(claims)
            values = matrix.rename_axis("claim").reset_index()
            title, answer = "Does the paper reproduce?", verdict_tables.format_answer(claims)
            answer += " A dash: no such claim."
            items.append(self.add_table("verdicts", values, {"": matrix}, title, answer))
        if not (sweep := select_valid_rows(self.run, self.run.sweep)).empty:
            score = get_main_score(sweep)
            sweep = sweep[sweep["score"] == score]
            figure = plots.plot_sweep(sweep, self.run.parameters.paper_epsilon_scale, SETTING)
            title = f"Detection by method ({get_display_name('score', score)})"
            caption = "AUROC 50 is chance. A band is ± one standard deviation over seeds."
            items.append(self.add_figure("overview", figure, title, caption))
        return items

    def add_verdicts(self) -> ReportItem:
        """Add the evidence on the paper's claims. `claims.csv` has the further questions too."""
        layouts = verdict_tables.format_claim_tables(self.claims[self.claims["paper"] != ""])
        title = "Verdicts and their evidence"
        caption = VERDICT_CAPTION if layouts else "No valid job has a setting of the paper."
        return self.add_table("claims", self._stored_claims, layouts, title, caption)

    def add_further_verdicts(self) -> ReportItem:
        """Add the verdicts on this project's own questions."""
        questions = self.claims[self.claims["paper"] == ""]
        layouts = verdict_tables.format_claim_tables(questions)
        title = "Verdicts on further questions"
        return self.add_table(
            "questions", questions[CLAIM_COLUMNS], layouts, title, VERDICT_CAPTION
        )

    def add_readings(self) -> list[ReportItem]:
        """Add those comparisons of the readings of Eq. 3 for which the run has the inputs."""
        items = []
        if not (distances := readings.compute_table_1_distances(self.run)).empty:
            layouts = verdict_tables.format_distance_tables(distances)
            title = "Distance from the paper's Table 1"
            caption = "Root mean square difference in AUROC points, after averaging over seeds."
            items.append(self.add_table("reading_distances", distances, layouts, title, caption))
        verdicts = readings.evaluate_readings(self.run)
        if not verdicts.empty and not (verdicts := verdicts.merge(self.claims[CLAIM_KEY])).empty:
            items += self._add_reading_verdicts(verdicts)
        return items

    def finish(self) -> Path:
        """Write the joined `auroc.csv` and `accuracy.csv`, and the page; return its path."""
        write_table(self.directory / "tables" / "auroc.csv", self.run.auroc)
        write_table(self.directory / "tables" / "accuracy.csv", self.run["accuracy"])
        return self.write(build_overview(self.run), self.run.manifest)

    def _add_reading_verdicts(self, verdicts: pd.DataFrame) -> list[ReportItem]:
        ranking = readings.rank_readings(self.run, verdicts)
        best = ranking["variant"].iloc[0]
        return [
            self.add_table(
                "reading_ranking",
                ranking,
                {"": verdict_tables.format_reading_ranking(ranking)},
                "Verdicts under every reading",
                "Counts over the paper's claims, settings and scores. The most favourable reading "
                "comes first: most verdicts that hold, then fewest that do not, then the highest "
                "mean AUROC. It is selected on the test images, in the paper's favour.",
            ),
            self.add_table(
                "reading_verdicts",
                verdicts,
                verdict_tables.format_reading_changes(verdicts, best),
                f"Verdicts under the most favourable reading: {best}",
                "The CSV file has the verdicts under every reading.",
            ),
        ]
