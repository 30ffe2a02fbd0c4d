import re
import shutil
from pathlib import Path

import nbformat
import pytest

from mhui_study.lab.interactive import InteractiveFigure
from scripts.refresh_notebooks import refresh_outputs

NOTEBOOKS = Path(__file__).parents[3] / "notebooks"
WITH_OUTPUTS = [NOTEBOOKS / "explorer.ipynb", *sorted(NOTEBOOKS.glob("tutorials/*.ipynb"))]


def read_outputs(path):
    return [output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])]


def execute_tutorial(number, **parameters):
    """Execute the tutorial's code in this process; return its namespace and its answers' code."""
    cells, namespace = nbformat.read(WITH_OUTPUTS[number], 4).cells, {}
    for cell in cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
        if "parameters" in cell.metadata.get("tags", []):
            namespace |= parameters
    text = "\n".join(cell.source for cell in cells)
    return namespace, re.findall(r"```python\n(.*?)\n```", text, re.DOTALL)


@pytest.mark.parametrize("path", WITH_OUTPUTS, ids=lambda path: path.stem)
def test_stored_outputs_have_images_and_need_no_kernel(path):
    text, outputs = path.read_text(encoding="utf-8"), read_outputs(path)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(o.output_type == "error" or o.get("name") == "stderr" for o in outputs)
    assert "vnd.jupyter.widget" not in text and not re.search(r"/(tmp|home|Users)/", text)
    assert len(text) < 500_000


def test_links_resolve_and_the_start_page_links_every_notebook():
    notebooks = {*NOTEBOOKS.glob("*.ipynb"), *WITH_OUTPUTS}
    targets = {
        path: {
            (path.parent / target).resolve()
            for target in re.findall(r"\]\(([\w./]+\.ipynb)\)", path.read_text(encoding="utf-8"))
        }
        for path in notebooks
    }
    assert set().union(*targets.values()) <= notebooks
    assert targets[start_page := NOTEBOOKS / "0_start.ipynb"] == notebooks - {start_page}


def test_tutorial_1_answer_shows_the_targeted_attack_from_a_new_cell(drawn_texts):
    namespace, (answer,) = execute_tutorial(1)
    statements, _, last_line = answer.rpartition("\n")
    exec(statements, namespace)
    drawn_texts.clear()
    figure = eval(last_line, namespace)
    assert isinstance(figure, InteractiveFigure)
    figure.controls["levels"].value = 16
    assert any(text.startswith("frog") for text in drawn_texts)


def test_tutorial_2_formula_matches_the_library():
    namespace, _ = execute_tutorial(2)
    expected = namespace["mh"].dirichlet.fit(namespace["heads"]).tolist()
    assert namespace["alpha"].tolist() == pytest.approx(expected)


def test_tutorial_3_counts_only_successful_attacks():
    namespace, (answer,) = execute_tutorial(3, count=12)
    exec(answer, namespace)
    for scored in namespace["adversarial"].values():
        assert 0 < len(scored.scores) <= namespace["is_correct"].sum()


def test_tutorial_4_saves_a_detector(tmp_path):
    namespace, _ = execute_tutorial(4, output=tmp_path, max_images=40, epochs=1, count=6)
    assert any((tmp_path / "detector").iterdir())
    assert all(row["undetected"] <= row["misclassified"] for row in namespace["rows"])


def test_refresh_stores_the_image_and_no_widget(results_directory):
    path = Path(shutil.copy(NOTEBOOKS / "explorer.ipynb", results_directory.parent))
    before = nbformat.read(path, 4)
    refresh_outputs(path)
    (output,) = read_outputs(path)
    assert set(output.data) == {"image/png", "text/plain"}
    assert output not in read_outputs(NOTEBOOKS / "explorer.ipynb")
    after = nbformat.read(path, 4)
    assert [cell.source for cell in after.cells] == [cell.source for cell in before.cells]
    assert after.metadata == before.metadata
