"""Measure detectors on photographs: `python -m scripts.measure_photographs DATA`.

`DATA` holds `imagenette/{train,val}` and `nips2017`. Each detector is fitted and calibrated on
Imagenette's training images, and tested with that one threshold on both other sets. The labels
are the classifier's predictions. Only tables are written, and no image.
"""

import argparse
import sys
import traceback
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from hashlib import sha256
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import pandas as pd
import torch

from mhui_core.data.images import Images
from mhui_core.utils.hardware import get_default_device
from mhui_detector import Detector
from mhui_detector.evaluation.corruptions import label_corruption
from mhui_detector.evaluation.engine import Evaluation, Variant
from mhui_detector.evaluation.protocol import AttackCondition, EvaluationProtocol
from mhui_detector.evaluation.tables import (
    tabulate_detection,
    tabulate_false_alarms,
    tabulate_success,
)
from mhui_detector.registry import DETECTORS
from mhui_study.reporting.attack_layouts import format_markdown_tables, format_number
from mhui_study.reporting.summary import pivot_text
from mhui_study.storage.provenance import collect_provenance
from mhui_study.storage.records import write_record, write_table, write_text

MAIN_METHOD = "attack_head"
BASELINES = (
    *("mhui", "softmax", "multi_mahalanobis", "gram"),
    *("feature_squeezing", "mahalanobis_regression"),
)
# The attack head's design was tuned on NIPS 2017's first files in name order.
NIPS_TUNING_COUNT = 100
CONDITIONS = (AttackCondition("pgd", 1 / 255), AttackCondition("pgd", 4 / 255))
CORRUPTIONS = ("jpeg_90", "jpeg_75", "webp", "avif", "blur_0.5", "sharpened", "median")


class InMemoryEvaluation(Evaluation):
    """Keeps the images of every variant, because the detectors arrive one at a time."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._images: dict[Variant, Images] = {}

    def compute_images(self, variant: Variant) -> Images:
        if variant not in self._images:
            self._images[variant] = super().compute_images(variant)
        return self._images[variant]


def select_files(
    data_directory: Path, fit_count: int, test_count: int
) -> tuple[list[Path], dict[str, list[Path]]]:
    """Return `fit_count` fitting files, and `test_count` files per test set by its name.

    Imagenette's files are ordered by a hash of their names, so that any prefix has all classes.
    """

    def list_files(subdirectory: str, start: int, count: int, *, shuffle: bool) -> list[Path]:
        paths = sorted(
            (data_directory / subdirectory).glob("*/*.*"),
            key=lambda path: sha256(path.name.encode()).hexdigest() if shuffle else path.name,
        )
        if len(paths) < start + count:
            raise ValueError(
                f"{data_directory / subdirectory} needs {start + count} files, not {len(paths)}"
            )
        return paths[start : start + count]

    return list_files("imagenette/train", 0, fit_count, shuffle=True), {
        "Imagenette": list_files("imagenette/val", 0, test_count, shuffle=True),
        "NIPS 2017": list_files("nips2017", NIPS_TUNING_COUNT, test_count, shuffle=False),
    }


def fit_detector(
    options: argparse.Namespace, method: str, paths: Sequence[Path], directory: Path
) -> dict[str, Any]:
    """Fit `method` on `paths`, and save it to `directory`; return the fit's own measurements."""
    torch.set_num_threads(options.threads)
    detector = Detector(options.model, method=method, image_size=options.image_size)
    detector.model.to(get_default_device())
    start = perf_counter()
    if method == MAIN_METHOD:
        detector.fit(paths, min_auroc=0, epochs=options.epochs)
    else:
        detector.fit(paths, evaluate=False)
    seconds = round(perf_counter() - start, 1)
    detector.save(directory)
    summary = detector.evaluation
    return {"seconds": seconds, "own_auroc": summary and summary.get_mean_auroc()}


def create_evaluation(
    reference: Detector, paths: Sequence[Path], detectors: Mapping[str, Detector], steps: int
) -> Evaluation:
    """Return PGD with `steps` on the files `paths`, as the detector `reference` reads them."""
    classifier, inputs = reference.fitted_method.classifier, reference.read_images(paths)
    with torch.no_grad():
        batches = (batch.to(reference.fitted_method.device) for batch in inputs.split(16))
        labels = torch.cat([classifier(batch).argmax(1).cpu() for batch in batches])
    protocol = EvaluationProtocol(
        CONDITIONS, corruptions=CORRUPTIONS, attack_options={"pgd": {"steps": steps}}
    )
    images = Images(255 * inputs.permute(0, 2, 3, 1), labels)
    return InMemoryEvaluation(classifier, detectors, images, protocol)


