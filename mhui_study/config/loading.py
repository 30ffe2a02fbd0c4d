"""Read and validate parameters, from a file with overrides or from a manifest."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from mhui_study.config.attack_parameters import AttackParameters
from mhui_study.config.grid import Exclusion
from mhui_study.config.parameters import Parameters
from mhui_study.config.plugins import import_plugins
from mhui_study.config.project import find_project_directory
from mhui_study.config.values import STORED_CONTEXT, Plugins, suggest_choice

# The schema of each experiment, by its `kind`.
PARAMETER_TYPES: dict[str, type[Parameters]] = {"sweep": Parameters, "attacks": AttackParameters}

EPSILON_KEYS = {"paper_epsilons", "pixel_epsilons"}
PATH_KEYS = {"datasets", "ood_datasets", "plugins"}
MAX_REPORTED_PROBLEMS = 20


def read_values(path: Path) -> dict[str, Any]:
    """Return the unvalidated keys of the YAML file `path`; `name` defaults to the file's stem."""
    values = _parse_yaml(path.read_bytes(), str(path))
    if not isinstance(values, dict):
        raise ValueError(f"{path} must contain lines of the form 'key: value'")
    return {"name": path.stem} | values


def read_parameters(path: Path, overrides: Mapping[str, Any] | None = None) -> Parameters:
    """Return the parameters in the YAML file `path`; see `parse_parameters` for `overrides`."""
    return parse_parameters(read_values(path), overrides or {})


def parse_parameters(values: Mapping[str, Any], overrides: Mapping[str, Any]) -> Parameters:
    """Apply `overrides` to `values`, import the plugins, and validate the result.

    An override's key may be dotted, to replace one entry of a mapping, and a string value is
    parsed as YAML. The `ValueError` for invalid parameters lists every problem.
    """
    if EPSILON_KEYS & set(overrides):
        values = {key: value for key, value in values.items() if key not in EPSILON_KEYS}
    for key, value in overrides.items():
        parsed_value = _parse_yaml(value, key) if _is_yaml(key, value) else value
        values = _replace_entry(values, key, parsed_value)
    parameter_type = _get_parameter_type(values)
    with suppress(ValidationError):  # Validation of the whole schema reports it.
        plugins = TypeAdapter(Plugins).validate_python(values.get("plugins"))
        import_plugins(plugins, find_project_directory())
    try:
        parameters = parameter_type.model_validate(values)
        problems = list(parameters.find_conflicts())
    except ValidationError as error:
        problems = [_format_problem(problem, parameter_type) for problem in error.errors()]
    if problems:
        problems = list(dict.fromkeys(problems))[:MAX_REPORTED_PROBLEMS]
        raise ValueError("\n  ".join(["invalid parameters:", *problems]))
    return parameters


def parse_stored_parameters(values: Mapping[str, Any]) -> Parameters:
    """Return the parameters `values` of a manifest, without importing their plugins."""
    return _get_parameter_type(values).model_validate(values, context=STORED_CONTEXT)


def _get_parameter_type(values: Mapping[str, Any]) -> type[Parameters]:
    if (kind := str(values.get("kind", "sweep"))) not in PARAMETER_TYPES:
        raise ValueError(f"kind: {kind!r} is unknown; {suggest_choice(kind, PARAMETER_TYPES)}")
    return PARAMETER_TYPES[kind]


def _is_yaml(key: str, value: object) -> bool:
    """YAML would truncate the path `set #2`, and convert the name `007` to a number."""
    if not isinstance(value, str) or key == "name":
        return False
    return key.partition(".")[0] not in PATH_KEYS or value.lstrip().startswith(tuple("[{'\""))


def _replace_entry(mapping: Any, dotted_key: str, value: Any) -> dict[str, Any]:
    mapping = mapping if isinstance(mapping, Mapping) else {}
    key, _, subkey = dotted_key.partition(".")
    return {**mapping, key: _replace_entry(mapping.get(key), subkey, value) if subkey else value}


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return YAML(typ="safe", pure=True).load(text)
    except (YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{origin}, line {mark.line + 1}" if mark else origin
        raise ValueError(f"{location}: {getattr(error, 'problem', error)}") from None


def _format_problem(problem: ErrorDetails, parameter_type: type[Parameters]) -> str:
    keys = [str(key) for key in problem["loc"] if not isinstance(key, int) and key != "[key]"]
    if problem["type"] == "extra_forbidden":
        known_keys = (Exclusion if len(keys) > 1 else parameter_type).model_fields
        reason = f"unknown key; {suggest_choice(keys[-1], known_keys)}"
    elif problem["type"] == "value_error":
        reason = problem["msg"].removeprefix("Value error, ")
    else:
        reason = f"{problem['msg']}, not {problem['input']!r}"
    return f"{'.'.join(keys) or 'the file'}: {reason}"
