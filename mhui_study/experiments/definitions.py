"""The functions and values that notebook cells define, shared with later notebooks and the runner.

A notebook passes its own definitions from its kernel. All others are imported from the saved
notebook files, by running only the top-level statements that they depend on.
"""

import ast
import dis
import json
from collections.abc import Iterator
from functools import cache, cached_property, partial
from importlib import import_module
from pathlib import Path
from types import CodeType
from typing import Any

import torch
lazy from IPython.core.inputtransformer2 import TransformerManager

from mhui_core.registry import ATTACKS, SCORES
from mhui_core.scores import MHUI_SCORES, SCORE_DEFINITIONS, Score
from mhui_study.config.project import get_notebook_path
from mhui_study.storage.keys import NOTEBOOK_MODULE, compute_digest, list_global_reads
from mhui_study.storage.runs import CUSTOM_SCORE_PREFIX, Study

MUTATING_METHODS = {
    *("add", "append", "clear", "discard", "extend", "insert"),
    *("pop", "remove", "reverse", "setdefault", "sort", "update"),
}

DERIVED_PARAMETERS = ("recipe", "head_recipe", "sweep", "table_conditions")
SCORING_MODULES = ("dirichlet", "metrics", "scores")  # The code of no cached stage includes them.


class Definitions:
    """The `notebook_definitions` of `study`'s experiment: `definitions["train_model"]`."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self._values: dict[str, Any] = {}
        self._digests: dict[str, str] = {}

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            notebook = self.study.parameters.notebook_definitions[name]
            path = get_notebook_path(self.study.project_directory, notebook)
            self.update(**{name: import_from_notebook(path, name)})
        return self._values[name]

    def update(self, **values: Any) -> None:
        """Use `values` in place of the saved notebooks' definitions; None changes nothing."""
        for name, value in values.items():
            if value is not None:
                self._values[name] = value
                self._digests[name] = compute_digest(
                    value, self.study.plugin_files, self._attributes
                )

    def get_digest(self, name: str) -> str:
        """Return the digest of the definition `name`, as it was before its first call."""
        self[name]
        return self._digests[name]

    @cached_property
    def _attributes(self) -> dict[str, Any]:
        """What an edited cell may read as an attribute, besides the inputs of its stage."""
        parameters = self.study.parameters
        names = [*type(parameters).model_fields, *DERIVED_PARAMETERS]
        return {
            **{name: getattr(parameters, name) for name in names},
            **{name: import_module(f"mhui_core.{name}") for name in SCORING_MODULES},
            "test": [parameters.test_images, parameters.evaluation_split],
        }

    @property
    def attack_name(self) -> str:
        """The name of the swept attack in tables: its registered name, or else its function's."""
        attack = self["attack"]
        while isinstance(attack, partial):
            attack = attack.func
        function_name = getattr(attack, "__name__", "custom").strip("<>")
        candidates = sorted(ATTACKS, key=lambda name: name != function_name)
        return next((name for name in candidates if ATTACKS[name].load() is attack), function_name)

    def describe(self) -> dict[str, Any]:
        """Return the attack and the score definitions, as manifests and job records store them."""
        names = self.study.parameters.notebook_definitions
        scores = (self["scores"] if "scores" in names else MHUI_SCORES) | SCORES.load_all()
        score_definitions = {
            name: SCORE_DEFINITIONS[name]
            if is_reference_score(name, score)
            else f"{CUSTOM_SCORE_PREFIX} {compute_digest(score, self.study.plugin_files)}"
            for name, score in scores.items()
        }
        attack = {"attack": self.attack_name} if "attack" in names else {}
        return attack | {"score_definitions": score_definitions}


def is_reference_score(name: str, score: Score) -> bool:
    """Return whether `score` gives the values of `MHUI_SCORES[name]` on fixed random inputs."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(64, 10, 10, generator=generator, dtype=torch.float64)
    probs = (logits * torch.logspace(-2, 1.5, 64)[:, None, None]).softmax(-1)
    try:
        return name in MHUI_SCORES and torch.equal(score(probs), MHUI_SCORES[name](probs))
    except RuntimeError, IndexError, ValueError:  # It needs another number of heads or classes.
        return False


def read_code_cells(path: Path) -> tuple[str, ...]:
    """Return the source of each code cell of the notebook `path`, except its parameters cell."""
    return tuple(
        "".join(cell["source"])
        for cell in json.loads(path.read_bytes())["cells"]
        if cell["cell_type"] == "code" and "parameters" not in cell["metadata"].get("tags", [])
    )


def import_from_notebook(path: Path, name: str) -> Any:
    """Return the value of the variable `name` of the notebook `path`."""
    try:
        return _evaluate_variable(read_code_cells(path), path.name, name)
    except Exception as error:  # A cell can raise anything.
        raise ValueError(
            f"{path.name}: cannot import {name}: {type(error).__name__}: {error}. It may use "
            "imports, constants and other definitions, and `context` only as an argument."
        ) from error


def _evaluate_variable(cells: tuple[str, ...], filename: str, name: str) -> Any:
    statements = _compile_statements(cells, filename)
    required_names, previous_names = {name}, set[str]()
    while required_names != previous_names:
        previous_names = set(required_names)
        for _, written_names, read_names in statements:
            if written_names & required_names:
                required_names |= read_names
    namespace = {"__name__": NOTEBOOK_MODULE}
    for code, written_names, _ in statements:
        if written_names & required_names:
            exec(code, namespace)
    return eval(name, namespace)


@cache
def _compile_statements(
    cells: tuple[str, ...], filename: str
) -> list[tuple[CodeType, set[str], set[str]]]:
    """Return each top-level statement with the variables that it writes and reads.

    Statements are compiled one by one, as IPython does, so that the bytecode is the same.
    """
    statements = []
    for source in cells:
        try:
            tree = ast.parse(source)
        except SyntaxError:  # The cell may use IPython's magics.
            tree = ast.parse(TransformerManager().transform_cell(source))
        for statement in tree.body:
            code = compile(ast.Module([statement], []), filename, "exec")
            instructions = dis.get_instructions(code)
            names = {step.argval for step in instructions if step.opname == "STORE_NAME"}
            names.update(_list_mutated_names(statement))
            statements.append((code, names, set(list_global_reads(code))))
    return statements


def _list_mutated_names(node: ast.AST) -> Iterator[str]:
    """Yield `x` for each `x[key] = value`, `del x.name`, `x.update(...)` or `x.mul_(...)`.

    Loops and conditions are searched too, but not the bodies of functions.
    """
    match node:
        case ast.FunctionDef() | ast.Lambda():
            return
        case (
            ast.Subscript(ctx=ast.Store() | ast.Del()) | ast.Attribute(ctx=ast.Store() | ast.Del())
        ):
            target: ast.expr = node
        case ast.Expr(ast.Call(ast.Attribute(target, name))) if (
            name in MUTATING_METHODS or name.endswith("_")
        ):
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _list_mutated_names(child)
            return
    while isinstance(target, ast.Subscript | ast.Attribute):
        target = target.value
    if isinstance(target, ast.Name):
        yield target.id
