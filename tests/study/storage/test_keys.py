import ast
import sys
from functools import partial

import numpy as np
import pytest
import torch

import mhui_core as mh
from mhui_study.config.grid import Job
from mhui_study.config.loading import read_parameters
from mhui_study.config.parameters import Parameters
from mhui_study.experiments.context import JobContext
from mhui_study.experiments.study import prepare_study
from mhui_study.experiments.sweep import SWEEP_CODE, compute_stage_keys
from mhui_study.experiments.training import TRAINING_CODE
from mhui_study.storage import keys
from mhui_study.storage.keys import compute_cache_key, compute_digest

STAGES = ["backbone", "heads", "sweep", "tables"]

# A change to each parameter, and the first stage of an MH-UI job that it invalidates.
CHANGES = {
    "name": ("other", None),
    "datasets": ("[colours.npz, other.npz]", None),
    "backbones": ("[resnet18, googlenet]", None),
    "methods": ("[mhui, dpn]", None),
    "seeds": ("[0, 1]", None),
    "exclude": ("{method: dpn}", None),
    "ood_datasets": ("other.npz", None),
    "method_options": ("{dpn: {ood_weight: 2}}", None),
    "plugins": ("plugins/my_extensions.py", "tables"),
    "head_combinations": ("['1-2']", "tables"),
    "paper_epsilons": ("0.3", "sweep"),
    "pixel_epsilons": ("0.3", "sweep"),
    "paper_epsilon_scale": ("1", "sweep"),
    "controls": ("pgd", "sweep"),
    "test_images": ("10", "sweep"),
    "evaluation_split": ("calibration", "sweep"),
    "head_units": ("9", "heads"),
    "head_pool_size": ("1", "heads"),
    "head_augmentation": ("true", "heads"),
    "head_epochs": ("9", "heads"),
    "head_learning_rate": ("0.5", "heads"),
    "train_images": ("50", "backbone"),
    "calibration_images": ("10", "backbone"),
    "image_size": ("6", "backbone"),
    "flip": ("true", "backbone"),
    "width": ("0.2", "backbone"),
    "stem_strides": ("2", "backbone"),
    "epochs": ("9", "backbone"),
    "images_per_epoch": ("40", "backbone"),
    "batch_size": ("9", "backbone"),
    "augmentation": ("false", "backbone"),
    "optimizer": ("adamw", "backbone"),
    "learning_rate": ("0.5", "backbone"),
    "weight_decay": ("0.5", "backbone"),
    "schedule": ("constant", "backbone"),
    "cycle_fraction": ("0.5", "backbone"),
    "reduced_precision": ("false", "backbone"),
    "compile": ("true", "backbone"),
    "cuda_graph": ("true", "backbone"),
    "device": ("cpu", "backbone"),
    "threads": ("2", "backbone"),
}

LOSS_PLUGIN = """
import mhui_core as mh

@mh.register_method("scaled")
class Scaled(mh.Method):
    def loss(self, batch):
        from loss_settings import SCALE
        return SCALE * super().loss(batch) + {offset}
"""


def compute_keys(project, method="mhui", seed=0, **overrides):
    with project.activate():
        parameters = read_parameters(project.directory / "params" / "tiny.yaml", overrides)
        study = prepare_study(parameters, project.directory, project.directory / "results")
        context = JobContext(study, Job("colours", "resnet18", method, seed), project.directory)
        return compute_stage_keys(context) | {"tables": context.compute_job_key()}


def list_changed_stages(before, after):
    return [stage for stage in STAGES if before.get(stage) != after.get(stage)]


def simulate_dirichlet_edit(monkeypatch):
    compute_source_digest = keys.compute_source_digest
    monkeypatch.setattr(
        keys,
        "compute_source_digest",
        lambda path: "edited" if path.stem == "dirichlet" else compute_source_digest(path),
    )


def list_stages_from(first_stage):
    return STAGES[STAGES.index(first_stage) :] if first_stage else []


def test_every_parameter_has_a_case():
    assert {*CHANGES, "pretrained", "kind"} == set(Parameters.model_fields)


def test_a_parameter_invalidates_only_the_stages_that_depend_on_it(project, make_arrays):
    np.savez(project.directory / "other.npz", **make_arrays(seed=1))
    before = compute_keys(project)
    actual = {
        name: list_changed_stages(before, compute_keys(project, **{name: value}))
        for name, (value, _) in CHANGES.items()
    }
    assert actual == {name: list_stages_from(stage) for name, (_, stage) in CHANGES.items()}


