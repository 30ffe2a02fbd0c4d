"""Locate the notebooks and parameter files of a project, and create a project."""

import os
import shutil
from pathlib import Path

MARKER = Path("notebooks", "1_training.ipynb")
STARTER_DIRECTORIES = ("notebooks", "params", "plugins")


def find_project_directory() -> Path:
    """Return the nearest ancestor with the study's notebooks, or else the working directory.

    Relative paths in parameters start there, so they are the same in a shell and in JupyterLab.
    """
    cwd = Path.cwd()
    return next((parent for parent in (cwd, *cwd.parents) if (parent / MARKER).exists()), cwd)


def get_starter_directory() -> Path:
    """Return the directory, in the wheel or the checkout, that has `STARTER_DIRECTORIES`."""
    package = Path(__file__).parents[1]
    return package / "starter" if (package / "starter").exists() else package.parent


def get_notebook_path(project_directory: Path, name: str) -> Path:
    """Return the notebook `name` of `project_directory`, or the package's if it has none."""
    path = Path("notebooks", f"{name}.ipynb")
    is_in_project = (project_directory / MARKER).exists() and (project_directory / path).exists()
    return (project_directory if is_in_project else get_starter_directory()) / path


def find_parameter_file(name: str, project_directory: Path) -> Path:
    """Return the file that `name` denotes: a path, or the name of a file in `params/`."""
    path = Path(name).expanduser()
    directories = (project_directory, get_starter_directory())
    candidates = [path]
    for directory in directories:
        params = directory / "params"
        candidates += [directory / path, params / path, params / f"{name}.yaml"]
    for candidate in candidates:
        if candidate.is_file():
            return candidate
    names = {file.stem for directory in directories for file in directory.glob("params/*.yaml")}
    raise FileNotFoundError(
        f"there is no parameter file {name}; give a path, or one of {', '.join(sorted(names))}"
    )


def format_relative_path(path: Path, start: Path) -> str:
    """Return `path` relative to `start` with forward slashes, so that it is portable."""
    if path.drive != start.drive:
        return path.as_posix()
    return Path(os.path.relpath(path, start)).as_posix()


def initialize_project(directory: Path) -> None:
    """Copy the notebooks, parameter files and example plugin into `directory`."""
    for name in STARTER_DIRECTORIES:
        if (directory / name).exists():
            raise FileExistsError(f"{directory / name} already exists; nothing was written")
    for name in STARTER_DIRECTORIES:
        for source in (get_starter_directory() / name).rglob("*"):
            path = source.relative_to(get_starter_directory())
            if source.is_file() and not any(part.startswith((".", "__")) for part in path.parts):
                (directory / path).parent.mkdir(parents=True, exist_ok=True)
                # `copytree` would keep the permissions of a read-only installation.
                shutil.copyfile(source, directory / path)
