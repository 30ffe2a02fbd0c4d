import re
import shutil

import pandas as pd
import pytest

import mhui_core as mh
from mhui_study.config.display_names import get_display_name
from mhui_study.results import Results

EXAMPLE = {"plugins": "plugins/my_extensions.py", "backbones": "plainnet"}

UNUSABLE_BACKBONE = """
import mhui_core as mh
from torch import nn

@mh.register_backbone("unusable")
def build(num_classes):
    return nn.Sequential(nn.Flatten(), nn.Linear(7, num_classes))
"""


def test_registered_things_reach_the_tables_which_open_without_the_plugin(project):
    run_directory, _ = project.run(**EXAMPLE, methods="mhui, smoothing", controls="half_fgsm")
    table = pd.read_csv(run_directory / "tables" / "auroc.csv")
    assert set(table["backbone"]) == {"plainnet"}
    assert set(table["method"]) == {"mhui", "softmax", "smoothing"}
    assert set(table["attack"]) == {"fgsm", "half_fgsm"}
    assert set(table["score"]) == {"max_probability", "entropy", "margin"}

    shutil.rmtree(project.directory / "plugins")
    assert len(Results(run_directory).jobs) == 2
    project.command("compare", run_directory, run_directory)
    project.command("redraw", run_directory)
    report = (run_directory.with_name("scratch") / "report.html").read_text(encoding="utf-8")
    assert all(name in report for name in ("PlainNet", "Label smoothing"))


def test_a_registered_score_has_its_display_name_before_any_run(project):
    with project.activate():
        mh.register_score("first_head", display_name="First head")(lambda probs: probs[:, 0, 0])
        assert get_display_name("score", "first_head") == "First head"


def test_a_plugin_can_be_named_as_a_module(project):
    (project.directory / "plugins/my_extensions.py").rename(project.directory / "extras.py")
    options = ["-p", "plugins", "extras", "-p", "methods", "smoothing"]
    assert "smoothing_seed0" in project.command("run", "tiny", "--dry-run", *options)


@pytest.mark.parametrize(
    ("filename", "source", "message"),
    [
        ("broken.py", "\n1 / 0", "broken.py, line 2: ZeroDivisionError"),
        ("broken.py", "def", "SyntaxError"),
        ("random.py", "", "'random'"),
        ("absent.py", None, "absent.py"),
    ],
)
def test_an_unusable_plugin_is_named(project, filename, source, message):
    if source is not None:
        (project.directory / filename).write_text(source)
    assert message in project.command("run", "tiny", "-p", "plugins", filename, status=2)


def test_a_library_backbone_runs_by_name(project):
    project.skip_figures()
    name = "torchvision/shufflenet_v2_x0_5"
    run_directory, _ = project.run(backbones=name, epochs=1, paper_epsilons=0.1, controls="[]")
    assert set(Results(run_directory).auroc["backbone"]) == {name}
    assert all(re.fullmatch(r"[\w-]+", path.name) for path in run_directory.glob("cells/*"))


@pytest.mark.parametrize("backbone", ["unusable", "torchvision/absent"])
def test_an_unusable_backbone_is_refused_before_anything_is_written(project, backbone):
    (project.directory / "networks.py").write_text(UNUSABLE_BACKBONE)
    options = ["-p", "plugins", "networks.py", "-p", "backbones", backbone]
    assert backbone in project.command("run", "tiny", *options, status=2)
    assert not (project.directory / "results").exists()