def test_seed_data_options_and_ood_images_invalidate_the_backbone(project, make_arrays):
    def compute_key(**changes):
        return compute_keys(project, "dpn", methods="dpn", **changes)["backbone"]

    np.savez(project.directory / "other.npz", **make_arrays(seed=1))
    backbone_keys = {
        compute_key(),
        compute_key(seed=1),
        compute_key(ood_datasets="other.npz"),
        compute_key(method_options="{dpn: {ood_weight: 2}}"),
    }
    np.savez(project.directory / "colours.npz", **make_arrays(seed=2))
    assert len(backbone_keys | {compute_key()}) == 5


@pytest.mark.parametrize(
    ("notebook", "name", "first_stage"),
    [
        ("1_training", "build_model", "backbone"),
        ("1_training", "train_model", "backbone"),
        ("1_training", "build_heads", "heads"),
        ("1_training", "train_heads", "heads"),
        ("2_sweep", "run_sweep", "sweep"),
    ],
)
def test_an_edited_cell_invalidates_its_stage_and_later_ones(project, notebook, name, first_stage):
    before = compute_keys(project)
    project.edit_notebook(notebook, **{name: f"def {name}(*arguments): pass"})
    assert list_changed_stages(before, compute_keys(project)) == list_stages_from(first_stage)


@pytest.mark.parametrize(
    ("expression", "overrides"),
    [
        ("context.parameters.head_epochs", {"head_epochs": 9}),
        ("context.parameters.sweep[0].epsilon", {"paper_epsilons": 0.3}),
        ("context.data.test", {"test_images": 10}),
    ],
)
def test_a_parameter_that_an_edited_cell_reads_joins_its_keys(project, expression, overrides):
    source = f"def read(context): return {expression}\ndef train_model(c, *_): return read(c)"
    project.edit_notebook("1_training", train_model=source)
    before, after = (
        compute_keys(project, "dpn", methods="dpn", **item) for item in ({}, overrides)
    )
    assert list_changed_stages(before, after) == ["backbone", "sweep", "tables"]


def test_the_heads_parameters_do_not_invalidate_a_method_without_heads(project):
    before = compute_keys(project, "dpn", methods="dpn")
    assert compute_keys(project, "dpn", methods="dpn", head_epochs=9, head_units=9) == before


@pytest.mark.parametrize(
    ("source", "first_stage"),
    [
        ("", "tables"),
        ("def attack(*_, eps): return mh.dirichlet.entropy", "sweep"),
        ("from mhui_core.dirichlet import entropy\ndef attack(*_, eps): return entropy", "sweep"),
    ],
)
def test_edited_scoring_code_invalidates_the_stages_that_call_it(
    project, monkeypatch, source, first_stage
):
    project.edit_notebook("2_sweep", attack=source)
    before = compute_keys(project)
    simulate_dirichlet_edit(monkeypatch)
    assert list_changed_stages(before, compute_keys(project)) == list_stages_from(first_stage)


def test_a_plugins_digest_covers_the_scoring_code(monkeypatch, tmp_path):
    plugin_class = type("Loss", (), {"__module__": "my_plugin"})
    (path := tmp_path / "my_plugin.py").write_text("import mhui_core")
    before = compute_digest(plugin_class, {"my_plugin": path})
    simulate_dirichlet_edit(monkeypatch)
    assert compute_digest(plugin_class, {"my_plugin": path}) != before


def test_a_loss_that_a_plugin_patches_is_in_the_key_and_a_cells_is_refused(project, monkeypatch):
    monkeypatch.setattr(mh.Method, "loss", mh.Method.loss)  # Restores it after the test.
    patch = "import mhui_core as mh\nmh.Method.loss = lambda self, batch: 0"
    before = compute_keys(project)
    (project.directory / "patches.py").write_text(patch)
    assert list_changed_stages(before, compute_keys(project, plugins="patches.py")) == STAGES
    project.edit_notebook("1_training", data=patch)
    with pytest.raises(ValueError, match=r"Method\.loss"):
        compute_keys(project)


