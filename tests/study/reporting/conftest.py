import shutil
from contextlib import chdir
from hashlib import sha256
from pathlib import Path

import pandas as pd
import pytest

from mhui_study.cli.main import main
from mhui_study.results import Results
from mhui_study.storage.records import read_record, write_record, write_table

FORMAT_1 = Path(__file__).parents[2] / "stored" / "format-1"
# The stored run's classifiers are at chance.
VALID_TABLES = {
    "accuracy": lambda table: table.assign(accuracy=100.0),
    "sample": lambda table: table.assign(predicted=table["label"]),
    "auroc": lambda table: table.assign(fooled=5),
}


@pytest.fixture
def stored_run():
    return Results(FORMAT_1)


@pytest.fixture
def edit_run(tmp_path):
    """Return a function that copies the stored run, makes it valid, and maps tables by name."""

    def edit(job="*", **transforms):
        directory = shutil.copytree(FORMAT_1, tmp_path / "results" / "edited" / "v1")
        transform_tables(directory, "*", VALID_TABLES)
        transform_tables(directory, job, transforms)
        return Results(directory)

    def transform_tables(directory, job, transforms):
        for record_path in directory.glob(f"cells/{job}/*.json"):
            record = read_record(record_path)
            for path in map(record_path.with_name, record["tables"]):
                if path.stem in transforms:
                    table = pd.read_csv(path, dtype={"heads": str})
                    write_table(path, transforms[path.stem](table))
                    record["tables"][path.name] = sha256(path.read_bytes()).hexdigest()
            write_record(record_path, record)

    return edit


@pytest.fixture(scope="session")
def report_directory(tmp_path_factory):
    """The output of `mhui redraw` for the stored run, whose copy is the sibling `v2`."""
    project = tmp_path_factory.mktemp("redrawn")
    run_directory = shutil.copytree(FORMAT_1, project / "results" / "old" / "v2")
    for directory in (run_directory, run_directory.with_name("v1")):
        directory.mkdir(exist_ok=True)
        (directory / "report.html").touch()
    with chdir(project):
        assert main(["redraw"]) == 0
    return run_directory.with_name("scratch")
