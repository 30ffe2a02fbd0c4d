"""A Jupyter kernel in this Python environment, which runs several notebooks in sequence."""

import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jupyter_client.asynchronous.client import AsyncKernelClient
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import run_sync

from mhui_core.utils.progress import TERMINAL_PROGRESS_VARIABLE

# Set in the runner's kernels, which alone may write to a run directory other than scratch.
BATCH_VARIABLE = "MHUI_IN_BATCH"
COMMAND = [
    sys.executable,
    "-P",  # The kernel imports the same code as this process, whatever its directory has.
    *("-m", "ipykernel", "-f", "{connection_file}"),
    "--IPKernelApp.capture_fd_output=False",  # Progress bars go straight to the terminal.
    "--HistoryManager.enabled=False",
    "--log-level=CRITICAL",
]
KERNEL_TIMEOUT_SECONDS = 300  # Allows for a machine under heavy load.
ENVIRONMENT = {
    BATCH_VARIABLE: "1",
    TERMINAL_PROGRESS_VARIABLE: "1",
    # glibc would return each large tensor to the system, and page faults cost up to a fifth.
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MPLBACKEND": "module://matplotlib_inline.backend_inline",
}
# The user's environment overrides these. Idle OpenMP threads would otherwise spin, and take the
# cores from the threads that another process is waiting for.
DEFAULT_ENVIRONMENT = {"OMP_WAIT_POLICY": "PASSIVE"}


class Kernel(AsyncKernelManager):
    """A kernel in `cwd` with the extra variables `environment`, started by its first notebook."""

    def __init__(self, cwd: Path, environment: Mapping[str, str], **options: Any) -> None:
        super().__init__(**options)
        self.cwd = cwd
        defaults = {key: os.getenv(key, value) for key, value in DEFAULT_ENVIRONMENT.items()}
        variables = {**defaults, **ENVIRONMENT, **environment}
        self._spec = KernelSpec(argv=COMMAND, language="python", env=variables)
        self._connection: AsyncKernelClient | None = None

    @property
    def kernel_spec(self) -> KernelSpec:
        """The specification of this interpreter, whichever kernels are installed."""
        return self._spec

    def client(self, **options: Any) -> AsyncKernelClient:  # type: ignore[override]
        """Replace the client; papermill requests one per notebook and does not close it."""
        self._disconnect()
        self._connection = super().client(**options)
        return self._connection

    def reset_namespace(self) -> None:
        """Delete all variables but keep the imported modules, which dominate start-up time."""
        if self._connection:
            if not run_sync(self.is_alive)():
                raise RuntimeError("the kernel died after its last notebook")
            reset = run_sync(self._connection.execute_interactive)
            reset("get_ipython().reset()", silent=True, timeout=KERNEL_TIMEOUT_SECONDS)

    def close(self) -> None:
        """Kill the kernel process, if it was started."""
        if self.has_kernel:
            run_sync(self.shutdown_kernel)(now=True)
        self._disconnect()

    def _disconnect(self) -> None:
        if self._connection and self._connection.channels_running:
            self._connection.stop_channels()


@contextmanager
def open_kernel(cwd: Path, environment: Mapping[str, str] | None = None) -> Iterator[Kernel]:
    """Yield a `Kernel` for `cwd` and `environment`, and kill it on exit."""
    with TemporaryDirectory() as directory:
        # Unix sockets in a private directory cannot collide, and other users cannot connect.
        sockets = {"transport": "ipc", "ip": f"{directory}/k"} if os.name == "posix" else {}
        kernel = Kernel(cwd, environment or {}, **sockets)
        try:
            yield kernel
        finally:
            kernel.close()
