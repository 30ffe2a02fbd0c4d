"""Weights and per-image values under `results/.cache/`, shared by all runs."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

from filelock import FileLock, Timeout

from mhui_study.storage.records import (
    compute_checksum,
    read_record,
    verify_checksums,
    write_record,
    write_text,
)

CHECKPOINT_FILENAME = "checkpoint.pt"
RECORD_FILENAME = "finished.json"


class Cache:
    """The cache of `results_directory`, as the run `run_id` uses it.

    With `fresh`, the entries and checkpoints of other runs are computed again.
    """

    def __init__(self, results_directory: Path, run_id: str = "", *, fresh: bool = False) -> None:
        self.directory = results_directory / ".cache"
        self.run_id = run_id
        self.fresh = fresh

    @contextmanager
    def open_entry(
        self, key: str, build: Callable[[Path], dict[str, Any]], upstream_key: str | None = None
    ) -> Iterator[Path]:
        """Yield the locked directory of the entry `key`, after verifying its checksums.

        `build(directory)` writes a missing or invalid entry and returns its provenance. After an
        interruption it finds its checkpoint there. An entry is also invalid if the entry
        `upstream_key` that it was computed from has since been rebuilt with other contents.
        """
        directory = self.directory / key
        with self._lock_entry(key):
            if not self._is_valid(key, upstream_key):
                checkpoint = directory / CHECKPOINT_FILENAME
                self._clear_entry(directory)
                provenance = build(directory)
                files = sorted(set(directory.glob("[!.]*")) - {checkpoint})
                record = {
                    "run_id": self.run_id,
                    "checksums": {path.name: compute_checksum(path) for path in files},
                    "upstream_checksums": self._read_checksums(upstream_key),
                    "provenance": provenance,
                }
                write_record(directory / RECORD_FILENAME, record)
                checkpoint.unlink(missing_ok=True)
            yield directory

    def read_record(self, key: str) -> dict[str, Any] | None:
        """Return the record of the entry `key`, or None if it is unfinished or unreadable."""
        try:
            record = read_record(self.directory / key / RECORD_FILENAME)
        except FileNotFoundError, ValueError:
            return None
        return record if "checksums" in record else None

    def has_checkpoint(self, key: str) -> bool:
        """Return whether the training of the entry `key` can be resumed."""
        return (self.directory / key / CHECKPOINT_FILENAME).exists()

    def _clear_entry(self, directory: Path) -> None:
        """Delete all files but a checkpoint that this run may resume from."""
        checkpoint, owner = directory / CHECKPOINT_FILENAME, directory / ".run_id"
        is_same_run = owner.exists() and owner.read_bytes() == self.run_id.encode()
        is_resumable = (is_same_run or not self.fresh) and _is_intact_archive(checkpoint)
        for path in directory.glob("*"):
            if not (is_resumable and path == checkpoint):
                path.unlink()
        write_text(owner, self.run_id)

    def _read_checksums(self, key: str | None) -> dict[str, str] | None:
        record = self.read_record(key) if key else None
        return record["checksums"] if record else None

    def _is_valid(self, key: str, upstream_key: str | None) -> bool:
        record = self.read_record(key)
        if not record or (self.fresh and record["run_id"] != self.run_id):
            return False
        if not verify_checksums(self.directory / key, record["checksums"]):
            print(f"The cache entry {key} is corrupt; computing it again", file=sys.__stderr__)
            return False
        return self._read_checksums(upstream_key) in (None, record["upstream_checksums"])

    @contextmanager
    def _lock_entry(self, key: str) -> Iterator[None]:
        if not (self.directory / ".gitignore").exists():
            write_text(self.directory / ".gitignore", "*\n")
        lock = FileLock(self.directory / f"{key}.lock")
        try:
            acquired_lock = lock.acquire(timeout=5)
        except Timeout:
            print(f"Waiting for another run, which is computing {key}", file=sys.__stderr__)
            acquired_lock = lock.acquire(poll_interval=0.5)
        with acquired_lock:
            yield


def _is_intact_archive(path: Path) -> bool:
    """`torch.save` writes a ZIP archive with CRCs, which `torch.load` does not verify."""
    try:
        with ZipFile(path) as archive:
            return archive.testzip() is None
    except OSError, BadZipFile:
        return False
