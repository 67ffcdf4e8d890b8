"""Parsing of user-edited YAML files into validated, immutable records."""

import difflib
import json
from collections import defaultdict
from collections.abc import Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from steadfit.runtime.errors import SteadfitError, format_list


class Record(BaseModel):
    """The base class of YAML schemas: frozen, and rejecting unknown keys, NaN and infinity."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        protected_namespaces=(),
    )

    def validate_unused_params(self, unused_params: dict[str, str], prefix: str = "") -> None:
        """Raise if a key in `unused_params` differs from its default.

        `unused_params` maps each dotted key to the reason that it has no effect. Messages show
        `prefix` before the key.
        """
        defaults, messages = type(self)(), []
        for key, reason in unused_params.items():
            get_value = attrgetter(key)
            if get_value(self) != get_value(defaults):
                default = _format_yaml_value(get_value(defaults))
                messages.append(
                    f"{prefix}{key} does nothing, as {reason}. Set it back to {default}."
                )
        if len(messages) > 1:
            raise SteadfitError(f"Fix these:{format_list(messages)}")
        if messages:
            raise SteadfitError(messages[0])


def read_yaml(path: Path) -> dict[str, Any]:
    """Parse a mapping as YAML 1.2, like DVC: `1e-05` is a number, and a duplicate key an error."""
    try:
        values = YAML(typ="safe", pure=True).load(path.read_bytes())
    except FileNotFoundError as error:
        raise SteadfitError(f"{path} does not exist in {Path.cwd()}.") from error
    except YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or "it is not UTF-8 text"
        raise SteadfitError(f"{path}{location} is not valid YAML: {problem}.") from error
    if not isinstance(values, dict):
        raise SteadfitError(f"{path} must contain a mapping of `key: value` lines.")
    return values


def validate_record[R: Record](
    schema: type[R], values: dict[str, Any], source_path: Path | str
) -> R:
    """Validate `values` against `schema`. The error names `source_path` and every invalid key."""
    try:
        return schema.model_validate(values)
    except ValidationError as validation_error:
        # pydantic reports one error per member of a union. Join those into one line per key.
        problems_by_subject: dict[str, list[str]] = defaultdict(list)
        for error in validation_error.errors():
            subject, problem = _describe_error(schema, error)
            if problem not in problems_by_subject[subject]:
                problems_by_subject[subject].append(problem)
        lines = [
            f"{subject}: {', or '.join(problems)}"
            for subject, problems in problems_by_subject.items()
        ]
        raise SteadfitError(f"Fix {source_path}:{format_list(lines)}") from None


def to_yaml_value(value: Any) -> Any:
    """Convert a tuple to a list, or to its only element if that is a string."""
    if not isinstance(value, tuple):
        return value
    if len(value) == 1 and isinstance(value[0], str):
        return value[0]
    return list(value)


def flatten_dict(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested `values` to the dotted keys that `dvc exp run -S` accepts."""
    flat_values: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, dict):
            flat_values |= flatten_dict(value, f"{prefix}{key}.")
        else:
            flat_values[f"{prefix}{key}"] = value
    return flat_values


def _format_yaml_value(value: Any) -> str:
    if value is None:
        return "none"
    return json.dumps(to_yaml_value(value)).strip('"')


def _describe_error(schema: type[Record], error: Mapping[str, Any]) -> tuple[str, str]:
    """Return the subject (the key and any value) of a pydantic `error`, and its problem."""
    key, section = _resolve_error_location(schema, error["loc"])
    if error["type"] == "missing":
        return key, "missing"
    if error["type"] == "extra_forbidden":
        close_matches = difflib.get_close_matches(str(error["loc"][-1]), section.model_fields, n=1)
        if close_matches:
            return key, f"unknown key; did you mean {close_matches[0]}?"
        return key, "unknown key"
    message = error["msg"].removeprefix("Input ").removeprefix("Value error, ")
    return f"{key} = {error['input']!r}", message.partition(", unable to")[0]


def _resolve_error_location(
    schema: type[Record], location: tuple[int | str, ...]
) -> tuple[str, type[Record]]:
    """Return the dotted key for a pydantic error `location`, and the schema of its section."""
    name = str(location[0])
    field_type = schema.model_fields[name].annotation if name in schema.model_fields else None
    if len(location) > 1 and isinstance(field_type, type) and issubclass(field_type, Record):
        nested_key, section = _resolve_error_location(field_type, location[1:])
        return f"{name}.{nested_key}", section
    return name, schema
