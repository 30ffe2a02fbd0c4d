"""Pretrained classifiers from the Hugging Face Hub, by name and with their preprocessing.

A name may come from a saved detector, so it must not select any code: it is never read as a path,
only JSON and safetensors files are loaded, and the architecture is one of the installed library's.
"""

import json
import math
import re
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.transforms import Normalize
lazy import huggingface_hub
lazy import timm
lazy import transformers

from mhui_core.data.resizing import Resizing

MODEL_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_-]*/[A-Za-z0-9][A-Za-z0-9_.-]*"
# The keys of a transformers configuration that can name code, kernels or other weight files.
UNSAFE_KEY_PATTERN = r"_.*|auto_map|.*_implementation|quantization_config|transformers_weights"
# In 8-bit levels. transformers resizes with torchvision, whose rounding differs from Pillow's.
MAX_PREPROCESSING_ERROR = 3


class NamedModel(NamedTuple):
    """A pretrained classifier on the CPU, in evaluation mode."""

    name: str
    """The full name, which includes a timm model's default tag."""
    classifier: nn.Module
    preprocess: Normalize
    """Maps resized images in [0, 1] to the classifier's input."""
    resizing: Resizing


def load_named_model(name: str) -> NamedModel:
    """Download or read from the cache `timm/<model>`, or transformers' `<owner>/<model>`."""
    if not re.fullmatch(MODEL_NAME_PATTERN, name):
        raise ValueError(
            "a model name must be like 'timm/resnet18.a1_in1k' or 'google/vit-base-patch16-224', "
            f"not {name!r}"
        )
    library = "timm" if name.startswith("timm/") else "transformers"
    if not find_spec(library):
        raise ValueError(f"{name} needs {library}: pip install 'mhui[{library}]'")
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False):
        return _load_timm_model(name) if library == "timm" else _load_transformers_model(name)


def _download_files(repository: str, *filenames: str) -> Path:
    """Return the cache directory with the weights and the other `filenames` of `repository`.

    A complete cached copy is preferred, since a newer revision would not match a saved detector.
    """

    def has_files(directory: Path) -> bool:
        has_weights = any(directory.glob("model*.safetensors"))
        return has_weights and all((directory / name).is_file() for name in filenames)

    patterns = [*filenames, "model*.safetensors", "model.safetensors.index.json"]
    download = partial(
        huggingface_hub.snapshot_download, repository, allow_patterns=patterns, max_workers=1
    )
    with suppress(OSError):
        if has_files(directory := Path(str(download(local_files_only=True)))):
            return directory
    try:
        directory = Path(str(download()))
    except Exception as error:  # The HTTP client's exceptions have no common base with OSError.
        reason = str(error).strip().partition("\n")[0]
        raise OSError(
            f"cannot download {repository} from the Hugging Face Hub: {reason}"
        ) from error
    if not has_files(directory):
        required = " and ".join([*filenames, "safetensors weights"])
        raise ValueError(f"{repository} must have {required}; pickles are never loaded")
    return directory


def _load_timm_model(name: str) -> NamedModel:
    model_name = name.removeprefix("timm/")
    try:
        source: Any = timm.models.get_pretrained_cfg(model_name)
    except RuntimeError:  # An unknown tag.
        source = None
    if source is None or not source.hf_hub_id:
        raise ValueError(
            f"timm has no pretrained model {model_name!r}; see timm.list_pretrained() for the names"
        )
    if not source.num_classes:
        raise ValueError(f"{name} has no classification layer")
    weights = load_file(_download_files(source.hf_hub_id) / "model.safetensors")
    classifier = timm.create_model(
        model_name, pretrained=True, pretrained_cfg_overlay={"state_dict": weights}
    )
    _, height, width = source.input_size
    scaled = math.floor(height / source.crop_pct), math.floor(width / source.crop_pct)
    resizing = Resizing(
        size=scaled if source.crop_mode == "squash" else max(scaled),
        crop_size=(height, width),
        interpolation=source.interpolation,
    )
    full_name = f"timm/{model_name.partition('.')[0]}.{source.tag}" if source.tag else name
    model = NamedModel(full_name, classifier.eval(), Normalize(source.mean, source.std), resizing)
    data: Any = timm.data
    transform = data.create_transform(**data.resolve_model_data_config(classifier))
    _check_preprocessing(model, transform(_create_probe_image(resizing)))
    return model


