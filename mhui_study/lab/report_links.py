"""Links from a notebook to the stored reports."""

from pathlib import Path
from urllib.parse import quote

from IPython.display import HTML

from mhui_study.config.project import find_project_directory, format_relative_path
from mhui_study.reporting.page import render_template


def link_reports(results: Path | str = "results") -> HTML:
    """Return a list of links to every `report.html` under `results`, by study and newest first.

    A relative `results` starts at the project directory.
    """
    directory = find_project_directory() / Path(results).expanduser()
    paths = sorted(directory.glob("[!.]*/*/report.html"), reverse=True)
    links = {
        path.parent.relative_to(directory).as_posix(): quote(format_relative_path(path, Path.cwd()))
        for path in sorted(paths, key=lambda path: path.parents[1])
    }
    return HTML(render_template("report_links.html", links=links))
