"""Import the modules that the `plugins` key names."""

import sys
import traceback
from collections.abc import Iterable
from functools import cache
from importlib import import_module, invalidate_caches
from importlib.util import find_spec
from modulefinder import ModuleFinder
from pathlib import Path

PROJECT_PACKAGES = ("mhui_core", "mhui_detector", "mhui_study")


def import_plugins(sources: Iterable[str], project_directory: Path) -> dict[str, Path]:
    """Import each of `sources` once: a `.py` file relative to `project_directory`, or a module.

    Returns the source file of each module that belongs to them, for cache keys. Those include
    the modules that a plugin imports from its own directory.
    """
    files: dict[str, Path] = {}
    for source in sources:
        try:
            files |= _import_plugin(source, project_directory)
        except Exception as error:  # A plugin can raise anything.
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno for frame in frames if frame.name == "<module>"]
            location = f"{source}, line {lines[0]}" if lines else source
            raise ValueError(f"plugins: {location}: {type(error).__name__}: {error}") from error
    return files


def is_library_file(path: Path) -> bool:
    """Return whether `path` is in the Python installation or in a site-packages directory."""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return is_installed or path.is_relative_to(Path(traceback.__file__).parent)


@cache
def find_module_files(name: str) -> dict[str, Path]:
    """Return the source files of the imported module `name`, by module name.

    They are those of its top-level package, and for a module that is not installed also those
    that it imports from the same directory, directly or not, inside functions too.
    """
    package = sys.modules[name.partition(".")[0]]
    roots = [Path(path) for path in getattr(package, "__path__", None) or [package.__file__ or ""]]
    files = {}
    for root in roots:
        for path in root.rglob("*.py") if root.is_dir() else [root]:
            parts = path.relative_to(root.parent).with_suffix("").parts
            files[".".join(parts).removesuffix(".__init__")] = path
    if not is_library_file(roots[0]):
        finder = ModuleFinder([str(roots[0].parent)], excludes=list(PROJECT_PACKAGES))
        finder.import_hook(name)
        files |= {key: Path(vars(item)["__file__"] or "") for key, item in finder.modules.items()}
    return {key: path for key, path in files.items() if path.suffix == ".py"}


@cache
def _import_plugin(source: str, project_directory: Path) -> dict[str, Path]:
    name, directory, path = source, project_directory, None
    if source.endswith(".py"):
        path = (project_directory / Path(source).expanduser()).resolve(strict=True)
        name, directory = path.stem, path.parent
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    invalidate_caches()
    if path and ("." in name or getattr(find_spec(name), "origin", None) != str(path)):
        raise ImportError(f"the module name {name!r} is invalid or in use; rename the file")

    import_module(name)
    return find_module_files(name)
