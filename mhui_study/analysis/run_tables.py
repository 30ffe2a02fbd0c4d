"""The stored tables of one run, joined across its finished jobs."""

from pathlib import Path

import pandas as pd

from mhui_study.config.display_names import add_display_names
from mhui_study.config.loading import parse_stored_parameters
from mhui_study.storage.runs import get_job_directory, list_finished_jobs, read_manifest

SETTING = ["dataset", "backbone"]
JOB_COLUMNS = [*SETTING, "method", "seed"]


def select_setting(table: pd.DataFrame, dataset: str, backbone: str) -> pd.DataFrame:
    """Return the rows of `table` that belong to `dataset` and `backbone`."""
    return table if table.empty else table[(table[SETTING] == [dataset, backbone]).all(axis=1)]


class RunTables:
    """The run in `run_directory`. `run["auroc"]` joins that table of every finished job."""

    def __init__(self, run_directory: Path | str) -> None:
        self.run_directory = Path(run_directory)
        self.manifest = read_manifest(self.run_directory)
        self.parameters = parse_stored_parameters(self.manifest["parameters"])
        self.jobs = list_finished_jobs(self.run_directory, self.parameters)
        # The attack benchmark of release 0.1.0 had no jobs, and stored only the joined tables.
        self._is_joined = not self.manifest["cells"] and self.manifest["status"] == "finished"
        if self._is_joined:
            self.jobs = self.parameters.jobs
        self.attack: str = self.manifest.get("attack", "fgsm")
        """The attack of the ε sweep."""
        self.split: str = self.parameters.evaluation_split
        """The images that were scored."""
        add_display_names(self.manifest.get("display_names", {}))
        if not self.jobs:
            raise ValueError(f"{run_directory} has no finished job")
        self._tables: dict[str, pd.DataFrame] = {}

    def __getitem__(self, name: str) -> pd.DataFrame:
        """Return the table `name` with the columns `JOB_COLUMNS`; empty if no job has it."""
        if self._is_joined:
            path = self.run_directory / "tables" / f"{name}.csv"
            return _read_table(path) if path.exists() else pd.DataFrame()
        if name not in self._tables:
            tables = []
            for job in self.jobs:
                if (path := get_job_directory(self.run_directory, job) / f"{name}.csv").exists():
                    table = _read_table(path)
                    # The table's `method` takes precedence: an MH-UI job also has softmax rows.
                    tables.append(pd.DataFrame(job._asdict(), index=table.index).assign(**table))
            self._tables[name] = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
        return self._tables[name].copy()

    @property
    def table_names(self) -> list[str]:
        """The names that `run[name]` has a table for."""
        pattern = "tables/[!.]*.csv" if self._is_joined else "cells/*/[!.]*.csv"
        return sorted({path.stem for path in self.run_directory.glob(pattern)})

    @property
    def settings(self) -> list[tuple[str, str]]:
        """The (dataset, backbone) pairs that have a finished job."""
        return list(dict.fromkeys((job.dataset, job.backbone) for job in self.jobs))

    @property
    def auroc(self) -> pd.DataFrame:
        """Every AUROC once: the sweeps, and MH-UI's other head combinations."""
        table = pd.concat([self["auroc"], self["combinations"]], ignore_index=True)
        key_columns = table.columns[: table.columns.get_loc("auroc")]
        return table.drop_duplicates(key_columns).astype({"main": bool} if "main" in table else {})

    @property
    def sweep(self) -> pd.DataFrame:
        """Each method's main rows under the swept attack."""
        table = self["auroc"]
        return table[table["main"] & (table["attack"] == self.attack)]

    @property
    def clean_accuracy(self) -> pd.DataFrame:
        """A row per job: its final classifier's accuracy on clean test images, in percent."""
        return self["accuracy"].groupby(JOB_COLUMNS, sort=False).tail(1)

    def select_table_epsilons(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return the rows of `table` whose `paper_epsilon` the report's tables show."""
        epsilons = [condition.paper_epsilon for condition in self.parameters.table_conditions]
        return table[table["paper_epsilon"].isin(epsilons)]


def _read_table(path: Path) -> pd.DataFrame:
    # Rows are matched on ε, and the float parser of pandas 2 can be off in the last digit.
    converters = dict.fromkeys(["epsilon", "paper_epsilon"], lambda text: float(text or "nan"))
    return pd.read_csv(path, dtype={"dataset": str, "heads": str}, converters=converters)
