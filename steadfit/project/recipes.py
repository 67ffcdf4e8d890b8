"""Recipes, which are named sets of training params, and comment-preserving edits of params.yaml."""

import io
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml import YAML

from steadfit.core.io import write_bytes
from steadfit.core.params import Params, TrainParams
from steadfit.core.schema import read_yaml, validate_record
from steadfit.runtime.errors import SteadfitError

PARAMS_SECTIONS = ("data", "normalize", "augment")
_HARDWARE_KEYS = {"device", "precision", "threads", "nproc", "cuda_graph", "portable"}
_RECIPE_KEYS = (TrainParams.model_fields.keys() - _HARDWARE_KEYS - {"seed"}) | {"normalize"}


class ParamChange(NamedTuple):
    key: str  # dotted, such as augment.flip
    old_value: Any
    new_value: Any


class YamlDocument:
    """A YAML file that keeps its comments while its `values` are edited."""

    def __init__(self, path: Path) -> None:
        self._yaml = YAML()
        self._yaml.width = 200
        self._yaml.default_flow_style = None  # short lists stay on one line
        self._yaml.representer.add_representer(
            type(None), lambda dumper, _: dumper.represent_scalar("tag:yaml.org,2002:null", "null")
        )
        self.values = self._yaml.load(path.read_text(encoding="utf-8-sig"))

    def to_bytes(self) -> bytes:
        buffer = io.StringIO()
        self._yaml.dump(self.values, buffer)
        return buffer.getvalue().encode()


def list_recipes(directory: Path) -> dict[str, str]:
    """Return each recipe's description, which is the comment on its first line, by name."""
    descriptions = {}
    for path in sorted(directory.glob("*.yaml")):
        first_line = path.read_text(encoding="utf-8").partition("\n")[0]
        descriptions[path.stem] = first_line.lstrip("# ")
    return descriptions


def read_recipe(directory: Path, name: str) -> dict[str, Any]:
    """Return a value for every key that a recipe can set, with defaults for those it omits."""
    recipe_names = list_recipes(directory)
    if name not in recipe_names:
        raise SteadfitError(f"Unknown recipe '{name}'. Choose from: {', '.join(recipe_names)}.")
    path = directory / f"{name}.yaml"
    values = read_yaml(path)
    recipe = validate_record(Params, values, path)
    invalid_keys = sorted(values.keys() - _RECIPE_KEYS)
    if invalid_keys:
        raise SteadfitError(
            f"A recipe cannot set {', '.join(invalid_keys)}. Remove that from {path}."
        )
    return to_params_yaml_values(recipe.model_dump(mode="json", include=_RECIPE_KEYS))


def to_params_yaml_values(values: dict[str, Any]) -> dict[str, Any]:
    """Spell `values` as params.yaml does: "none" for None, and 0 for 0.0."""
    yaml_values = dict(values)
    for key, value in values.items():
        if key in PARAMS_SECTIONS:
            yaml_values[key] = to_params_yaml_values(value)
        elif value is None:
            yaml_values[key] = "none"
        elif isinstance(value, float) and value.is_integer():
            yaml_values[key] = int(value)
    return yaml_values


def edit_params(path: Path, values: dict[str, Any]) -> list[ParamChange]:
    """Write `values` into the params file at `path`, and return the changes."""
    old_values = read_yaml(path)
    document = YamlDocument(path)

    changes = []
    for key, value in values.items():
        if key in PARAMS_SECTIONS and isinstance(old_values.get(key), dict):
            changes += _update_section(document.values[key], old_values[key], value, f"{key}.")
        else:
            changes += _update_section(document.values, old_values, {key: value}, "")

    write_bytes(path, document.to_bytes())
    return changes


def _update_section(
    section: Any, old_values: dict[str, Any], new_values: dict[str, Any], key_prefix: str
) -> list[ParamChange]:
    """Assign only the values that differ, so that equal ones keep their formatting."""
    changes = []
    for key, value in new_values.items():
        if key not in old_values or old_values[key] != value:
            changes.append(ParamChange(key_prefix + key, old_values.get(key), value))
            section[key] = value
    return changes
