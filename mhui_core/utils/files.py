"""Atomic file writes, and safe display of file names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from uuid import uuid4


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid4().hex[:8]}-{path.name}")
    try:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())  # Otherwise a power failure can persist the rename alone.
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def escape_control_characters(text: str) -> str:
    """Return `text` with backslash escapes for unprintable characters, newlines included.

    A file name that contains them could otherwise forge or erase terminal output.
    """
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
