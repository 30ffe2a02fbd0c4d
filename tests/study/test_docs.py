import re
import runpy
from pathlib import Path

import pytest

from mhui_study.results import Results

ROOT = Path(__file__).parents[2]


def read_code_blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


@pytest.mark.parametrize("page", ["README.md", "docs/library.md"])
def test_the_examples_run(page, tmp_path, capsys):
    (tmp_path / "example.py").write_text(
        "\n".join(read_code_blocks(page, "python")), encoding="utf-8"
    )
    runpy.run_path(str(tmp_path / "example.py"))
    assert "auroc" in capsys.readouterr().out


def test_the_detectors_example_runs(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("example.py").write_text(
        read_code_blocks("docs/detector.md", "python")[0], encoding="utf-8"
    )
    runpy.run_path("example.py")
    assert "False" in capsys.readouterr().out
    assert Path("my-detector/detector.json").exists()


def test_the_extension_examples_run(project):
    source = "\n".join(read_code_blocks("docs/extending.md", "python"))
    (project.directory / "examples.py").write_text(source, encoding="utf-8")
    options = ["-p", "plugins", "examples.py", "-p", "backbones", "plainnet"]
    options += ["-p", "methods", "mhui, smoothing", "-p", "controls", "brighten"]
    project.skip_figures()
    run_directory, _ = project.run(*options)
    assert "margin" in set(Results(run_directory).auroc["score"])


def test_links_between_pages_have_a_target():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
