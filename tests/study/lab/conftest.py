import shutil
from pathlib import Path

import pytest
from matplotlib.axes import Axes


@pytest.fixture
def drawn_texts(monkeypatch):
    """Every string passed to `Axes.text`."""
    texts, draw_text = [], Axes.text

    def record_text(axes, x, y, text, *args, **kwargs):
        texts.append(text)
        return draw_text(axes, x, y, text, *args, **kwargs)

    monkeypatch.setattr(Axes, "text", record_text)
    return texts


@pytest.fixture
def results_directory(tmp_path):
    """A results directory that holds the stored run as `old/v1`."""
    shutil.copytree(Path(__file__).parents[2] / "stored/format-1", tmp_path / "results/old/v1")
    return tmp_path / "results"
