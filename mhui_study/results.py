"""The public interface to a stored run."""

from mhui_study.analysis.run_tables import RunTables
from mhui_study.reporting import attack_report, overview
from mhui_study.reporting.page import render_template

# The module with `build_overview` and `format_headline`, by the experiment's `kind`.
_OVERVIEW_MODULES = {"sweep": overview, "attacks": attack_report}


class Results(RunTables):
    """A run's tables as DataFrames. A notebook displays its setup and findings."""

    def __repr__(self) -> str:
        name = f"{self.manifest['study']}/{self.run_directory.name}"
        return f"Results of {name}: {len(self.jobs)} of {len(self.parameters.jobs)} jobs"

    def _repr_html_(self) -> str:
        return render_template(
            "results.html",
            title=repr(self),
            overview=_OVERVIEW_MODULES[self.parameters.kind].build_overview(self),
            table_names=self.table_names,
        )

    def format_headline(self) -> str:
        """Return the run's warnings and main result as text for a terminal."""
        return str(_OVERVIEW_MODULES[self.parameters.kind].format_headline(self))
