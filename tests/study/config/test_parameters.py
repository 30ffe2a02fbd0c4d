import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from ruamel.yaml import YAML

from mhui_study.cli.main import main
from mhui_study.config.grid import TABLE_EPSILONS, format_head_indices, parse_head_indices
from mhui_study.config.loading import read_parameters
from mhui_study.config.parameters import Parameters
from mhui_study.config.values import get_dataset_label
from mhui_study.experiments.study import prepare_study

ROOT = Path(__file__).parents[3]
QUICK = ROOT / "params" / "quick.yaml"
STUDIES = [path for path in sorted(ROOT.glob("params/*.yaml")) if "attacks" not in path.name]


def test_the_paper_file_covers_every_table_and_panel():
    paper = read_parameters(ROOT / "params" / "paper.yaml")
    settings = {("cifar10", "googlenet"), ("svhn", "googlenet"), ("cifar10", "resnet18")}
    assert {job[:2] for job in paper.jobs} == settings
    assert len(paper.jobs) == 3 * 5 * 5
    assert (paper.epochs, paper.head_epochs, paper.width) == (100, 50, 1)
    assert [c.epsilon for c in paper.sweep] == pytest.approx([n / 40 for n in range(1, 21)])
    assert tuple(c.paper_epsilon for c in paper.table_conditions) == TABLE_EPSILONS


@pytest.mark.parametrize("path", STUDIES, ids=lambda path: path.stem)
def test_a_file_is_complete_enough_to_override_the_quick_study(path, project):
    with project.activate():
        assert read_parameters(QUICK, YAML(typ="safe").load(path)) == read_parameters(path)


def test_an_exclusion_removes_the_jobs_that_match_all_its_fields():
    overrides = {"methods": "mhui, dpn", "seeds": "0, 1", "exclude": "{method: dpn, seed: 1}"}
    jobs = read_parameters(QUICK, overrides).jobs
    assert [job[2:] for job in jobs] == [("mhui", 0), ("mhui", 1), ("dpn", 0)]


def test_every_parameter_is_documented():
    page = (ROOT / "docs" / "parameters.md").read_text(encoding="utf-8")
    assert [name for name in Parameters.model_fields if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("learning_rate", "1e-3", 0.001),
        ("pixel_epsilons", "8/255", (8 / 255,)),
        ("pixel_epsilons", "[2/255, 8 / 255]", (2 / 255, 8 / 255)),
        ("paper_epsilons", "[0.05, 0.1]", (0.05, 0.1)),
        ("paper_epsilons", "0.05,0.1", (0.05, 0.1)),
        ("datasets", "CIFAR-10", ("cifar10",)),
        ("backbones", "ResNet18", ("resnet18",)),
        ("methods", "[MH-UI, MC dropout]", ("mhui", "mc_dropout")),
        ("test_images", "all", None),
        ("calibration_images", "AUTO", None),
        ("seeds", "3", (3,)),
        ("seeds", "0,1,2", (0, 1, 2)),
        ("datasets", "CIFAR-10, SVHN", ("cifar10", "svhn")),
        ("datasets", "./cifar10", ("./cifar10",)),
        ("datasets", "sets/a, b", ("sets/a, b",)),
        ("image_size", "64", (64, 64)),
        ("image_size", "48x64", (48, 64)),
        ("calibration_images", "auto", None),
        ("optimizer", "AdamW", "adamw"),
        ("reduced_precision", "false", False),
        ("reduced_precision", "no", False),
        ("head_combinations", "1-3,10", {"googlenet": ("1-3,10",)}),
    ],
)
def test_values_accept_their_usual_spellings(key, text, expected, tmp_path):
    path = tmp_path / "text.yaml"
    path.write_bytes(f"\ufeff{key}: {text}\r\nood_datasets: Synthetic\r\n".encode())
    assert getattr(read_parameters(path), key) == expected
    assert getattr(read_parameters(QUICK, {key: text}), key) == expected