def _load_transformers_model(name: str) -> NamedModel:
    directory = _download_files(name, "config.json", "preprocessor_config.json")
    record = json.loads((directory / "config.json").read_bytes(), object_hook=_drop_unsafe_keys)
    # timm's wrappers pass a name from the configuration to timm, which reads it as a source.
    if "model_type" not in record or '"timm_' in json.dumps(record):
        raise ValueError(f"{name} is not a transformers model; name a timm model as timm/<model>")
    options: dict[str, Any] = {"trust_remote_code": False, "local_files_only": True}
    classifier, report = transformers.AutoModelForImageClassification.from_pretrained(
        directory,
        config=transformers.AutoConfig.for_model(**record),
        use_safetensors=True,
        dtype=torch.float32,
        output_loading_info=True,
        **options,
    )
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{name} is not a trained classifier: it lacks the weights {missing[:4]}")
    processor = transformers.AutoImageProcessor.from_pretrained(directory, **options)
    try:
        resizing = _derive_resizing(processor)
    except (AttributeError, TypeError) as error:
        raise _create_preprocessing_error(name) from error
    is_normalized = getattr(processor, "do_normalize", False)
    mean, std = (processor.image_mean, processor.image_std) if is_normalized else (0.0, 1.0)
    model = NamedModel(name, classifier.eval(), Normalize(mean, std), resizing)
    expected = processor(_create_probe_image(resizing), return_tensors="pt")["pixel_values"][0]
    _check_preprocessing(model, expected)
    return model


def _drop_unsafe_keys(record: dict[str, Any]) -> dict[str, Any]:
    return {key: item for key, item in record.items() if not re.fullmatch(UNSAFE_KEY_PATTERN, key)}


def _derive_resizing(processor: Any) -> Resizing:
    """Return the resizing of transformers' image `processor`."""
    size = processor.size.get("shortest_edge") or (processor.size.height, processor.size.width)
    crop_size = (size, size) if isinstance(size, int) else size
    if getattr(processor, "do_center_crop", False):
        crop_size = processor.crop_size.height, processor.crop_size.width
    if isinstance(size, int) and (fraction := getattr(processor, "crop_pct", None)):
        # ConvNeXt's and ResNet's processor crops only below 384 pixels.
        size = int(size / fraction) if size < 384 else (size, size)
    interpolation: Any = Image.Resampling(processor.resample).name.lower()
    return Resizing(size=size, crop_size=crop_size, interpolation=interpolation, floors_offset=True)


def _create_probe_image(resizing: Resizing) -> Image.Image:
    """Return a textured image that is larger than the crop and has another aspect ratio."""
    pixels = np.random.RandomState(0).randint(64, 192, (40, 60, 3), np.uint8)
    side = max(resizing.crop_size)
    return Image.fromarray(pixels).resize((2 * side + 1, 3 * side // 2))


def _check_preprocessing(model: NamedModel, expected: Tensor) -> None:
    """Raise ValueError unless `model` preprocesses the probe image to its library's `expected`."""
    pixels = model.resizing.resize_pixels(np.asarray(_create_probe_image(model.resizing)))
    actual = model.preprocess(torch.from_numpy(pixels).permute(2, 0, 1) / 255)
    tolerance = MAX_PREPROCESSING_ERROR / 255 / np.min(model.preprocess.std)
    if actual.shape != expected.shape or (actual - expected).abs().max() > tolerance:
        raise _create_preprocessing_error(model.name)


def _create_preprocessing_error(name: str) -> ValueError:
    return ValueError(
        f"the preprocessing of {name} is more than resizing, cropping and normalization; load the "
        "model yourself, and pass it with a preprocess"
    )
