"""Download a public data set once, into a directory that users can also fill manually."""

import os
import shutil
from io import UnsupportedOperation
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
lazy import requests
lazy import smart_open
lazy import tenacity
lazy import urllib3
lazy from torchvision import datasets

from mhui_core.data.official import find_official_files, read_official
from mhui_core.registry import OFFICIAL_FILENAMES
from mhui_core.utils.progress import create_progress_bar

TIMEOUT_SECONDS = 30.0
RETRY_DELAY_SECONDS = 3.0
MAX_ATTEMPTS_WITHOUT_PROGRESS = 5
CHUNK_BYTES = 2**16


def get_data_directory() -> Path:
    """Return `$MHUI_DATA`, or else the user's cache directory for this package."""
    return Path(os.environ.get("MHUI_DATA") or user_cache_path("mhui")).expanduser()


def fetch_dataset(name: str) -> Path:
    """Return the path of `<name>.npz`, which is converted from the official files if missing."""
    directory = get_data_directory()
    path = directory / f"{name}.npz"
    if path.exists():
        return path
    directory.mkdir(parents=True, exist_ok=True)
    download_directory = directory / f"{name}.download"  # Kept after a failure, for resumption.
    with FileLock(path.with_suffix(".lock")):
        if path.exists():
            return path
        try:
            source = find_official_files(name, directory) or _download(name, download_directory)
            dataset = read_official(name, source)
        except (OSError, ValueError, urllib3.exceptions.HTTPError) as error:
            raise OSError(
                f"could not get {name} ({error}). Run again to resume a download, or put a "
                f"complete copy of {' and '.join(OFFICIAL_FILENAMES[name])}, or {path.name}, "
                f"in {directory}"
            ) from error
        dataset.save(path)
        shutil.rmtree(download_directory, ignore_errors=True)
    return path


def download_file(url: str, path: Path, md5: str) -> None:
    """Download `url` to `path`, resuming after the bytes already there.

    Timeouts and disconnections are retried for as long as the file grows. A complete file whose
    digest is not `md5` is deleted, and raises ValueError.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    sizes = [path.stat().st_size]

    def has_stalled(_: object) -> bool:
        sizes.append(path.stat().st_size)
        return len(sizes) - sizes.index(max(sizes)) > MAX_ATTEMPTS_WITHOUT_PROGRESS

    transient_errors = requests.RequestException, urllib3.exceptions.HTTPError, UnsupportedOperation
    tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(transient_errors),
        stop=has_stalled,
        wait=tenacity.wait_fixed(RETRY_DELAY_SECONDS),
        reraise=True,
    )(_append_remaining_bytes, url, path)
    if not datasets.utils.check_md5(path, md5):
        path.unlink()
        raise ValueError(f"the download of {url} does not have the MD5 digest {md5}")


def _append_remaining_bytes(url: str, path: Path) -> None:
    options = {"timeout": TIMEOUT_SECONDS, "buffer_size": CHUNK_BYTES}
    with (
        smart_open.open(url, "rb", compression="disable", transport_params=options) as remote,
        path.open("ab") as file,
    ):
        try:
            offset = remote.seek(file.tell()) if file.tell() else 0
        except UnsupportedOperation:  # The server has no range requests: retry from the start.
            file.truncate(0)
            raise
        total = max(0, getattr(remote, "content_length", 0)) or None
        with create_progress_bar(path.name, total, done=offset, unit="B") as progress:
            while chunk := remote.read(CHUNK_BYTES):
                progress.update(file.write(chunk))


def _download(name: str, directory: Path) -> Path:
    """Download the official files of `name`, and return their path for `read_official`."""
    if name == "svhn":
        for split in ("train", "test"):
            url, filename, md5 = datasets.SVHN.split_list[split]
            download_file(url, directory / filename, md5)
        return directory
    cifar = getattr(datasets, name.upper())
    path = directory / str(cifar.filename)
    download_file(cifar.url, path, cifar.tgz_md5)
    return path
