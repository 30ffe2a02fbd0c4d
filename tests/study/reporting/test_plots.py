import html
from io import BytesIO, StringIO

import matplotlib as mpl
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mhui_study.reporting import plots
from mhui_study.reporting.plots import style


@pytest.mark.parametrize("name", [r"$\nosuch_$", "_<script>50%</script>"])
def test_names_stay_text_in_figures(name, stored_run):
    image, sweep = np.zeros((1, 3, 4, 4)), stored_run.sweep
    for figure in (
        plots.plot_adversarial_examples({name: (image, [name])}),
        plots.plot_auroc_by_epsilon(sweep.assign(dataset=name), 2),
        plots.plot_auroc_by_epsilon(sweep.replace({"method": {"dsui": f"x{name}"}}), 2),
        plots.plot_subset_aurocs(stored_run["subsets"].assign(dataset=name), [0.1]),
        plots.plot_head_contributions(stored_run["contributions"].assign(dataset=name)),
    ):
        with mpl.rc_context({"svg.fonttype": "none"}):
            figure.savefig(svg := StringIO(), format="svg")
        assert html.escape(name) in svg.getvalue()


@pytest.mark.parametrize(
    ("panels", "width"),
    [(["score"], style.TWO_COLUMN_WIDTH), (["dataset"], style.ONE_COLUMN_WIDTH)],
)
def test_pdf_has_truetype_fonts_and_a_column_width(stored_run, panels, width):
    plots.plot_sweep(stored_run.sweep, 2, panels).savefig(pdf := BytesIO(), format="pdf")
    assert b"/FontFile2" in pdf.getvalue() and b"/Type3" not in pdf.getvalue()
    assert f"/MediaBox [ 0 0 {72 * width:g} ".encode() in pdf.getvalue()


@given(st.sets(st.text(min_size=1), max_size=20))
def test_every_name_has_its_own_colour(custom_names):
    built_in = style.get_palette(["mhui", "softmax", "mc_dropout", "dpn", "rkl", "dsui"])
    palette = style.get_palette([*custom_names, *built_in])
    assert len(set(palette.values())) == len(palette)
    assert built_in.items() <= palette.items()


def test_method_keeps_its_colour_in_every_panel(stored_run):
    rows = stored_run.sweep.query("method == 'mhui'")
    table = pd.concat(
        [rows.assign(method="b"), rows.query("score == 'entropy'").assign(method="a")]
    )
    figure = plots.plot_auroc_by_epsilon(table, 2)
    styles = {(line.get_label(), line.get_color()) for axes in figure.axes for line in axes.lines}
    assert len(styles) == len({color for _, color in styles}) == 2


def test_legend_notes_unequal_seed_counts(stored_run):
    sweep = stored_run.sweep
    assert not plots.plot_auroc_by_epsilon(sweep, 2).legends[0].get_title().get_text()
    sweep = pd.concat([sweep, sweep.query("method == 'mhui'").assign(seed=1)])
    assert "1 to 2" in plots.plot_auroc_by_epsilon(sweep, 2).legends[0].get_title().get_text()


def test_accuracy_curve_starts_from_the_clean_accuracy(stored_run):
    clean = stored_run.clean_accuracy
    line = plots.plot_accuracy_by_epsilon(stored_run.sweep, 2, clean).axes[0].lines[0]
    assert line.get_xydata()[0].tolist() == [0, clean.query("method == 'mhui'")["accuracy"].mean()]
