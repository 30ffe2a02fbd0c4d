"""The arguments of `mhui fit`, `evaluate`, `calibrate` and `detect`."""

import argparse
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

lazy from mhui_study.cli.detect.command import run_detect_command
lazy from mhui_study.cli.detector_commands import (
    run_calibrate_command,
    run_evaluate_command,
    run_fit_command,
)

MODEL_HELP = "timm/resnet18.a1_in1k, google/vit-base-patch16-224, or a function that returns yours"


def add_detector_commands(commands: Any) -> None:
    """Add the parsers of `fit`, `evaluate`, `calibrate` and `detect` to `commands`."""

    def add_command(
        name: str, description: str, function: Callable[[argparse.Namespace], int]
    ) -> argparse.ArgumentParser:
        command: argparse.ArgumentParser = commands.add_parser(
            name, help=description, description=description
        )
        command.set_defaults(command=function)
        command.add_argument(
            "paths", nargs="+", type=Path, metavar="PATH", help="a clean image, or a directory"
        )
        command.add_argument(
            "--max-images", type=parse_positive_integer, metavar="N", help="use a random sample"
        )
        command.add_argument(
            "--overwrite", action="store_true", help="replace an earlier result in --output"
        )
        return command

    # The lambdas defer the lazy import until the command runs.
    fit = add_command(
        "fit", "fit a detector on clean images, and measure it", lambda o: run_fit_command(o)
    )
    fit.add_argument("--model", required=True, metavar="NAME|MODULE:FACTORY", help=MODEL_HELP)
    fit.add_argument("--output", required=True, type=Path, metavar="DIR", help="a new directory")
    fit.add_argument("--method", default="attack_head", help="default: attack_head")
    fit.add_argument(
        "--eps", type=_parse_epsilon, help="the attack budget of --method robust, such as 4/255"
    )
    fit.add_argument(
        "--false-alarm-rate", type=float, default=0.05, metavar="RATE", help="default: 0.05"
    )
    fit.add_argument(
        "--calibration",
        type=Path,
        metavar="DIR",
        help="images for the threshold; default: held out",
    )
    fit.add_argument(
        "--image-size",
        type=parse_positive_integer,
        metavar="PIXELS",
        help="the side of the classifier's input; default: the named model's, or the files' own",
    )
    fit.add_argument(
        "--resize",
        type=parse_positive_integer,
        metavar="PIXELS",
        help="the shorter side before the center crop to --image-size",
    )
    fit.add_argument(
        "--interpolation", help="such as bilinear; default: the named model's, or bicubic"
    )
    fit.add_argument("--epochs", type=parse_positive_integer, metavar="N")
    fit.add_argument("--seed", type=int, default=0, metavar="N")
    fit.add_argument(
        "--min-auroc",
        type=float,
        metavar="PERCENT",
        help="fail below this mean AUROC; default: 85, and 0 accepts any fit",
    )

    evaluate = add_command(
        "evaluate",
        "attack new clean images (by default 200), and write a report on a detector",
        lambda o: run_evaluate_command(o),
    )
    evaluate.add_argument(
        "--output", type=Path, metavar="DIR", help="default: a new <detector>-evaluation"
    )
    evaluate.add_argument(
        "--eps",
        type=_parse_epsilon,
        action="append",
        help="an attack budget, such as 2/255; repeatable",
    )

    calibrate = add_command(
        "calibrate",
        "set a detector's threshold from new clean images, without refitting",
        lambda o: run_calibrate_command(o),
    )
    calibrate.add_argument(
        "--output", type=Path, metavar="DIR", help="default: --detector, with --overwrite"
    )
    calibrate.add_argument(
        "--false-alarm-rate", type=float, metavar="RATE", help="default: the detector's"
    )

    detect = commands.add_parser(
        "detect",
        help="score image files for signs of an attack",
        epilog="The bundled detectors know only CIFAR-10-like images: ten classes, at 32×32.",
    )
    detect.set_defaults(command=_detect_attacks)
    detect.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="an image or a directory"
    )
    detect.add_argument("--csv", type=Path, metavar="FILE", help="also write the table to a file")
    detect.add_argument(
        "--convert",
        action="store_true",
        help="also classify images that need resizing, grayscale conversion or compositing",
    )
    for command in (evaluate, calibrate, detect):
        command.add_argument(
            "--detector",
            required=command is not detect,
            metavar="DIR|NAME",
            help="a saved detector, or the bundled resnet18 (detect's default) or googlenet",
        )
        command.add_argument(
            "--model",
            metavar="MODULE:FACTORY",
            help="a function that returns the classifier, unless the detector records its name",
        )


def _parse_epsilon(text: str) -> float:
    with suppress(ValueError, ZeroDivisionError):
        if 0 < (epsilon := float(Fraction(text))) < 1:
            return epsilon
    raise argparse.ArgumentTypeError(f"{text!r} is not a budget between 0 and 1, such as 4/255")


def parse_positive_integer(text: str) -> int:
    """Return the argument `text` as an integer of at least 1."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _detect_attacks(options: argparse.Namespace) -> int:
    return run_detect_command(
        options.paths,
        name=options.detector,
        model=options.model,
        csv=options.csv,
        convert=options.convert,
    )
