"""The `mhui` command. Its imports are lazy, so that help and errors do not wait for torch."""

import argparse
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from importlib.util import find_spec
from io import TextIOWrapper
from pathlib import Path
from typing import NoReturn

from mhui_core.utils.files import escape_control_characters
from mhui_study.cli.detector_arguments import add_detector_commands, parse_positive_integer
from mhui_study.config.project import (
    MARKER,
    find_parameter_file,
    find_project_directory,
    initialize_project,
)
lazy from mhui_study.config.loading import read_parameters
lazy from mhui_study.experiments.study import prepare_study
lazy from mhui_study.results import Results
lazy from mhui_study.runner.cluster import open_cluster
lazy from mhui_study.runner.dry_run import describe_planned_work
lazy from mhui_study.runner.redraw import find_latest_runs, redraw_run
lazy from mhui_study.runner.run import run_sequentially, run_study
lazy from mhui_study.storage.compare import compare_runs
lazy from mhui_study.storage.provenance import resolve_device

VERSION_HELP = "a run directory, or STUDY/VERSION"


class _ArgumentParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """`message` may quote a file name from a shell pattern."""
        super().error(escape_control_characters(message))


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, by default the process's, and return the exit status."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # A redirected Windows console has no ε.
    options = _create_parser().parse_args(arguments)
    try:
        return int(options.command(options))
    except (ValueError, OSError) as error:
        print(f"mhui: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        hint = "; run it again to resume" if options.command is _run_study else ""
        print(f"\nmhui: interrupted{hint}", file=sys.stderr)
        return 130


def _create_parser() -> argparse.ArgumentParser:
    parser = _ArgumentParser(
        prog="mhui", description="Run MH-UI studies; fit, evaluate and apply detectors of attacks."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run a study and write a new version of its results")
    run.set_defaults(command=_run_study)
    run._negative_number_matcher = re.compile(r"-\.?\d")  # Or -8/255 is parsed as an option.
    run.add_argument(
        "params",
        nargs="?",
        default="quick",
        help="a YAML file, or quick (default), cpu, paper, own, plugins or attacks",
    )
    run.add_argument(
        "-p",
        dest="overrides",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="replace one parameter",
    )
    run.add_argument("--results", type=Path, metavar="DIR", help="default: results/ in the project")
    reuse = run.add_mutually_exclusive_group()
    reuse.add_argument("--fresh", action="store_true", help="recompute everything")
    reuse.add_argument(
        "--reuse",
        type=Path,
        action="append",
        default=[],
        metavar="VERSION",
        help="copy its jobs with the same parameters and data, whatever their code; repeatable",
    )
    run.add_argument("--dry-run", action="store_true", help="list the work and what is reused")
    cluster = run.add_mutually_exclusive_group()
    cluster.add_argument(
        "--workers", type=parse_positive_integer, metavar="N", help="start a local Dask cluster"
    )
    cluster.add_argument("--scheduler", metavar="ADDRESS", help="join a running Dask cluster")

    compare = commands.add_parser("compare", help="show what differs between two versions")
    compare.set_defaults(command=_compare_runs)
    compare.add_argument("versions", nargs=2, type=Path, metavar="VERSION", help=VERSION_HELP)

    redraw = commands.add_parser("redraw", help="draw stored versions again, with no training")
    redraw.set_defaults(command=_redraw_runs)
    redraw.add_argument(
        "versions",
        nargs="*",
        type=Path,
        metavar="VERSION",
        help=f"{VERSION_HELP}; default: the latest of every study",
    )

    init = commands.add_parser("init", help="copy the notebooks, parameters and an example plugin")
    init.set_defaults(command=_initialize_project)
    init.add_argument("directory", type=Path, metavar="DIR")

    add_detector_commands(commands)
    return parser


def _run_study(options: argparse.Namespace) -> int:
    keys = [key for key, _ in options.overrides]
    if duplicates := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(f"-p {duplicates[0]} is given twice; write a list as '[a, b]'")
    project_directory = find_project_directory()
    results_directory = (options.results or project_directory / "results").expanduser().resolve()
    reuse_directories = [_find_run_directory(path, results_directory) for path in options.reuse]
    path = find_parameter_file(options.params, project_directory)
    parameters = read_parameters(path, dict(options.overrides))
    uses_cluster = options.workers or options.scheduler
    if uses_cluster and not find_spec("distributed"):
        raise ValueError("--workers and --scheduler need Dask: pip install distributed")
    marker = project_directory / MARKER
    origin = marker.parent if marker.exists() else "the package"
    print(f"Study {parameters.name}: parameters from {path}, notebooks from {origin}", flush=True)

    directories = project_directory, results_directory
    if options.dry_run:
        lines = describe_planned_work(
            parameters, *directories, fresh=options.fresh, reuse_directories=reuse_directories
        )
        print(*lines, sep="\n")
        return 0

    if not options.scheduler:
        resolve_device(parameters.device)
    study = prepare_study(parameters, *directories, fresh=options.fresh)
    with (
        open_cluster(options.scheduler, options.workers, study.thread_count)
        if uses_cluster
        else nullcontext(run_sequentially)
    ) as executor:
        run_directory, failures = run_study(study, executor, reuse_directories)
    if (report := run_directory / "report.html").exists():
        print(f"\n{Results(run_directory).format_headline()}\n\nReport: {report}", flush=True)
    for failure in failures:
        print(f"mhui: failed: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _compare_runs(options: argparse.Namespace) -> int:
    print(compare_runs(*map(_find_run_directory, options.versions)))
    return 0


def _redraw_runs(options: argparse.Namespace) -> int:
    project_directory = find_project_directory()
    for path in options.versions or find_latest_runs(project_directory / "results"):
        print(f"{path}: {redraw_run(_find_run_directory(path), project_directory)}", flush=True)
    return 0


def _find_run_directory(path: Path, *results_directories: Path) -> Path:
    parents = [Path(), *results_directories, find_project_directory() / "results"]
    candidates = [parent / path.expanduser() for parent in parents]
    return next(filter(Path.exists, candidates), candidates[-1]).resolve()


def _initialize_project(options: argparse.Namespace) -> int:
    initialize_project(options.directory.expanduser())
    print(
        f"Created {options.directory}. Inside it:\n"
        "  mhui run            runs the quick study from its notebooks/ and params/\n"
        "  mhui run plugins    runs the examples in plugins/my_extensions.py\n"
        "  jupyter lab --notebook-dir=. notebooks/0_start.ipynb"
    )
    return 0
