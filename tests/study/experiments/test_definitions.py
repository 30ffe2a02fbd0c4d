import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from mhui_study.experiments.definitions import import_from_notebook


@pytest.fixture
def import_value(tmp_path):
    def import_value(*sources):
        parameters = new_code_cell("params = 'quick'", metadata={"tags": ["parameters"]})
        notebook = new_notebook(cells=[parameters, *map(new_code_cell, sources)])
        nbformat.write(notebook, tmp_path / "cells.ipynb")
        return import_from_notebook(tmp_path / "cells.ipynb", "value")

    return import_value


def test_only_the_required_statements_run(import_value):
    cells = ["import math\nraise SystemExit", "def value(): return scale * math.pi", "scale = 2"]
    assert import_value(*cells, "%time value()\nother = 1 / 0")() == pytest.approx(6.283, abs=1e-3)


def test_later_changes_to_a_variable_are_included(import_value):
    cells = ["value = {'a': 1, 'b': 2}", "value['c'] = 3\ndel value['a']", "value.update(d=4)"]
    assert import_value(*cells, "value |= {'e': 5}") == {"b": 2, "c": 3, "d": 4, "e": 5}


def test_changes_inside_loops_and_conditions_are_included(import_value):
    cells = ["value = {}", "for key in 'ab':\n if key == 'b': value[key] = 1"]
    assert import_value(*cells, "value.setdefault('c', 2)") == {"b": 1, "c": 2}


@pytest.mark.parametrize("source", ["value = params", "other = 1", "value = ("])
def test_an_unusable_definition_is_an_error_that_names_the_notebook(import_value, source):
    with pytest.raises(ValueError, match=r"cells\.ipynb.*value"):
        import_value(source)
