"""Progress bars: widgets in a notebook, text in a terminal."""

import os
import sys
from typing import Any

from tqdm import auto, tqdm

# Set in the kernels of a batch run, so that progress goes to the terminal instead of the notebook.
TERMINAL_PROGRESS_VARIABLE = "MHUI_TERMINAL_PROGRESS"


# The return annotation is quoted: tqdm is generic only in its stubs, so evaluating it would raise.
def create_progress_bar(
    description: str, total: int | None, *, done: int = 0, unit: str = "batch"
) -> "tqdm[Any]":  # noqa: UP037
    """Return a bar that counts `unit`s from `done` to `total`. The unit "B" gets SI prefixes."""
    options: dict[str, Any] = {"initial": done, "unit": unit, "unit_scale": unit == "B"}
    if TERMINAL_PROGRESS_VARIABLE not in os.environ:
        return auto.tqdm(desc=description, total=total, **options)
    stream = sys.__stderr__
    interval_seconds = 0.2 if stream and stream.isatty() else 30
    return tqdm(
        desc=f"    {description}",
        total=total,
        file=stream,
        mininterval=interval_seconds,
        maxinterval=2 * interval_seconds + 10,
        **options,
    )
