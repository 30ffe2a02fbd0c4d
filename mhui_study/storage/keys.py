"""Cache keys: digests of a stage's inputs and of the code that it runs."""

import ast
import dis
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cache, cached_property, partial
from hashlib import sha256
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from mhui_study.config.plugins import PROJECT_PACKAGES, find_module_files, is_library_file

NOTEBOOK_MODULE = "__main__"
# A user's module may call these, which lie outside the subpackages in a stage's key.
SCORING_MODULES = ("mhui_core.dirichlet", "mhui_core.metrics", "mhui_core.scores")

_first_digests: dict[Path, str] = {}


def compute_cache_key(
    stage: str, code: Iterable[str], plugin_files: Mapping[str, Path], **inputs: Any
) -> str:
    """Return "<stage>-<digest>" for `inputs` and the source of the modules or packages `code`.

    See `compute_digest` for the types of `inputs` and for `plugin_files`.
    """
    sources = [compute_source_digest(path) for name in code for path in _list_source_files(name)]
    patches = sorted(dict(_list_patched_functions(plugin_files)).items())
    return f"{stage}-{compute_digest([sources, patches, sorted(inputs.items())], plugin_files)}"


def compute_source_digest(path: Path) -> str:
    """Return a digest of the Python file `path` that ignores comments, docstrings and layout.

    Raises `ValueError` if the file changed since this process first saw it, because the process
    still runs the code that it imported.
    """
    digest = _hash_source(path.read_bytes())
    if _first_digests.setdefault(path, digest) != digest:
        raise ValueError(f"{path} was edited after its import; restart the kernel or the run")
    return digest


def compute_digest(
    value: Any, plugin_files: Mapping[str, Path], attributes: Mapping[str, Any] | None = None
) -> str:
    """Return a digest of `value`: nested containers, arrays, objects, functions and classes.

    A function or class from a notebook is represented by its bytecode, the variables that it reads,
    the modules that it imports, and the entries of `attributes` that it names. One from a module in
    `plugin_files` is represented by all those files, one from another of the user's modules by that
    module's files, and one from a library by its name.
    """
    ancestor_ids: list[int] = []
    scoring_paths = [path for name in SCORING_MODULES for path in _list_source_files(name)]

    def describe_module(name: str) -> Any:
        paths: Iterable[Path] = []
        package = name.partition(".")[0]
        filename = getattr(sys.modules.get(name), "__file__", None)
        if name in plugin_files:
            paths = [*plugin_files.values(), *scoring_paths]
        elif filename and package in PROJECT_PACKAGES:
            paths = [Path(filename)] if Path(filename).stem != "__init__" else []
        elif filename and name != NOTEBOOK_MODULE and not _is_library(package):
            paths = [*find_module_files(name).values(), *scoring_paths]
        return [name, sorted(map(compute_source_digest, paths))]

    def describe(value: Any) -> Any:
        match value:
            case None | str() | bytes() | int() | float() | Path():
                return repr(value)
            case torch.Tensor():
                data = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
                return [str(value.dtype), value.shape, sha256(data.data).hexdigest()]
            case np.ndarray() if not value.dtype.hasobject:
                return [str(value.dtype), value.shape, sha256(value.tobytes()).hexdigest()]
            case Mapping():
                return describe(list(value.items()))
            case list() | tuple():
                return [describe(item) for item in value]
            case set() | frozenset():
                return sorted(json.dumps(describe(item)) for item in value)
            case ModuleType():
                return describe_module(value.__name__)
            case BuiltinFunctionType():
                return value.__qualname__
            case CodeType():
                entries = [item for item in (attributes or {}).items() if item[0] in value.co_names]
                modules = list(_import_custom_modules(value))
                return describe([value.co_varnames, _list_instructions(value), entries, modules])
        if id(value) in ancestor_ids:  # Functions and classes can refer to themselves.
            return ancestor_ids.index(id(value))
        ancestor_ids.append(id(value))
        description = describe(list_components(value))
        ancestor_ids.pop()
        return description

    def list_components(value: Any) -> Any:
        match value:
            case FunctionType():
                closure = [cell.cell_contents for cell in value.__closure__ or ()]
                if value.__globals__.get("__name__") == NOTEBOOK_MODULE:
                    names = sorted(set(list_global_reads(value.__code__)) & set(value.__globals__))
                    variables = [value.__globals__[name] for name in names]
                    defaults = [value.__defaults__, value.__kwdefaults__]
                    return [value.__code__, defaults, closure, variables]
                if wrapped := getattr(value, "__wrapped__", None):
                    return [value.__code__.co_qualname, wrapped]
                return [describe_module(value.__module__), value.__qualname__, closure]
            case type() if value.__module__ == NOTEBOOK_MODULE:
                members = {
                    name: member
                    for name, member in vars(value).items()
                    if not name.startswith(("__", "_abc")) or isinstance(member, FunctionType)
                    if not name.startswith("__annotate")
                }
                return [value.__bases__, members]
            case type():
                return [describe_module(value.__module__), value.__qualname__]
            case partial():
                return [value.func, value.args, value.keywords]
            case MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return value.__func__
            case property():
                return value.fget
            case cached_property():
                return value.func
        if is_dataclass(value):
            return [type(value), [getattr(value, field.name) for field in fields(value)]]
        if state := getattr(value, "__dict__", None):
            return [type(value), state]
        with suppress(TypeError):  # Some objects, such as locks, cannot be pickled.
            return [
                list(item) if isinstance(item, Iterator) else item
                for item in value.__reduce_ex__(4)
            ]
        return [type(value), re.sub(r" at 0x\w+", "", repr(value))]

    return sha256(json.dumps(describe(value)).encode()).hexdigest()[:20]


