"""Parameter types that accept the usual spellings of a value, in YAML and on the command line."""

import re
from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, TypeVar
from unicodedata import normalize

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, ValidationInfo

from mhui_core.registry import ATTACKS, BACKBONES, METHODS, OFFICIAL_FILENAMES, SAMPLE_DATASET

SYNTHETIC = "synthetic"
DATASET_NAMES = (SAMPLE_DATASET, *OFFICIAL_FILENAMES)
LABELS_OF_OFFICIAL_FILES = {
    "cifar-10-python": "cifar10",
    "cifar-10-batches-py": "cifar10",
    "cifar-100-python": "cifar100",
    "train-32x32": "svhn",
    "test-32x32": "svhn",
}
MAX_SIDE = 1024
MAX_LABEL_LENGTH = 64
MAX_LIST_LENGTH = 1000
STORED_CONTEXT = {"stored": True}

Item = TypeVar("Item")


def match_choice(text: object, choices: Collection[str]) -> str:
    """Return the entry of `choices` that equals `text`, ignoring case and punctuation."""
    if isinstance(text, str) and text in choices:
        return text
    for choice in choices:
        if _normalize_name(choice) == _normalize_name(text):
            return choice
    raise ValueError(f"{text!r} is unknown; {suggest_choice(text, choices)}")


def suggest_choice(text: object, choices: Collection[str]) -> str:
    """Return the part of an error message that names the entry of `choices` nearest to `text`."""
    if nearest := get_close_matches(str(text).lower(), list(choices), n=1):
        return f"did you mean {nearest[0]!r}?"
    return f"choose from {', '.join(choices)}" if choices else "there are none to choose from"


def is_stored(info: ValidationInfo) -> bool:
    """Return whether the validation that `info` describes reads a manifest's parameters."""
    return info.context == STORED_CONTEXT


def create_name_validator(registry: Collection[str]) -> BeforeValidator:
    """Return a validator for the names in `registry`, which plugins may extend later.

    Stored names are not checked, so that results open without their plugins.
    """

    def validate_name(text: object, info: ValidationInfo) -> object:
        return text if is_stored(info) else match_choice(text, registry)

    return BeforeValidator(validate_name)


def is_bare_word(source: str) -> bool:
    """Return whether `source` has none of the characters that mark a path."""
    return not re.search(r"[/\\.~]", source)


def get_dataset_label(source: object) -> str:
    """Return the label of the data set `source`, which is safe in a path, HTML and a CSV file."""
    name = normalize("NFC", Path(str(source)).name.lower())
    stem = re.sub(r"\.(npz|mat|tar|tar\.gz|tgz)$", "", name)
    label = re.sub(r"[\W_]+", "-", stem)[:MAX_LABEL_LENGTH].strip("-") or "data"
    return LABELS_OF_OFFICIAL_FILES.get(label) or _normalize_dataset_name(label)


def convert_to_list(value: Any) -> Any:
    """Return `value` if it is a sequence, no items for None, and otherwise a list of `value`."""
    if value is None:
        return []
    return value if isinstance(value, list | tuple | range) else [value]


def split_dataset_names(value: Any) -> Any:
    """Split `value` at its commas if every part is a known name; a path may contain a comma."""
    parts = value.split(",") if isinstance(value, str) else []
    names = [_normalize_dataset_name(part) for part in parts]
    return names if names[1:] and set(names) <= set(DATASET_NAMES) else value


def _parse_dataset_source(text: object) -> str:
    """Return a known name or a path. The path need not exist: results open without their data."""
    if not isinstance(text, str | int | Path) or not str(text).strip():
        raise ValueError(f"{text!r} is neither the name of a data set nor a path")
    return _normalize_dataset_name(str(text)) if is_bare_word(str(text)) else str(text)


def _parse_ood_source(text: object) -> str:
    return SYNTHETIC if str(text).lower() == SYNTHETIC else _parse_dataset_source(text)


def _normalize_dataset_name(text: str) -> str:
    matches = (name for name in DATASET_NAMES if _normalize_name(name) == _normalize_name(text))
    return next(matches, text)


def _normalize_name(text: object) -> str:
    return re.sub(r"[\W_]", "", str(text).lower())


def _limit_length(value: Any) -> Any:
    if len(items := convert_to_list(value)) > MAX_LIST_LENGTH:
        raise ValueError(f"{len(items):,} values exceed the limit of {MAX_LIST_LENGTH:,}")
    return items


def _split_commas(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _reject_decimal_comma(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"\d,\d", value) and not re.search(r"[./]", value):
        raise ValueError(f"{value!r} is ambiguous; write a list as [1, 2] and a decimal as 0.5")
    return value


def _reject_duplicates(values: tuple[Any, ...]) -> tuple[Any, ...]:
    if duplicates := [value for value in values if values.count(value) > 1]:
        raise ValueError(f"{duplicates[0]} is listed twice")
    return values


def _parse_fraction(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    numerator, slash, denominator = value.partition("/")
    try:
        return float(numerator) / float(denominator if slash else 1)
    except ValueError, ZeroDivisionError:
        raise ValueError(f"{value!r} is not a number such as 0.05 or 8/255") from None


def _validate_directory_name(text: object) -> str:
    name = normalize("NFC", "" if text is None else str(text))
    if not re.fullmatch(r"\w([\w .-]{0,78}\w)?", name):
        raise ValueError(f"{name!r} must be a directory name of letters, digits, spaces and . - _")
    if re.fullmatch(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\..*)?", name):
        raise ValueError(f"{name!r} is a reserved name on Windows")
    return name


def _parse_image_size(value: Any) -> Any:
    is_text = isinstance(value, str)
    sides = re.split(r"\s*[x×,]\s*", value.lower()) if is_text else convert_to_list(value)
    return [*sides, *sides] if len(sides) == 1 else sides


Automatic = Annotated[
    Item | None, BeforeValidator(lambda value: None if str(value).lower() == "auto" else value)
]
Side = Annotated[int, Field(ge=1, le=MAX_SIDE)]
ImageSize = Annotated[tuple[Side, Side], BeforeValidator(_parse_image_size)]
OneOrMore = Annotated[
    tuple[Item, ...], BeforeValidator(_limit_length), AfterValidator(_reject_duplicates)
]
Listed = Annotated[
    OneOrMore[Item], BeforeValidator(_split_commas), BeforeValidator(_reject_decimal_comma)
]
Seeds = Annotated[OneOrMore[NonNegativeInt], BeforeValidator(_split_commas)]
StudyName = Annotated[str, BeforeValidator(_validate_directory_name)]
DatasetSource = Annotated[str, BeforeValidator(_parse_dataset_source)]
DatasetSources = Annotated[OneOrMore[DatasetSource], BeforeValidator(split_dataset_names)]
DatasetLabel = Annotated[str, BeforeValidator(get_dataset_label)]
OodSource = Annotated[str, BeforeValidator(_parse_ood_source)]
BackboneName = Annotated[str, create_name_validator(BACKBONES)]
MethodName = Annotated[str, create_name_validator(METHODS)]
AttackName = Annotated[str, create_name_validator(ATTACKS)]
Epsilon = Annotated[float, Field(ge=0), BeforeValidator(_parse_fraction)]
Plugins = Listed[Annotated[str, Field(min_length=1)]]
