"""Validate the arguments of `mhui detect`, find the image files, and report each result."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import chain
from pathlib import Path

from mhui_core.data.image_files import find_images
from mhui_core.utils.files import escape_control_characters
from mhui_study.cli.detect.output import HEADER, FileResult, check_csv_path, format_row, open_csv
from mhui_study.cli.loading import load_detector, resolve_detector

# Lazy, so that invalid arguments are reported without importing torch.
lazy from mhui_study.cli.detect.scoring import score_files

CIFAR10_CLASSES = (
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
)


def run_detect_command(
    paths: Sequence[Path], *, name: str | None, model: str | None, csv: Path | None, convert: bool
) -> int:
    """Score the image files under `paths`; return 1 if any could not be scored, and otherwise 0.

    `name` is a bundled detector or a saved detector's directory, and `model` its classifier unless
    it records one. `csv` also receives the rows. With `convert`, images that had to be converted
    get a verdict too.
    """
    try:
        return _score_and_report(paths, resolve_detector(name, model), model, csv, convert)
    except (ValueError, OSError) as error:  # The message can contain any path.
        raise ValueError(escape_control_characters(str(error))) from error


def _score_and_report(
    paths: Sequence[Path], source: str | Path, model: str | None, csv: Path | None, convert: bool
) -> int:
    files, errors = _find_files(paths)
    if not files:
        raise ValueError("; ".join(f"{error.path}: {error.note}" for error in errors))
    if csv:
        check_csv_path(csv, files)

    detector = load_detector(source, model)
    is_bundled = isinstance(source, str)
    _, height, width = detector.image_shape
    if is_bundled:
        print(
            f"The bundled {source} knows only CIFAR-10-like images: 32×32 photographs of "
            f"{', '.join(CIFAR10_CLASSES)}.\nIts verdict on anything else means nothing.\n"
        )
    counts: Counter[str] = Counter()
    results = score_files(files, detector, CIFAR10_CLASSES if is_bundled else (), convert=convert)
    with open_csv(csv) if csv else nullcontext(lambda _: None) as write_row:
        print(HEADER)
        for result in chain(errors, results):
            counts[result.verdict] += 1
            write_row(result)
            print(format_row(result))
            if result.verdict == "error":
                message = f"mhui: {result.path}: {result.note}"
                print(escape_control_characters(message), file=sys.stderr)
    print(
        f"\n{counts['FLAGGED']} flagged, {counts['passed']} passed, {counts['unsure']} unsure, "
        f"{counts['error']} not scored. Up to about {100 * detector.false_alarm_rate:g}% of clean "
        "images are flagged too."
    )
    all_files = {file for path in paths for file in path.rglob("*") if not file.is_dir()}
    if skipped_count := len(all_files - {*files, csv}):
        print(f"Skipped {skipped_count} hidden files or files without an image extension.")
    if counts["unsure"]:
        print(
            f"Unsure: the image had to be converted to fit the detector ({height}×{width}), which "
            "can erase an attack.\nIf your classifier gets the same converted image, add --convert."
        )
    return 1 if counts["error"] else 0


def _find_files(paths: Sequence[Path]) -> tuple[list[Path], list[FileResult]]:
    """Return the distinct image files under `paths`, and an error for each unusable path."""
    files: list[Path] = []
    errors: list[FileResult] = []

    def record_error(directory: Path, error: OSError) -> None:
        errors.append(FileResult(directory, note=error.strerror or str(error)))

    for path in paths:
        if path.is_file():
            files.append(path)
        elif not path.is_dir():
            note = "broken or looping symlink" if path.is_symlink() else "no such file or directory"
            errors.append(FileResult(path, note=note))
        elif images := list(find_images(path, record_error)):
            files += images
        elif all(error.path != path for error in errors):
            errors.append(FileResult(path, note="no image file in this directory"))
    return list(dict.fromkeys(files)), errors
