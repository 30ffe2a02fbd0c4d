"""`mhui fit`, `mhui evaluate` and `mhui calibrate`."""

import sys
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import wraps
from itertools import count
from pathlib import Path
from tempfile import TemporaryFile

from mhui_core.data.resizing import Resizing
from mhui_core.utils.files import escape_control_characters
from mhui_detector.detector import DEFAULT_EVALUATION_IMAGES, Detector
from mhui_detector.evaluation import summarize_evaluation
from mhui_detector.serialization import METADATA_FILENAME
from mhui_detector.sources import list_files
from mhui_detector.validation import DEFAULT_MIN_AUROC, WeakDetectorError
from mhui_study.cli.loading import load_classifier, load_detector, resolve_detector, select_device
lazy from mhui_study.reporting.evaluation_report import write_evaluation_report

Command = Callable[[Namespace], int]


def _escape_messages(command: Command) -> Command:
    """Make the warnings and errors of `command`, which can contain any path, single safe lines."""

    @wraps(command)
    def run_command(options: Namespace) -> int:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _print_error(f"warning: {message}")
            try:
                return command(options)
            except (ValueError, OSError) as error:
                lines = map(str.strip, str(error).split("\n"))
                raise ValueError(escape_control_characters(" ".join(lines))) from error

    return run_command


@_escape_messages
def run_fit_command(options: Namespace) -> int:
    """Fit and save a detector; return 1 if it is too weak to be saved, and otherwise 0."""
    output_directory = options.output.expanduser()
    _check_output_directory(output_directory, METADATA_FILENAME, options.overwrite)
    files = list_files(options.paths) or []
    try:
        detector = Detector(
            *load_classifier(options.model),
            options.false_alarm_rate,
            method=options.method,
            seed=options.seed,
            image_size=options.image_size,
            **({} if options.eps is None else {"eps": options.eps}),
        )
    except TypeError as error:  # Such as --eps with another method.
        raise ValueError(error) from error
    if options.resize or options.interpolation:
        detector.resizing = _override_resizing(detector.resizing, options)
    select_device(detector, options.model)
    print(f"Fitting {detector.method}; found {len(files):,} image files.", flush=True)
    try:
        detector.fit(
            files,
            options.calibration,
            max_images=options.max_images,
            epochs=options.epochs,
            min_auroc=DEFAULT_MIN_AUROC if options.min_auroc is None else options.min_auroc,
        )
    except WeakDetectorError as error:
        _print_error(f"{error}. Nothing was saved.")
        return 1
    _save_detector(detector, output_directory)
    return 0


@_escape_messages
def run_evaluate_command(options: Namespace) -> int:
    """Print a detector's table for new images, write its report, and return 0."""
    source = resolve_detector(options.detector, options.model)
    name = source if isinstance(source, str) else source.resolve().name
    output_directory = (options.output or _find_unused_path(f"{name}-evaluation")).expanduser()
    _check_output_directory(output_directory, "report.html", options.overwrite)
    files, detector = list_files(options.paths) or [], load_detector(source, options.model)
    evaluation = detector.create_evaluation(
        files, max_images=options.max_images or DEFAULT_EVALUATION_IMAGES, epsilons=options.eps
    )
    print(f"Evaluating on {len(evaluation.clean):,} of {len(files):,} image files.", flush=True)
    print(summarize_evaluation(evaluation), flush=True)
    facts = {
        "Detector": repr(detector),
        "Classifier": options.model or detector.model_name or name,
        "Images": ", ".join(map(str, options.paths[:3])) + ", …" * (len(options.paths) > 3),
    }
    report = write_evaluation_report(evaluation, output_directory, subject=name, facts=facts)
    print(escape_control_characters(f"Report: {report}"))
    return 0


@_escape_messages
def run_calibrate_command(options: Namespace) -> int:
    """Save a detector with a threshold from new images, and return 0."""
    source = resolve_detector(options.detector, options.model)
    if isinstance(source, str):
        raise ValueError("calibrate takes a saved detector; calibrate a bundled one in Python")
    output_directory = (options.output or source).expanduser()
    _check_output_directory(output_directory, METADATA_FILENAME, options.overwrite)
    files, detector = list_files(options.paths) or [], load_detector(source, options.model)
    print(f"Before: {detector}", flush=True)
    if options.false_alarm_rate is not None:
        detector.false_alarm_rate = options.false_alarm_rate
    _save_detector(detector.calibrate(files, max_images=options.max_images), output_directory)
    return 0


def _override_resizing(resizing: Resizing | None, options: Namespace) -> Resizing:
    """Return `resizing` with those of `--resize` and `--interpolation` that `options` sets."""
    if resizing is None:
        raise ValueError("--resize and --interpolation need --image-size, or a model name")
    if options.resize and options.resize < (side := max(resizing.crop_size)):
        raise ValueError(f"--resize {options.resize} is smaller than the image size {side}")
    overrides = {
        "size": options.resize or resizing.size,
        "interpolation": options.interpolation or resizing.interpolation,
    }
    return Resizing.model_validate(resizing.model_dump() | overrides)


def _check_output_directory(directory: Path, marker_filename: str, overwrite: bool) -> None:
    """Raise before the work starts if `directory` is unwritable, or if writing could lose data.

    With `overwrite`, it may hold an earlier result, which is recognized by `marker_filename`.
    """
    if directory.exists() or directory.is_symlink():
        if not directory.is_dir():
            raise ValueError(f"{directory} is not a directory; choose another --output")
        if not (directory / marker_filename).exists():
            if any(directory.iterdir()):
                raise ValueError(f"{directory} is not empty; choose another --output")
        elif not overwrite:
            raise ValueError(
                f"{directory} already has a {marker_filename}; choose another --output, or "
                "replace it with --overwrite"
            )
    ancestor = next(filter(Path.exists, [directory, *directory.absolute().parents]))
    try:
        TemporaryFile(dir=ancestor).close()
    except OSError as error:
        raise OSError(f"cannot write to {directory}: {error.strerror}") from error


def _find_unused_path(name: str) -> Path:
    """Return the first of `name`, `name-2`, `name-3` and so on that does not exist."""
    paths = (Path(name if number == 1 else f"{name}-{number}") for number in count(1))
    return next(path for path in paths if not path.exists(follow_symlinks=False))


def _save_detector(detector: Detector, directory: Path) -> None:
    detector.save(directory)
    print(escape_control_characters(f"Saved to {directory}: {detector}"))


def _print_error(message: str) -> None:
    print(escape_control_characters(f"mhui: {message}"), file=sys.stderr)