def list_global_reads(code: CodeType) -> Iterator[str]:
    """Yield the names of the global variables that `code` and its nested functions read."""
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from list_global_reads(instruction.argval)


def _is_library(package: str) -> bool:
    """Return whether the top-level `package` is installed, built in or absent."""
    spec = find_spec(package)
    if spec and spec.submodule_search_locations:
        return any(is_library_file(Path(path)) for path in spec.submodule_search_locations)
    return not (spec and spec.has_location) or is_library_file(Path(str(spec.origin)))


def _import_custom_modules(code: CodeType) -> Iterator[ModuleType]:
    """Yield the modules that `code` imports when it runs, except those of libraries."""
    for step in dis.get_instructions(code):
        if step.opname == "IMPORT_NAME" and not _is_library(step.argval.partition(".")[0]):
            yield import_module(step.argval)


def _list_patched_functions(plugin_files: Mapping[str, Path]) -> Iterator[tuple[str, FunctionType]]:
    """Yield the functions that plugins assigned to the modules and classes of `mhui_core`.

    Raises `ValueError` for one from a notebook, whose definitions are evaluated repeatedly.
    """
    modules = [item for name, item in list(sys.modules.items()) if name.startswith("mhui_core")]
    classes = [
        item
        for module in modules
        for item in vars(module).values()
        if isinstance(item, type) and item.__module__ == module.__name__
    ]
    owners: list[ModuleType | type] = [*modules, *classes]
    for owner in owners:
        for name, item in vars(owner).items():
            origin = isinstance(item, FunctionType) and item.__globals__.get("__name__")
            if origin == NOTEBOOK_MODULE:
                raise ValueError(
                    f"a notebook cell replaced {owner.__name__}.{name}, which the cache cannot "
                    "track; call your function or subclass from the cell, and restart the kernel"
                )
            if origin in plugin_files:
                yield f"{owner.__name__}.{name}", item


def _list_instructions(code: CodeType) -> list[tuple[str, Any]]:
    """Return (operation, argument) pairs that do not depend on the line breaks in the source.

    The compiler fuses instructions within a line, and inserts a NOP for a line without any.
    """
    instructions: list[tuple[str, Any]] = []
    for item in dis.get_instructions(code):
        if item.is_jump_target:
            instructions.append(("LABEL", item.label))
        if len(operations := re.findall("(?:LOAD|STORE)_FAST", item.opname)) == 2:
            instructions += zip(operations, item.argval, strict=True)
        elif (item.opname, item.argval) == ("STORE_NAME", "__firstlineno__"):
            instructions.pop()  # The line number of a nested class.
        elif item.opname not in ("NOP", "EXTENDED_ARG"):
            argument = item.argrepr if item.opcode in dis.hasjump else item.argval
            instructions.append((item.opname.removesuffix("_BORROW"), argument))
    return instructions


def _list_source_files(module_name: str) -> list[Path]:
    """Resolve the path without importing a parent package."""
    package, *submodules = module_name.split(".")
    spec = find_spec(package)
    if spec and spec.origin:
        path = Path(spec.origin).parent.joinpath(*submodules)
        if path.is_dir():
            return sorted(path.rglob("*.py"))
        if path.with_suffix(".py").is_file():
            return [path.with_suffix(".py")]
    raise ValueError(f"there is no module {module_name}")


@cache
def _hash_source(source: bytes) -> str:
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [
                statement
                for statement in body
                if not (isinstance(statement, ast.Expr) and type(statement.value) is ast.Constant)
            ]
    return sha256(ast.dump(tree).encode()).hexdigest()
