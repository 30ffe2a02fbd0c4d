"""The setup and findings of an ε sweep, in sentences computed from its tables."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from mhui_study.analysis import paper
from mhui_study.analysis.claims import PAPER_CLAIMS
from mhui_study.analysis.run_tables import JOB_COLUMNS, SETTING, RunTables
from mhui_study.analysis.validity import find_invalid_jobs, select_valid_rows
from mhui_study.config import display_names
from mhui_study.config.display_names import format_count, get_display_name
from mhui_study.config.values import SYNTHETIC, get_dataset_label
from mhui_study.reporting.page import Overview
from mhui_study.reporting.tables import summarize_table
from mhui_study.storage.runs import read_job_records
lazy from mhui_core.scores import SCORE_DEFINITIONS


def get_main_score(sweep: pd.DataFrame) -> str:
    """Return the score that rankings use: the entropy, or else the first score in `sweep`."""
    return "entropy" if (sweep["score"] == "entropy").any() else str(sweep["score"].iloc[0])


def build_overview(run: RunTables) -> Overview:
    """Return the text of `run`'s report. Invalid jobs give warnings and no findings."""
    sweep, seed_counts = run.sweep, run.clean_accuracy.groupby(JOB_COLUMNS[:-1]).size()
    introduction = (
        f"A test of the claims of {paper.CITATION}. "
        f"Data: {_join_names('dataset', sweep['dataset'])}. "
        f"Networks: {_join_names('backbone', sweep['backbone'])}, "
        f"{'pretrained' if run.parameters.pretrained else 'trained from scratch'}"
        f"{_describe_width(run)}. "
        f"Attack: {get_display_name('attack', run.attack)} at "
        f"{display_names.format_epsilon_range(sweep['paper_epsilon'].unique())}. "
        f"Each method has {display_names.format_seed_counts(seed_counts)}, "
        f"scored on {run.split} images."
    )
    settings = {(paper.get_family(dataset), backbone) for dataset, backbone in run.settings}
    if all(settings.isdisjoint(claim.settings) for claim in PAPER_CLAIMS):
        introduction += " The paper makes no claim about these settings, so there is no verdict."
    aurocs = select_valid_rows(run, run["auroc"].query("main"))
    aurocs = aurocs[aurocs["score"] == get_main_score(sweep)]
    findings = {
        display_names.format_setting(*setting): list(
            _list_findings(rows, run.attack, run.parameters.paper_epsilon_scale)
        )
        for setting, rows in aurocs.groupby(SETTING, sort=False)
    }
    setup = [*_describe_data(run), *_describe_training(run), *_describe_provenance(run)]
    title = "Detecting adversarial images with MH-UI"
    return Overview(title, introduction, setup, findings, list(_list_warnings(run)))


def format_headline(run: RunTables) -> str:
    """Return `run`'s warnings and the AUROCs of its valid jobs, narrow enough for a terminal."""
    paragraphs = [f"Warning: {warning}" for warning in _list_validity_warnings(run)]
    sweep = run.select_table_epsilons(select_valid_rows(run, run.sweep))
    summary = summarize_table(run, sweep.drop(columns="auroc_se"), ["method", "score"])
    for subtitle, table in summary.format_tables().items():
        table.columns = table.columns.str.rsplit(" ", n=1, expand=True)
        attack = get_display_name("attack", run.attack)
        paragraphs.append(f"AUROC (%) against {attack}. {subtitle}\n{table.to_string()}")
    return "\n\n".join(paragraphs)


def _join_names(column: str, names: Iterable[str]) -> str:
    return ", ".join(get_display_name(column, name) for name in dict.fromkeys(names))


def _describe_width(run: RunTables) -> str:
    """Name the backbones that `width` scales; a library's architectures ignore it."""
    backbones = {backbone for _, backbone in run.settings}
    if not (scaled := sorted(name for name in backbones if "/" not in name)):
        return ""
    subject = "" if len(scaled) == len(backbones) else f", {_join_names('backbone', scaled)}"
    return f"{subject} at {run.parameters.width:g} × the full width"


def _list_validity_warnings(run: RunTables) -> Iterator[str]:
    for job, reason in find_invalid_jobs(run).items():
        yield f"{job}: {reason}, so its AUROC says nothing about attack detection."


def _list_warnings(run: RunTables) -> Iterator[str]:
    yield from _list_validity_warnings(run)
    for job in run.parameters.jobs:
        if job not in run.jobs:
            error = run.manifest["cells"].get(str(job), {}).get("error", "")
            yield f"{job} did not finish and is missing from all results. {error}"


def _describe_data(run: RunTables) -> Iterator[str]:
    for dataset, sizes in run.manifest["data"].items():
        yield (
            f"{get_display_name('dataset', dataset)}: {sizes['train_images']:,} training, "
            f"{sizes['calibration_images']:,} calibration and {sizes['test_images']:,} test images "
            f"in {sizes['classes']} classes."
        )
        if "ood_checksum" not in sizes:
            continue
        if (source := run.parameters.ood_datasets[dataset]) == SYNTHETIC:
            yield (
                "DPN and RKL train on synthetic out-of-domain images instead of a second data set. "
                "Their high-frequency content may favour both against noise-like attacks."
            )
        else:
            name = get_display_name("dataset", get_dataset_label(source))
            yield f"The out-of-domain images for DPN and RKL are {name}."


