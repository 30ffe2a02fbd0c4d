import inspect
import runpy
from pathlib import Path

import pytest

import mhui_core as mh
import mhui_detector

SCRIPT_PATH = Path(__file__).parents[2] / "scripts" / "generate_api_reference.py"


def test_the_api_reference_is_current():
    script = runpy.run_path(str(SCRIPT_PATH))
    actual = script["OUTPUT_PATH"].read_text(encoding="utf-8")
    assert actual == script["render_reference"](), "run python -m scripts.generate_api_reference"


@pytest.mark.parametrize("module", [mh, mh.attacks, mhui_detector], ids=lambda m: m.__name__)
def test_every_public_name_has_a_docstring(module):
    assert [name for name in module.__all__ if not inspect.getdoc(getattr(module, name))] == []
