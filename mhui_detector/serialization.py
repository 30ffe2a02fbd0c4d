"""A saved detector: a directory with `detector.json` and `detector.safetensors`."""

import json
from hashlib import sha256
from pathlib import Path

from pydantic import Field, PositiveInt
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from mhui_core.data.resizing import Resizing
from mhui_core.training.recipes import Settings
from mhui_core.utils.files import write_atomically
from mhui_detector.evaluation import EvaluationSummary

FORMAT_VERSION = 2
METADATA_FILENAME, TENSORS_FILENAME = "detector.json", "detector.safetensors"
# The tensors of the detection method's `state_dict` have this prefix.
METHOD_PREFIX = "method."
# Format 1's prefixes of tensor names, and their replacements in format 2.
_FORMAT_1_PREFIXES = {
    "clean_scores": "calibration_scores",
    "heads.": "method.heads.",
    "attack_head.whitening": "method.network.whitening",
    "attack_head.blends": "method.network.filter_weights",
    "attack_head.grain.": "method.network.residual_encoder.",
    "attack_head.votes.": "method.network.statistics_encoder.",
    "attack_head.verdict.": "method.network.output.",
}


class Metadata(Settings):
    """The fields of `detector.json`, apart from the format version and the tensors' checksum."""

    method: str
    false_alarm_rate: float = Field(gt=0, lt=1)
    image_shape: tuple[PositiveInt, PositiveInt, PositiveInt]
    taps: list[str]
    classifier_checksum: str
    options: dict[str, bool | int | float | str | None] = Field(default_factory=dict)
    """The scalar keyword arguments of the method's constructor."""
    infers_layouts: bool = True
    """False for a fit of format 1, which read every tap as channels-first or as tokens."""
    model_name: str | None = None
    """The classifier's name for `load_named_model`, if it has one."""
    resizing: Resizing | None = None
    evaluation: EvaluationSummary | None = None
    """The fit's measurement of itself."""


def write_detector(directory: Path, metadata: Metadata, tensors: dict[str, Tensor]) -> None:
    """Write `metadata` and `tensors` to `directory` in the current format."""
    # The clones end any sharing of memory, which safetensors refuses.
    content = save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()})
    record = {"format_version": FORMAT_VERSION, **metadata.model_dump()}
    record["tensors_checksum"] = sha256(content).hexdigest()
    # Both files are written before either replaces an earlier detector's.
    with (
        write_atomically(directory / METADATA_FILENAME) as metadata_path,
        write_atomically(directory / TENSORS_FILENAME) as tensors_path,
    ):
        tensors_path.write_bytes(content)
        metadata_path.write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")


def read_detector(directory: Path) -> tuple[Metadata, dict[str, Tensor]]:
    """Return the metadata and tensors in `directory`, migrated to the current format."""
    if not (directory / METADATA_FILENAME).is_file():
        raise FileNotFoundError(f"{directory} is no saved detector: it has no {METADATA_FILENAME}")
    try:
        record = dict(json.loads((directory / METADATA_FILENAME).read_bytes()))
        if (version := record.pop("format_version")) <= FORMAT_VERSION:
            content = (directory / TENSORS_FILENAME).read_bytes()
            if sha256(content).hexdigest() != record.pop("tensors_checksum"):
                raise ValueError(f"{TENSORS_FILENAME} does not match tensors_checksum")
            tensors = load(content)
            if version == 1:
                record["infers_layouts"] = False
                tensors = {_migrate_tensor_name(name): tensor for name, tensor in tensors.items()}
            return Metadata(**record), tensors
    except (ValueError, KeyError, TypeError, SafetensorError) as error:
        raise ValueError(f"the detector in {directory} is damaged: {error}") from error
    raise ValueError(
        f"the detector in {directory} has format {version}, and this release reads up to "
        f"{FORMAT_VERSION}; upgrade MH-UI"
    )


def _migrate_tensor_name(name: str) -> str:
    for old_prefix, new_prefix in _FORMAT_1_PREFIXES.items():
        if name.startswith(old_prefix):
            return new_prefix + name.removeprefix(old_prefix)
    return name
