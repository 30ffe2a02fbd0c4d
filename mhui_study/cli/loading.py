"""Load the detector and the classifier that `--detector` and `--model` name."""

import sys
from collections.abc import Callable
from pathlib import Path
from pkgutil import resolve_name

# Lazy, so that invalid arguments are reported without importing torch.
lazy from torch import Tensor, nn

from mhui_core.registry import PRETRAINED
from mhui_study.config.values import match_choice
lazy from mhui_core.utils.hardware import get_default_device
lazy from mhui_detector import Detector


def resolve_detector(name: str | None, model: str | None) -> str | Path:
    """Return the directory of the saved detector `name`, or else a bundled detector's name."""
    directory = Path(name or "").expanduser()
    if name and (directory / "detector.json").is_file():
        return directory
    if model is not None:
        if name and directory.is_dir():
            return directory
        raise ValueError("--model needs --detector DIR, the directory that mhui fit wrote")
    try:
        return match_choice(name or "resnet18", PRETRAINED)
    except ValueError as error:
        raise ValueError(f"--detector: {error} (and no {directory / 'detector.json'})") from None


def load_detector(source: str | Path, model: str | None) -> Detector:
    """Return the detector `source` from `resolve_detector`, for the classifier `model`.

    A factory chooses its classifier's device, and any other classifier gets the default device.
    """
    if isinstance(source, str):
        detector = Detector.pretrained(source)
    else:
        detector = Detector.load(source, *(load_classifier(model) if model else ()))
    select_device(detector, model)
    return detector


def select_device(detector: Detector, model: str | None) -> None:
    """Move the classifier of `detector` to the default device, unless `model` is a factory."""
    if ":" not in (model or ""):
        detector.model.to(get_default_device())


def load_classifier(model: str) -> tuple[nn.Module | str, Callable[[Tensor], Tensor] | None]:
    """Return the `classifier` and `preprocess` arguments of `Detector` for `--model`."""
    if all(model.rpartition(":")):
        return _call_factory(model)
    if ":" in model or "/" not in model or model.endswith(".py"):
        raise ValueError(
            "--model takes a name such as timm/resnet18.a1_in1k, or MODULE:FACTORY such as "
            f"my_model:build, not {model!r}"
        )
    return model, None


def _call_factory(factory: str) -> tuple[nn.Module, Callable[[Tensor], Tensor] | None]:
    """Return (classifier, preprocess) from `factory`: `module:name` or `file.py:name`."""
    module, _, name = factory.rpartition(":")
    directory = Path.cwd()
    if module.endswith(".py"):
        if not (file := Path(module).expanduser().resolve()).is_file():
            raise FileNotFoundError(f"--model {factory}: there is no file {file}")
        directory, module = file.parent, file.stem
    sys.path.insert(0, str(directory))  # `python -m` does this; the installed command does not.
    try:
        result = resolve_name(f"{module}:{name}")
        result = result if isinstance(result, nn.Module) else result()
    except Exception as error:  # The user's code may raise anything.
        raise ValueError(f"--model {factory}: {type(error).__name__}: {error}") from error
    match result:
        case nn.Module():
            return result, None
        case (nn.Module() as classifier, preprocess) if callable(preprocess) or preprocess is None:
            return classifier, preprocess
    raise ValueError(
        f"--model {factory} must return the classifier, or (classifier, preprocess), "
        f"not {type(result).__name__}"
    )