def test_a_dotted_key_replaces_one_entry_of_a_mapping():
    parameters = read_parameters(QUICK, {"method_options.dsui.components": "8"})
    assert parameters.get_method_options("dsui")["components"] == 8


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"epoch": "3"}, "epoch: unknown key; did you mean 'epochs'?"),
        ({"methods": "rlk"}, "methods: 'rlk' is unknown; did you mean 'rkl'?"),
        ({"paper_epsilons": "-0.1"}, "paper_epsilons: Input should be greater than or equal to 0"),
        ({"paper_epsilons": "0,05"}, "ambiguous"),
        ({"paper_epsilons": "[.nan]"}, "paper_epsilons"),
        ({"paper_epsilons": "0.1", "pixel_epsilons": "0.1"}, "not both"),
        ({"pixel_epsilons": "8"}, "8/255"),
        ({"seeds": "[1, 1]"}, "listed twice"),
        ({"seeds": "[]"}, "no job"),
        ({"head_combinations": "['1-11']"}, "from 1 to 10"),
        ({"head_combinations": "['4']"}, "single head"),
        ({"method_options": "{dpn: {ood_wait: 1}}"}, "did you mean 'ood_weight'?"),
        ({"exclude": "{methods: dpn}"}, "did you mean 'method'?"),
        ({"exclude": "{dataset: cifar10-smaple}"}, "did you mean 'cifar10-sample'?"),
        ({"datasets": "cifar10", "ood_datasets": "CIFAR-10"}, "its own domain"),
        ({"datasets": "[a/x.npz, b/x.npz]"}, "label 'x'"),
        ({"name": "../elsewhere"}, "name: "),
        ({"name": "/elsewhere"}, "name: "),
        ({"name": "..\\elsewhere"}, "name: "),
        ({"name": "nul.v2"}, "on Windows"),
        ({"datasets": "cifar01"}, "did you mean 'cifar10'?"),
        ({"ood_datasets": "syntetic"}, "did you mean 'synthetic'?"),
        ({"pixel_epsilons": "1e999999999"}, "finite"),
        ({"device": "GPU"}, "cuda or mps"),
        ({"image_size": "2000"}, "image_size: Input should be less than or equal to 1024"),
        ({"seeds": range(10**12)}, "the limit of 1,000"),
        ({"seeds": range(1000), "datasets": "cifar10, cifar100, svhn"}, "15,000"),
        ({"width": "1000", "pretrained": "false"}, "width: "),
        ({"head_units": "10000000"}, "head_units: "),
        ({"head_pool_size": "1000"}, "head_pool_size: "),
        ({"kind": "other"}, "kind: "),
        ({"width": "1"}, "set pretrained to false"),
        ({"calibration_images": "1500"}, "at most 1000"),
    ],
)
def test_invalid_parameters_are_named(overrides, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_parameters(QUICK, overrides)


def test_a_duplicate_key_is_named_with_its_line(tmp_path):
    (tmp_path / "twice.yaml").write_text("epochs: 1\nepochs: 2\n")
    with pytest.raises(ValueError, match=r'line 2.*duplicate key "epochs"'):
        read_parameters(tmp_path / "twice.yaml")


def test_an_error_is_reported_before_torch_is_imported():
    code = (
        "import sys; from mhui_study.cli.main import main; "
        "print(main(['run', '-p', 'epochs', 'many']), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == [
        "2",
        "False",
    ]


@given(st.sets(st.integers(1, 20), min_size=2))
def test_formatted_heads_parse_back(heads):
    assert parse_head_indices(format_head_indices(heads), 20) == tuple(sorted(heads))


@given(st.text())
def test_a_label_is_safe_in_a_path_a_page_and_a_spreadsheet(source):
    assert re.fullmatch(r"\w[\w-]*", get_dataset_label(source))


def test_an_empty_file_does_not_start_the_papers_study(tmp_path):
    (tmp_path / "empty.yaml").touch()
    with pytest.raises(ValueError, match="key: value"):
        read_parameters(tmp_path / "empty.yaml")


@given(st.text(alphabet="a./\\:~ \n"))
def test_a_name_that_is_accepted_is_one_plain_directory(name):
    with suppress(ValueError):
        accepted = Parameters(name=name).name
        assert (PureWindowsPath("results") / accepted).parts == ("results", name)
        assert name == name.strip(". ")


def test_a_path_given_with_p_is_not_read_as_yaml():
    assert read_parameters(QUICK, {"datasets": "sets/no #2: b"}).datasets == ("sets/no #2: b",)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-p pixel_epsilons -8/255", "pixel_epsilons: Input should be greater"),
        ("-p seeds 1 -p seeds 2", "-p seeds is given twice"),
        ("quik", "quick"),
    ],
)
def test_invalid_arguments_are_named(arguments, message, capsys):
    assert main(["run", "--dry-run", *arguments.split()]) == 2
    assert message in capsys.readouterr().err


def test_all_incompatibilities_with_the_data_are_listed(tmp_path):
    np.savez(
        tmp_path / "wide.npz", x=np.eye(10, 1025, dtype=np.uint8)[:, None], y=np.arange(10) % 2
    )
    with pytest.raises(ValueError, match=r"(?s)up to 1024.* 8 training.*pretrained"):
        prepare_study(read_parameters(QUICK, {"datasets": "wide.npz"}), tmp_path, tmp_path)


def test_a_copy_of_the_studys_data_is_refused_as_ood_data(project, make_arrays):
    arrays = {key: array[::-2] for key, array in make_arrays().items()}
    np.savez(project.directory / "copy.npz", **arrays)
    options = ["-p", "methods", "rkl", "-p", "ood_datasets", "copy.npz"]
    assert "ood_datasets: copy.npz" in project.command("run", "tiny", *options, status=2)


def test_a_directory_with_a_known_name_stays_a_path_when_stored(make_arrays, tmp_path):
    for index, pixels in enumerate(make_arrays()["x_test"]):
        (directory := tmp_path / "cifar10-sample" / str(index % 3)).mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(pixels).save(directory / f"{index}.png")
    own = read_parameters(ROOT / "params" / "own.yaml", {"datasets": str(directory.parent)})
    study = prepare_study(own, tmp_path, tmp_path)
    assert study.parameters.datasets == ("./cifar10-sample",)
    assert study.data["cifar10-sample"]["calibration_images"] == 4
