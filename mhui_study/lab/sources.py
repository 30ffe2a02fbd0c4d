"""The explorer's data sources: every stored run, and a sweep of each bundled network."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import pandas as pd

from mhui_core.registry import PRETRAINED, SAMPLE_DATASET
from mhui_study.analysis.run_tables import RunTables, select_setting
from mhui_study.config.display_names import format_setting
from mhui_study.config.grid import TABLE_EPSILONS, Condition
from mhui_study.config.parameters import Parameters
from mhui_study.storage.runs import SCRATCH

# Lazy, so that stored runs open without importing torch.
lazy import mhui_core as mh
lazy from mhui_core import scores
lazy from mhui_core.sweep import compute_sweep_logits
lazy from mhui_study.analysis.ablation import compute_subset_table
lazy from mhui_study.analysis.scoring import ScoreSpec, compute_auroc_table
lazy from mhui_study.experiments.sweep import SweepLogits

BUNDLED_IMAGE_COUNT = 100
BUNDLED_PREFIX, BENCHMARK_SUFFIX = "Computed now: ", ", by attack"


@dataclass(frozen=True)
class Source:
    """The AUROCs of one data set and backbone."""

    aurocs: pd.DataFrame
    subsets: pd.DataFrame = field(default_factory=pd.DataFrame)
    """Rows of `subsets.csv`; empty without MH-UI."""
    epsilon_scale: float | None = None
    """Paper ε per pixel ε; None for the attack benchmark, which has no ε sweep."""

    @property
    def head_count(self) -> int:
        return 0 if self.subsets.empty else int(self.subsets["size"].max())

    def select_subsets(self, score: str, heads: str | None = None) -> pd.DataFrame:
        """Return `score`'s AUROC per seed, ε and subset, or for the subset `heads` only."""
        rows = self.subsets[self.subsets["score"] == score]
        rows = rows[rows["heads"] == heads] if heads else rows
        epsilons = [str(eps) for eps in self.aurocs["paper_epsilon"].unique()]
        table = rows.melt("heads", epsilons, var_name="paper_epsilon", value_name="auroc")
        return table.astype({"paper_epsilon": float})


SourceLoader = Callable[[], Source]


def find_sources(results_directory: Path) -> tuple[dict[str, SourceLoader], dict[str, str]]:
    """Return loaders by display name, newest run first, and the error of each unreadable run."""
    loaders: dict[str, SourceLoader] = {}
    errors = {}
    directories = [path.parent for path in results_directory.glob("[!.]*/*/manifest.json")]
    for directory in sorted(directories, key=lambda d: (d.name != SCRATCH, d.name), reverse=True):
        name = directory.relative_to(results_directory).as_posix()
        try:
            run = RunTables(directory)
        except KeyError as error:
            errors[name] = f"the manifest lacks {error}"
        except ValueError as error:
            errors[name] = str(error).replace(str(directory), name).splitlines()[0]
        else:
            suffix = "" if run.parameters.kind == "sweep" else BENCHMARK_SUFFIX
            for setting in run.settings:
                loaders[f"{name}: {format_setting(*setting)}{suffix}"] = partial(
                    _load_setting, run, *setting
                )
    for backbone in reversed(PRETRAINED):
        name = BUNDLED_PREFIX + format_setting(SAMPLE_DATASET, backbone)
        loaders[name] = partial(_compute_bundled_sweep, backbone)
    return {name: cache(loader) for name, loader in loaders.items()}, errors


def _load_setting(run: RunTables, *setting: str) -> Source:
    if run.parameters.kind != "sweep":
        return Source(select_setting(run["auroc"], *setting))
    sweep, subsets = (select_setting(table, *setting) for table in (run.sweep, run["subsets"]))
    return Source(sweep, subsets, run.parameters.paper_epsilon_scale)


def _compute_bundled_sweep(backbone: str) -> Source:
    model = mh.load_pretrained(backbone)
    images = mh.load_dataset(SAMPLE_DATASET).test[:BUNDLED_IMAGE_COUNT]
    scale = Parameters.model_fields["paper_epsilon_scale"].default
    conditions = [Condition("fgsm", eps / scale, eps) for eps in TABLE_EPSILONS]
    plan = [(mh.attacks.fgsm, [condition.epsilon for condition in conditions])]
    (logits,) = compute_sweep_logits(model, [(images.floats(), images.labels)], plan)
    outputs = SweepLogits(logits.numpy(), images.labels, conditions)
    heads = range(1, model.num_heads + 1)
    specs = [
        ScoreSpec("mhui", heads, scores.MHUI_SCORES),
        ScoreSpec("softmax", heads[-1:], scores.SOFTMAX_SCORES),
    ]
    sweep = compute_auroc_table(outputs, specs).assign(seed=0)
    return Source(sweep, compute_subset_table(outputs, conditions), scale)