def _describe_training(run: RunTables) -> Iterator[str]:
    parameters = run.parameters
    epochs = format_count(parameters.epochs, "epoch")
    if parameters.images_per_epoch:
        epochs += f" of at most {parameters.images_per_epoch:,} images"
    if not parameters.pretrained:
        yield f"Each backbone was trained from scratch for {epochs}{_describe_width(run)}."
    else:
        yield "The backbones start from the bundled weights, trained on 48,000 CIFAR-10 images."
        if any(job.method != "mhui" for job in run.jobs):
            yield (
                f"The methods other than MH-UI were fine-tuned for only {epochs}, "
                "which demonstrates them and cannot rank them."
            )
    if not run["head_history"].empty:
        yield f"MH-UI's heads were trained for {format_count(parameters.head_epochs, 'epoch')}."
    history = run["history"]
    if "at_floor" in history:
        heads = sorted(run.sweep.query("method == 'dsui'")["heads"].unique())
        outputs = " or ".join({"1": "mixture", "2": "classifier"}[head] for head in heads)
        yield f"DS-UI is scored by its {outputs}, the better of two outputs on calibration images."
        if (percentage := history.groupby(JOB_COLUMNS).tail(1)["at_floor"].mean()) >= 10:
            yield f"For {percentage:.0f}% of those, all mixture likelihoods were at their floor."


def _describe_provenance(run: RunTables) -> Iterator[str]:
    """Name each job's commit and hardware if they differ from the manifest's, as after reuse."""

    def format_origin(record: Mapping[str, Any]) -> str:
        hardware = record["hardware"]
        device = hardware["processor"] if hardware["device"] == "cpu" else hardware["device"]
        is_reduced = run.parameters.reduced_precision and hardware["native_bf16"]
        commit = record.get("git", {}).get("commit")
        origin = f"{device} in {'bfloat16' if is_reduced else 'float32'}"
        return f"{origin} at commit {commit[:7]}" if commit else origin

    records = [read_job_records(run.run_directory, job)[-1] for job in run.jobs]
    job_counts = Counter(
        " and ".join(dict.fromkeys(map(format_origin, record["computed_from"].values())))
        for record in records
    )
    if set(job_counts) != {format_origin(run.manifest)}:
        origins = (f"{format_count(n, 'job')} on {origin}" for origin, n in job_counts.items())
        yield f"Some work was reused from other runs: {'; '.join(origins)}."
    for score, definition in run.manifest.get("score_definitions", {}).items():
        if definition != SCORE_DEFINITIONS.get(score, definition):
            yield f"MH-UI's {get_display_name('score', score)} in this run is {definition}."
    if not all("score_definitions" in record for record in records):
        yield "MH-UI's Max.P. in this run is the paper's printed form, max of (α−1)/(α₀−C)."


def _list_findings(table: pd.DataFrame, attack: str, scale: float) -> Iterator[str]:
    """Describe one setting and score, of which `table` has the rows for all attacks."""
    aurocs = table.pivot_table("auroc", index=["attack", "paper_epsilon"], columns="method")
    sweep, attack_name = aurocs.loc[attack], get_display_name("attack", attack)
    ranges = [sweep.index, sweep.index[sweep.index <= 0.2], sweep.index[sweep.index > 0.2]]
    for epsilons in dict.fromkeys(tuple(index) for index in ranges if len(index)):
        ranking = sweep.loc[list(epsilons)].mean().sort_values(ascending=False)
        yield (
            f"Mean {get_display_name('score', table['score'].iloc[0])} AUROC against "
            f"{attack_name} at "
            f"{display_names.format_epsilon_range(epsilons)}: "
            + ", ".join(f"{get_display_name('method', m)} {v:.1f}" for m, v in ranking.items())
            + "."
        )
    if "mhui" not in sweep:
        return
    yield (
        f"MH-UI has the highest AUROC at {(sweep['mhui'] == sweep.max(axis=1)).sum()} of "
        f"{len(sweep)} ε, and its lowest is {sweep['mhui'].min():.1f}, at "
        f"{display_names.format_epsilon(sweep['mhui'].idxmin(), scale)}."
    )
    controls = aurocs["mhui"].dropna().drop(attack, level="attack")
    for control, values in controls.groupby("attack"):
        epsilons = values.index.get_level_values("paper_epsilon")
        yield (
            f"{get_display_name('attack', control)} gives MH-UI a mean AUROC of "
            f"{values.mean():.1f} at {display_names.format_epsilon_range(epsilons)}, against "
            f"{sweep['mhui'].reindex(epsilons).mean():.1f} for {attack_name}."
        )