def test_an_edited_loss_retrains_its_method_and_no_other(project):
    def compute_backbone_keys(offset, scale):
        (project.directory / "losses.py").write_text(LOSS_PLUGIN.format(offset=offset))
        (project.directory / "loss_settings.py").write_text(f"SCALE = {scale}")
        return [
            compute_keys(project, method, plugins="losses.py", methods=method)["backbone"]
            for method in ("scaled", "mhui")
        ]

    edits = [(0, 1), ("0  # A comment.", 1), (1, 1), (0, 2)]
    plugin_keys, mhui_keys = zip(*(compute_backbone_keys(*edit) for edit in edits), strict=True)
    assert plugin_keys[0] == plugin_keys[1]
    assert len(set(plugin_keys)) == 3
    assert len(set(mhui_keys)) == 1


def test_a_key_covers_the_code_of_a_package_but_not_its_comments(tmp_path, monkeypatch):
    (package := tmp_path / "some_package").mkdir()
    (package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)

    def compute_key(source, *, is_new_process=True):
        (package / "loss.py").write_text(source)
        if is_new_process:
            monkeypatch.setattr(keys, "_first_digests", {})
        return compute_cache_key("stage", ["some_package"], {})

    key = compute_key("def loss(x): return x")
    assert compute_key('def loss(x):\n    """Text."""\n    return x  # Text.') == key
    assert compute_key("def loss(x): return -x") != key
    with pytest.raises(ValueError, match=r"loss\.py"):
        compute_key("def loss(x): return 2 * x", is_new_process=False)


@pytest.mark.parametrize("code", [TRAINING_CODE, SWEEP_CODE], ids=["training", "sweep"])
def test_a_stages_code_includes_the_core_modules_that_it_imports(code):
    """The registry's values are inputs of the key; only `fgsm_sweep` uses scores and metrics."""
    exempt = ("mhui_core.registry", "mhui_core.scores", "mhui_core.metrics")
    paths = [path for name in code for path in keys._list_source_files(name)]
    imports = {
        f"{node.module}.{alias.name}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.ImportFrom) and node.module.startswith("mhui_core")
        for alias in node.names
    }
    assert {name for name in imports if not name.startswith((*code, *exempt))} == set()


def compute_cell_digest(source):
    namespace = {"__name__": "__main__", "mh": mh, "torch": torch, "partial": partial}
    exec(source, namespace)
    return compute_digest(namespace["f"], {})


@pytest.mark.parametrize(
    "template",
    [
        "def f(x): return x + {}",
        "def f(x, y={}): return x + y",
        "N = {}\ndef f(x): return [N for _ in x]",
        "def g(): return {}\ndef f(): return f() + g()",
        "def make(n): return lambda: n\nf = make({})",
        "@torch.no_grad()\ndef f(): return {}",
        "f = partial(mh.attacks.pgd, steps={})",
        "w = torch.full((3,), {}).bfloat16()\ndef f(): return w",
        "loss = torch.nn.CrossEntropyLoss(ignore_index={})\ndef f(): return loss",
        "class M(mh.Method):\n def loss(self, b): return {} * super().loss(b)\ndef f(): return M",
        "class M:\n @property\n def x(self): return {}\nf = M()",
        "class M:\n __slots__ = ['x']\nf = M()\nf.x = {}",
        "f = torch.Generator().manual_seed({})",
        "import pandas\nf = pandas.Series([0] * 500 + [{}] + [0] * 500)",
        "def f(x): return x in {{'a', 'b', {}}}",
    ],
)
def test_a_cells_digest_follows_everything_that_it_reads(template):
    first, again, second = (compute_cell_digest(template.format(n)) for n in (1, 1, 2))
    assert first == again != second


def test_a_cells_digest_ignores_comments_docstrings_and_line_breaks():
    long = 'def f(x, y):\n """Text."""\n # Text.\n return max(\nx,\ny,\n) if x else 0'
    short = "def f(x, y): return max(x, y) if x else 0"
    assert compute_cell_digest(long) == compute_cell_digest(short)
    nested = "def f():\n class C: pass\n return C"
    assert compute_cell_digest(nested) == compute_cell_digest(f"\n\n{nested}")


@pytest.mark.parametrize(
    "source", ["import some_helper\ndef f(): return some_helper", "def f(): import some_helper"]
)
def test_a_cells_digest_covers_a_users_module_and_its_imports(project, source):
    (project.directory / "some_helper.py").write_text("from some_settings import VALUE")
    digests = set()
    for value in (1, 2):
        (project.directory / "some_settings.py").write_text(f"VALUE = {value}")
        with project.activate():
            sys.path.append(str(project.directory))
            digests.add(compute_cell_digest(source))
    assert len(digests) == 2
