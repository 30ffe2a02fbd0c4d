"""Read and atomically write text, CSV and JSON files."""

import json
from hashlib import file_digest
from pathlib import Path
from typing import Any

lazy import pandas as pd

from mhui_core.utils.files import write_atomically

FORMAT_VERSION = 1


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` as UTF-8 with Unix line endings."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", newline="\n")


def write_table(path: Path, table: pd.DataFrame) -> None:
    """Write `table` to `path` as CSV, without its index."""
    write_text(path, table.to_csv(index=False, lineterminator="\n"))


def write_record(path: Path, record: dict[str, Any]) -> None:
    """Write `record` to `path` as JSON, with `format_version` added."""
    record = {"format_version": FORMAT_VERSION} | record
    write_text(path, json.dumps(record, indent=2, ensure_ascii=False) + "\n")


def read_record(path: Path) -> dict[str, Any]:
    """Return the JSON record at `path`; `ValueError` if it is corrupt or its format is newer."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        format_version = int(record["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is corrupt, or was not written by MH-UI: {error!r}") from error
    if format_version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format {format_version}, and this release reads up to {FORMAT_VERSION}; "
            "upgrade MH-UI"
        )
    return record


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file `path`, in hexadecimal."""
    with path.open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def verify_checksums(directory: Path, checksums: dict[str, str]) -> bool:
    """Return whether `directory` has every file in `checksums`, with that checksum."""
    return all(
        (directory / name).is_file() and compute_checksum(directory / name) == checksum
        for name, checksum in checksums.items()
    )