def format_markdown(aurocs: pd.DataFrame, false_alarms: pd.DataFrame) -> str:
    """Return per test set a Markdown table of each detector's AUROCs and clean false alarms."""
    attacks = [
        f"{AttackCondition(row.attack, row.epsilon)}, {label_corruption(row.postprocessing)}"
        for row in aurocs.itertuples()
    ]
    clean = false_alarms[false_alarms["change"] == "clean"]
    cells = pd.concat(
        [
            aurocs.assign(column=attacks, text=aurocs["auroc_fooled"].map(format_number)),
            clean.assign(column="False alarms", text=clean["false_alarms"].map(format_number)),
        ]
    )
    cells["row"] = [
        f"{DETECTORS[row.method].display_name}, {row.fit_images:,} images"
        for row in cells.itertuples()
    ]
    return format_markdown_tables(
        {
            f"{name}: {rows['images'].max():,} images": pivot_text(rows, ["row"], ["column"])
            for name, rows in cells.groupby("dataset", sort=False)
        }
    )


def write_tables(
    directory: Path, evaluations: Mapping[str, Evaluation], fits: pd.DataFrame
) -> None:
    """Write the tables of `evaluations` by test set, whose detectors are the index of `fits`."""

    def join_tables(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
        return pd.concat(tables, keys=evaluations, names=["dataset"]).reset_index("dataset")

    def add_fit_columns(table: pd.DataFrame) -> pd.DataFrame:
        keys = fits[["method", "fit_images"]].rename_axis("name").reset_index()
        return keys.merge(table.rename(columns={"method": "name"})).drop(columns="name")

    aurocs = add_fit_columns(join_tables(map(tabulate_detection, evaluations.values())))
    false_alarms = add_fit_columns(join_tables(map(tabulate_false_alarms, evaluations.values())))
    success = join_tables(map(tabulate_success, evaluations.values()))
    tables = {"auroc": aurocs, "false_alarms": false_alarms, "success": success, "fits": fits}
    for name, table in tables.items():
        write_table(directory / f"{name}.csv", table)
    write_text(directory / "tables.md", format_markdown(aurocs, false_alarms) + "\n")


def measure_photographs(options: argparse.Namespace) -> int:
    """Fit and test every detector, rewriting the tables after each; return the failure count."""
    fit_paths, test_paths = select_files(options.data, max(options.fit_images), options.test_images)
    plan = [(MAIN_METHOD, count) for count in sorted(options.fit_images, reverse=True)]
    plan += [(method, len(fit_paths)) for method in options.baselines]
    fits = {f"{method}-{count}": {"method": method, "fit_images": count} for method, count in plan}
    detectors: dict[str, Detector] = {}
    record = collect_provenance("auto", options.threads)
    record["parameters"] = {k: v for k, v in vars(options).items() if not isinstance(v, Path)}
    write_record(options.output / "provenance.json", record)
    with (
        TemporaryDirectory() as directory,
        ProcessPoolExecutor(options.workers, get_context("spawn")) as pool,
    ):
        futures = {
            pool.submit(
                fit_detector, options, method, fit_paths[:count], Path(directory, name)
            ): name
            for name, (method, count) in zip(fits, plan, strict=True)
        }
        # The softmax baseline learns nothing, so it supplies the preprocessing at once.
        reference = Detector(options.model, method="softmax", image_size=options.image_size)
        reference.model.to(get_default_device())
        reference.fit(fit_paths[:40], evaluate=False)
        evaluations = {
            name: create_evaluation(reference, paths, detectors, options.steps)
            for name, paths in test_paths.items()
        }
        for evaluation in evaluations.values():
            for variant in evaluation.list_variants():
                evaluation.compute_images(variant)
        for future in as_completed(futures):
            if error := future.exception():
                traceback.print_exception(error)
                continue
            fits[name := futures[future]] |= future.result()
            detectors[name] = Detector.load(
                Path(directory, name), reference.model, reference.preprocess
            )
            finished = {key: fit for key, fit in fits.items() if key in detectors}
            write_tables(options.output, evaluations, pd.DataFrame.from_dict(finished, "index"))
            print(f"[{len(detectors)}/{len(fits)}] {fits[name]}", flush=True)
    return len(fits) - len(detectors)


def parse_arguments(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """Return the options in `arguments`, by default those of the command line."""
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, help="the directory with imagenette/ and nips2017/")
    add("--output", type=Path, default=Path("results/photographs"), help="a directory")
    add("--model", default="timm/resnet18.a1_in1k", help="the classifier's name")
    add("--image-size", type=int, help="a side in pixels, if not the model's own")
    add("--fit-images", type=int, nargs="+", default=[250, 500, 1000, 2000], help="per fit")
    add("--test-images", type=int, default=300, help="per test set")
    add("--baselines", nargs="*", choices=BASELINES, default=BASELINES, help="on the most images")
    add("--epochs", type=int, help="of the attack head, if not its default")
    add("--steps", type=int, default=20, help="of PGD")
    add("--workers", type=int, default=1, help="processes that fit")
    add("--threads", type=int, default=torch.get_num_threads(), help="per process that fits")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    sys.exit(int(measure_photographs(parse_arguments()) > 0))
