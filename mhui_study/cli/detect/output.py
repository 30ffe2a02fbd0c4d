"""The result of `mhui detect` for one file, as a terminal row and as a CSV row."""

import csv
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from mhui_core.data.image_files import SUFFIXES
from mhui_core.utils.files import escape_control_characters, write_atomically

# The path comes last, so that each row can be printed before the longest path is known.
ROW_FORMAT = "{:<8} {:>8} {:>8}  {:<10}  {}"
HEADER = ROW_FORMAT.format("verdict", "score", "p-value", "prediction", "path")


class FileResult(NamedTuple):
    """The result for one file. Its fields are the columns of the CSV file."""

    path: Path
    score: float | None = None
    p_value: float | None = None
    flagged: bool | None = None
    """None without a verdict, so that such a file never reads as clean."""
    prediction: str | None = None
    note: str = ""

    @property
    def verdict(self) -> str:
        """One of "passed", "unsure", "FLAGGED" and "error"."""
        if self.score is None:
            return "error"
        return {True: "FLAGGED", False: "passed", None: "unsure"}[self.flagged]


def format_row(result: FileResult) -> str:
    """Return `result` as one line of the terminal table, without control characters."""
    numbers = ("", "") if result.score is None else (f"{result.score:.3f}", f"{result.p_value:.4f}")
    path = f"{result.path}  ({result.note})" if result.note else str(result.path)
    row = ROW_FORMAT.format(result.verdict, *numbers, result.prediction or "", path)
    return escape_control_characters(row)


def check_csv_path(path: Path, inputs: Iterable[Path]) -> None:
    """Raise ValueError if writing `path` would replace one of `inputs`, or any non-CSV content."""
    # In `--csv *.png` the first image becomes `path` and is not among `inputs`.
    if path.suffix.lower() in SUFFIXES:
        raise ValueError(f"--csv {path} is the name of an image; give a name that ends in .csv")
    if not path.exists():
        return
    if any(other.exists() and path.samefile(other) for other in inputs):
        raise ValueError(f"--csv {path} is also an input; choose another name")
    if not path.is_file() or (path.suffix.lower() != ".csv" and path.stat().st_size):
        raise ValueError(f"--csv {path} exists and is not a .csv file; choose another name")


@contextmanager
def open_csv(path: Path) -> Iterator[Callable[[FileResult], object]]:
    """Yield a function that writes a row. The file appears at `path` if the block succeeds."""
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
    ):
        file.write(",".join(FileResult._fields) + "\n")
        # Quoted, or a spreadsheet that splits at semicolons would start a cell inside a name.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        yield lambda result: writer.writerow(_format_csv_fields(result))


def _format_csv_fields(result: FileResult) -> list[object]:
    path = str(result.path)
    if not (result.path.anchor or path[0].isalnum() or path[0] in "._"):
        path = f"./{path}"  # `./=1+1.png` names the same file as `=1+1.png`, and is no formula.
    # float32 has 7 significant digits.
    return [path, *(float(f"{x:.7g}") if isinstance(x, float) else x for x in result[1:])]
