"""Select the device, and record the code, packages and hardware that compute a result."""

import platform
import re
import subprocess
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from shutil import which
from typing import Any

import psutil
import torch

from mhui_core.utils.hardware import get_default_device, has_native_bf16
from mhui_study.config.plugins import PROJECT_PACKAGES

PACKAGES = (
    *("mhui", "torch", "torchvision", "numpy", "pandas", "matplotlib", "papermill", "pillow"),
    *("scikit-learn", "timm", "foolbox", "pyautoattack", "pytorch-ood"),
)


def resolve_device(name: str) -> torch.device:
    """Return the device for the `device` parameter `name`; `ValueError` if it is unavailable."""
    if name not in ("auto", "cpu", get_default_device().type):
        raise ValueError(f"device: this machine has no {name}")
    return get_default_device() if name == "auto" else torch.device(name)


def configure_torch(thread_count: int) -> None:
    """Make this process compute reproducibly, with `thread_count` intra-op threads."""
    torch.set_num_threads(thread_count)
    torch.backends.cudnn.deterministic = True
    # TF32 would round the attacks' gradients.
    torch.backends.cudnn.allow_tf32 = False


def collect_provenance(device_name: str, thread_count: int) -> dict[str, Any]:
    """Return the time, commit, package versions, hardware for `device_name`, and threads."""
    device = resolve_device(device_name) if device_name == "cpu" else get_default_device()
    return {
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "git": dict(_read_git_state()),
        "packages": dict(_read_package_versions()),
        "hardware": {
            "system": f"{platform.system()} {platform.machine()}",
            "processor": re.sub(r"\s+", " ", torch.cpu.get_capabilities().get("cpu_name", "")),
            "cores": psutil.cpu_count(),
            "memory_gb": round(psutil.virtual_memory().total / 2**30),
            "device": torch.cuda.get_device_name() if device.type == "cuda" else device.type,
            "native_bf16": has_native_bf16(device),
        },
        "threads": thread_count,
    }


@cache
def _read_package_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions


@cache
def _read_git_state() -> dict[str, Any]:
    """Describe the checkout that this process imported; an installed wheel has none."""
    checkout = Path(__file__).parents[2]
    if not (checkout / ".git").exists() or not which("git"):
        return {"commit": None, "edited": None}

    def run_git(*arguments: str) -> str:
        command = ["git", "--no-optional-locks", *arguments]
        return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip()

    changes = run_git("status", "--porcelain", *PROJECT_PACKAGES, "notebooks")
    return {"commit": run_git("rev-parse", "--verify", "HEAD") or None, "edited": bool(changes)}
