"""List the differences between two runs."""

from pathlib import Path
from typing import Any

import pandas as pd

from mhui_study.config.loading import parse_stored_parameters
from mhui_study.storage.runs import read_manifest

SECTIONS = {
    "Parameters": ["parameters", "attack"],
    "Data": ["data"],
    "Code, packages and hardware": ["git", "packages", "hardware", "threads"],
    "Score definitions": ["score_definitions"],
}
# The definitions of a manifest that has no `score_definitions`.
INITIAL_SCORE_DEFINITIONS = {
    "max_probability": "max of (α−1)/(α₀−C)",
    "entropy": "entropy of (α+1)/(α₀+C)",
}
MAX_LISTED_CHANGES = 10


def compare_runs(first_directory: Path, second_directory: Path) -> str:
    """Return the differences between two run directories' manifests and tables, as text."""
    manifests = [_read_complete_manifest(path) for path in (first_directory, second_directory)]
    lines = [f"A: {first_directory}", f"B: {second_directory}"]
    for title, keys in SECTIONS.items():
        first, second = (_flatten({key: manifest[key] for key in keys}) for manifest in manifests)
        changes = [
            f"  {key.removeprefix('parameters.')}: "
            f"{first.get(key, 'absent')} -> {second.get(key, 'absent')}"
            for key in first | second
            if first.get(key) != second.get(key)
        ]
        lines += [f"\n{title}:", *changes] if changes else [f"\n{title}: the same"]
    first, second = (manifest["score_definitions"] for manifest in manifests)
    if names := [name for name in first if second.get(name, first[name]) != first[name]]:
        lines.append(f"  The AUROCs of {' and '.join(names)} measure different scores in A and B.")
    for name in ("auroc", "accuracy"):
        lines.append(_compare_table(first_directory, second_directory, name))
    return "\n".join(lines)


def _read_complete_manifest(run_directory: Path) -> dict[str, Any]:
    """Fill in the keys that were added after the run, so that they are no difference."""
    manifest = read_manifest(run_directory)
    parameters = parse_stored_parameters(manifest["parameters"]).model_dump(mode="json")
    defaults = {"attack": "fgsm", "score_definitions": INITIAL_SCORE_DEFINITIONS}
    return defaults | manifest | {"parameters": parameters}


def _flatten(record: dict[str, Any]) -> dict[str, Any]:
    return dict(pd.json_normalize(record).to_dict("records")[0])


def _compare_table(first_directory: Path, second_directory: Path, name: str) -> str:
    """Compare the column `name` of `tables/<name>.csv`; the columns before it identify a row."""
    directories = {"A": first_directory, "B": second_directory}
    paths = {side: path / "tables" / f"{name}.csv" for side, path in directories.items()}
    if missing := [side for side, path in paths.items() if not path.exists()]:
        return f"\n{name}.csv: missing from {' and '.join(missing)}"
    first, second = (
        pd.read_csv(path, dtype=str, keep_default_na=False).loc[:, :name] for path in paths.values()
    )
    if ("postprocessing" in first) != ("postprocessing" in second):
        # An attack benchmark without this column measured lossless files.
        for table in (first, second):
            table["postprocessing"] = table.get("postprocessing", "lossless")
    keys = [key for key in first if key in second and key not in (name, "paper_epsilon")]
    table = pd.merge(
        first[keys].assign(A=pd.to_numeric(first[name])),
        second[keys].assign(B=pd.to_numeric(second[name])),
        how="outer",
    )
    shared = table.dropna().assign(change=lambda rows: rows["B"] - rows["A"])
    changed = shared[shared["change"] != 0].sort_values("change", key=abs, ascending=False)
    summary = (
        f"\n{name}.csv: {len(changed)} of {len(shared)} shared values differ; "
        f"{table['B'].isna().sum()} only in A, {table['A'].isna().sum()} only in B"
    )
    if changed.empty:
        return summary
    largest = changed.head(MAX_LISTED_CHANGES).to_string(index=False)
    return f"{summary}. The largest changes:\n{largest}"
