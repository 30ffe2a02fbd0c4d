"""Write docs/api.md from the signatures and docstrings of the public names.

Usage: python -m scripts.generate_api_reference
"""

import ast
import inspect
from collections.abc import Iterator
from itertools import zip_longest
from pathlib import Path
from types import ModuleType
from typing import Any

import mhui_core
import mhui_detector

OUTPUT_PATH = Path(__file__).parents[1] / "docs" / "api.md"
MAX_SIGNATURE_LENGTH = 100
INTRODUCTION = """# API reference

`mh` is `import mhui_core as mh`. [The library](library.md) and [the detector](detector.md) have
examples. `python -m scripts.generate_api_reference` generates this page from the docstrings."""


def render_reference() -> str:
    """Return the Markdown of the API reference."""
    packages = {"mh": mhui_core, "mhui_detector": mhui_detector}
    documented: set[object] = set()
    blocks = [INTRODUCTION]
    for prefix, package in packages.items():
        blocks += _render_module(prefix, package, documented)
    return "\n\n".join(filter(None, blocks)) + "\n"


def _render_module(prefix: str, module: ModuleType, documented: set[object]) -> Iterator[str]:
    yield from (f"## `{prefix}`", inspect.getdoc(module) or "")
    members = {name: getattr(module, name) for name in _list_public_names(module)}
    for name, member in members.items():
        if not inspect.ismodule(member) and member not in documented:
            documented.add(member)
            yield f"### `{prefix}.{name}`"
            yield from _render_member(name, member)
    for name, member in members.items():
        if inspect.ismodule(member):
            yield from _render_module(f"{prefix}.{name}", member, documented)


def _list_public_names(module: ModuleType) -> list[str]:
    body = ast.parse(inspect.getsource(module)).body
    functions = [node.name for node in body if isinstance(node, ast.FunctionDef)]
    return [name for name in getattr(module, "__all__", functions) if not name.startswith("_")]


def _render_member(name: str, member: Any) -> Iterator[str]:
    if inspect.ismethod(member):  # Such as a registry's `register`.
        source = inspect.cleandoc("\n" + inspect.getsource(member))
    else:
        source = inspect.getsource(inspect.unwrap(member))
    node = ast.parse(source).body[0]
    if isinstance(node, ast.FunctionDef):
        yield from (_format_code_block(name, node), ast.get_docstring(node) or "")
        return
    assert isinstance(node, ast.ClassDef)
    for child in node.body:
        if isinstance(child, ast.FunctionDef) and child.name == "__init__":
            yield _format_code_block(name, child)
    yield ast.get_docstring(node) or ""
    yield "\n".join(_render_attributes(node))


def _render_attributes(node: ast.ClassDef) -> Iterator[str]:
    """Yield a list item for each public field, property and method."""
    for child, following in zip_longest(node.body, node.body[1:]):
        match child:
            case ast.AnnAssign(target=ast.Name(id=name)):
                signature = ast.unparse(child)
                docstring = following.value if isinstance(following, ast.Expr) else None
                description = ast.literal_eval(docstring) if docstring else ""
            case ast.FunctionDef(name=name):
                is_property = "property" in map(ast.unparse, child.decorator_list)
                signature = name if is_property else _format_signature(name, child)
                description = ast.get_docstring(child) or ""
            case _:
                continue
        if not name.startswith("_"):
            yield f"- `{signature}`" + (f": {' '.join(description.split())}" if description else "")


def _format_code_block(name: str, node: ast.FunctionDef) -> str:
    signature = _format_signature(name, node)
    if len(signature) > MAX_SIGNATURE_LENGTH:
        signature = _format_signature(name, node, separator="\n    ")
    return f"```text\n{signature}\n```"


def _format_signature(name: str, node: ast.FunctionDef, separator: str = "") -> str:
    """Return `name(parameters) -> result`, with `separator` before each parameter if it is set."""
    arguments = node.args
    positional = zip_longest(reversed(arguments.args), reversed(arguments.defaults))
    parameters = [_format_parameter(*pair) for pair in positional][::-1]
    parameters = [text for text in parameters if text not in ("self", "cls")]
    parameters += ["*"] if arguments.kwonlyargs else []
    parameters += map(_format_parameter, arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    parameters += [f"**{ast.unparse(arguments.kwarg)}"] if arguments.kwarg else []
    result = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    return f"{name}({separator}{f',{separator or " "}'.join(parameters)}{separator[:1]}){result}"


def _format_parameter(argument: ast.arg, default: ast.expr | None) -> str:
    return ast.unparse(argument) + (f" = {ast.unparse(default)}" if default else "")


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_reference(), encoding="utf-8")
