"""The HTML report of any experiment, and the table and figure files behind it."""

import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader
from PIL import Image
lazy from matplotlib.figure import Figure

from mhui_core.utils.files import write_atomically
from mhui_study.reporting.latex import format_latex_table
from mhui_study.storage.records import write_table, write_text

_TEMPLATES = Environment(loader=PackageLoader("mhui_study"), autoescape=True)


def render_template(template: str, **values: object) -> str:
    """Return `templates/<template>` rendered with `values`, which are HTML-escaped."""
    return _TEMPLATES.get_template(template).render(values)


@dataclass(frozen=True)
class Overview:
    """The text of a report."""

    title: str
    introduction: str
    """Shown on the first screen, after `warnings`."""
    setup: Sequence[str]
    findings: Mapping[str, Sequence[str]]
    """Sentences by subtitle. With warnings and no findings, the page collapses its sections."""
    warnings: Sequence[str] = ()
    is_collapsible: bool = True


@dataclass(frozen=True, repr=False)
class ReportItem:
    """Tables or a figure with a caption, displayed alike in a notebook and in the report."""

    title: str
    caption: str
    tables: Mapping[str, pd.DataFrame] = field(default_factory=dict)
    """Tables of text by subtitle."""
    png_base64: str = ""

    def __repr__(self) -> str:
        return self.title

    def _repr_html_(self) -> str:
        return render_template("item.html", item=self)

    def render_tables(self) -> dict[str, str]:
        """Return each table as escaped HTML, with no line break inside an interval."""
        return {
            subtitle: table.replace(
                {"± ": "±\xa0", r"(?<=\d), (?=-?[\d.]+\])": ",\xa0"}, regex=True
            )
            .rename_axis(index=[None] * table.index.nlevels)
            .to_html(border=0)
            for subtitle, table in self.tables.items()
        }


class ReportPage:
    """Writes tables, figures and `report.html` into `directory`.

    Items appear in the order in which they are added. Those before the first `start_section`
    form the first screen.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.sections: dict[str, dict[str, ReportItem]] = {"": {}}
        self._section_title = ""

    def start_section(self, title: str) -> None:
        """Put the following items under the heading `title`."""
        self._section_title = title

    def add_table(
        self,
        name: str,
        values: pd.DataFrame,
        layouts: Mapping[str, pd.DataFrame],
        title: str,
        caption: str,
    ) -> ReportItem:
        """Write `values` to `tables/<name>.csv`, and `layouts` to `tables/<name>.tex`.

        `layouts` holds the displayed tables of text, by subtitle.
        """
        write_table(self.directory / "tables" / f"{name}.csv", values)
        heading = title if title.endswith("?") else f"{title}."
        latex_tables = [
            format_latex_table(
                table, f"{heading} {caption} {subtitle}".strip(" .") + ".", f"tab:{name}-{number}"
            )
            for number, (subtitle, table) in enumerate(layouts.items(), 1)
        ]
        write_text(self.directory / "tables" / f"{name}.tex", "\n".join(latex_tables))
        return self._add_item(name, ReportItem(title, caption, tables=layouts))

    def add_figure(
        self, name: str, figure: Figure, title: str, caption: str, *, is_photographic: bool = False
    ) -> ReportItem:
        """Write `figure` to `figures/<name>.pdf` and `figures/<name>.png`.

        The PNG has 256 colours, unless the figure `is_photographic`.
        """
        figure.savefig(raster := BytesIO(), format="png", pil_kwargs={"compress_level": 0})
        figure.set_layout_engine("none")  # The PDF reuses the computed layout.
        with write_atomically(self.directory / "figures" / f"{name}.pdf") as temporary_path:
            figure.savefig(temporary_path, format="pdf")
        image = Image.open(raster).convert("RGB")
        if not is_photographic:
            # A palette cuts the size to a third, and a run stores each figure three times.
            image = image.quantize(method=Image.Quantize.FASTOCTREE)
            # Quantization turns the white background slightly grey.
            image.putpalette([255 if level > 251 else level for level in image.getpalette() or ()])
        with write_atomically(path := self.directory / "figures" / f"{name}.png") as temporary_path:
            image.save(temporary_path, "png")
        png_base64 = b64encode(path.read_bytes()).decode()
        return self._add_item(name, ReportItem(title, caption, png_base64=png_base64))

    def write(self, overview: Overview, manifest: Mapping[str, Any]) -> Path:
        """Write the self-contained `report.html` of the run with `manifest`; return its path."""
        parameters = manifest["parameters"]
        page = render_template(
            "report.html",
            overview=overview,
            manifest=manifest,
            sections=self.sections,
            parameters={k: json.dumps(v, ensure_ascii=False) for k, v in parameters.items()},
        )
        write_text(path := self.directory / "report.html", page)
        return path

    def _add_item(self, name: str, item: ReportItem) -> ReportItem:
        self.sections.setdefault(self._section_title, {})[name] = item
        return item
