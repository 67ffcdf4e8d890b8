"""Parse the text of a label cell as a list, a number, a boolean, or an "unlabeled" marker."""

import ast
import json
import re
import shlex
import warnings
from functools import lru_cache
from typing import Any

from steadfit.data.split_names import is_generic_name

UNLABELED_MARKER = "unlabelled"  # the cell that an export's reader writes for a missing annotation
TaxonomyPath = tuple[str, ...]  # a single name, or the names from a taxonomy's root to a leaf

_UNLABELED_PATTERN = re.compile(
    r"(un|no|non|not|notyet|without|to|tobe|needs?|missing)"
    r"(lab[el]{1,4}|sort|annotat(e|ion)?|classif[iy]|categori[sz]e?)(s|e?d|ing)?(yet)?"
    r"|untagged|unassigned|todo"
)
_BOOLEANS = {
    **dict.fromkeys(("1", "1.", "1.0", "1,0", "true", "yes", "x"), True),
    **dict.fromkeys(("0", "0.", "0.0", "0,0", "-1", "-1.0", "false", "no", ""), False),
}
_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?", re.ASCII | re.IGNORECASE)
_THOUSANDS_PATTERN = re.compile(
    r"[+-]?[1-9]\d{0,2}(?P<separator>[.,'\s])\d{3}"
    r"(?P<tail>((?P=separator)\d{3})*((?!(?P=separator))[.,]\d+)?)"
)
_LITERAL_PATTERN = re.compile(
    r"""
    \[.*\]$ | \{.*\}$ | \(.*,.*\)$  # in brackets
    | \w*[\[({]+\s*["'] | \w+\(\[   # truncated, or a call such as c("oak") or tensor([0, 1])
    | ["'].*["']\s*,\s*["']         # a list without its brackets
    """,
    re.DOTALL | re.VERBOSE,
)
_UNQUOTED_LIST_PATTERN = re.compile(r"""[\[{]([^\[\]{}:"']*)[\]}]""")
_NUMPY_STRING_LIST_PATTERN = re.compile(r"""\[(('[^']*'|"[^"]*")\s+)+('[^']*'|"[^"]*")\]""")
# The keys under which Label Studio and similar tools store an image-level annotation.
_ANNOTATION_KEYS = {"choices", "taxonomy", "number", "rating", "text", "label", "labels", "tags"}


@lru_cache(4096)
def is_unlabeled_marker(name: str) -> bool:
    """Return whether `name` means "no label", like `unlabeled`, `No Label` or `_unsorted`."""
    words = re.findall(r"[^\W\d_]+", name.lower())
    while (
        len(words) > 1 and is_generic_name(words[-1]) and not words[-1].startswith(("lab", "annot"))
    ):
        words.pop()
    return bool(_UNLABELED_PATTERN.fullmatch("".join(words)))


def parse_boolean(cell: str) -> bool | None:
    """Parse a cell of an indicator column. Return None if it is not a boolean."""
    return _BOOLEANS.get(cell.lower())


def parse_number(cell: str) -> float | None:
    """Parse a number with a decimal point or comma, and unambiguous thousands separators."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    match = _THOUSANDS_PATTERN.fullmatch(cell)
    if match and (match["tail"] or match["separator"] not in ".,"):
        cell = cell.replace(match["separator"], "")
    return float(cell.replace(",", ".")) if _NUMBER_PATTERN.fullmatch(cell) else None


def has_literal_syntax(cell: str) -> bool:
    """Return whether `cell` has the brackets or quotes of a list or object literal."""
    return bool(_LITERAL_PATTERN.match(cell))


def parse_literal(cell: str) -> Any:
    """Parse a list or object in JSON, Python or NumPy syntax. Return None for other text."""
    if not cell.startswith(("[", "{", "(", "set(")):
        return None
    if _NUMPY_STRING_LIST_PATTERN.fullmatch(cell):  # Python would concatenate adjacent strings
        return shlex.split(cell[1:-1])
    for parse in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                value = parse(cell)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            continue
        return value if isinstance(value, list | tuple | set | dict) else None
    return _parse_unquoted_list(cell)


def _parse_unquoted_list(cell: str) -> list[str] | None:
    """Parse a list such as `[oak, elm]` or `[0 1]`."""
    match = _UNQUOTED_LIST_PATTERN.fullmatch(cell)
    if not match:
        return None
    words = match[1].split()
    if "," not in cell and None not in map(parse_number, words):
        return words
    return match[1].split(",")


def parse_label_items(cell: str) -> list[TaxonomyPath]:
    """Return the labels in `cell`. A cell that is not a list of labels is a single item."""
    value = parse_literal(cell)
    items = None if value is None else _extract_items(value)
    # Several items with a fractional number among them are scores or a bounding box.
    if items is None or (len(items) > 1 and any(map(_is_fractional_number, items))):
        return [(cell,)]
    return items


def _extract_items(value: Any) -> list[TaxonomyPath] | None:
    """Return the labels in a parsed literal, or None if it is not a flat collection of labels."""
    if isinstance(value, dict):
        return _extract_annotation_items(value)
    if not isinstance(value, list | tuple | set):
        text = "" if value is None else str(value).strip()
        return [(text,)] if text else []
    items = []
    for element in sorted(value, key=str) if isinstance(value, set) else value:
        element_items = None if isinstance(element, list | tuple) else _extract_items(element)
        if element_items is None:
            return None
        items += element_items
    return items


def _extract_annotation_items(annotation: dict[Any, Any]) -> list[TaxonomyPath] | None:
    """Return the labels of a one-key object. More keys imply a bounding box, a score or similar."""
    if len(annotation) != 1 or not _ANNOTATION_KEYS.issuperset(annotation):
        return None
    [(key, value)] = annotation.items()
    if key == "taxonomy" and isinstance(value, list):
        is_path_list = all(path and isinstance(path, list) for path in value)
        return [tuple(map(str, path)) for path in value] if is_path_list else None
    return _extract_items(value)


def _is_fractional_number(item: TaxonomyPath) -> bool:
    return bool((parse_number(item[-1]) or 0) % 1)
