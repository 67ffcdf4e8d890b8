"""Errors for ambiguous sources, and the `-S` overrides that are suggested to resolve them."""

import re
import shlex
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from steadfit.core.params import DataParams
from steadfit.core.schema import validate_record
from steadfit.runtime.errors import SteadfitError, format_list, summarize_error

# Values of data.* params. `exclude` extends the current patterns; other keys replace the value.
ParamOverrides = dict[str, Any]

_MAX_CHAINED_FIXES = 3  # follow-up errors that one suggested command may resolve
_LABEL_PATTERNS_BY_DESCRIPTION = {
    "the file name before its number": "([^/]+?)[ ._-]*[(]?[0-9][^/]*$",
    "the first word of the file name": "([^/ ._-]+)[ ._-][^/]*$",
    "the last word of the file name": "[ ._-]([^/ ._-]+)[.][^/.]+$",
    "the directory name without its last word": "([^/]+)[ _-][^/ _-]+/[^/]*$",
    "the directory name without its first word": "[^/ _-]+[ _-]([^/]+)/[^/]*$",
}


class SuggestedFix(NamedTuple):
    """One interpretation of an ambiguous source, and the param overrides that select it."""

    description: str
    overrides: ParamOverrides

    def merge_with(self, other: "SuggestedFix") -> "SuggestedFix":
        """Combine two fixes. `exclude` is concatenated; for other keys, `other` has precedence."""
        overrides = self.overrides | other.overrides
        if "exclude" in self.overrides and "exclude" in other.overrides:
            overrides["exclude"] = (*self.overrides["exclude"], *other.overrides["exclude"])
        return SuggestedFix(f"{self.description}; {other.description}", overrides)

    def has_conflict_with(self, other: "SuggestedFix") -> bool:
        """Return whether both fixes set the same key, other than `exclude`."""
        return any(key in other.overrides for key in self.overrides if key != "exclude")


IGNORE_TABLE_SPLITS_FIX = SuggestedFix("ignore the splits in all tables", {"split_column": "none"})
UNASSIGNED_TO_TRAIN_FIX = SuggestedFix(
    "assign images without a split to train", IGNORE_TABLE_SPLITS_FIX.overrides
)
PARENT_DIRECTORY_LABEL_FIX = SuggestedFix(
    "use each image's parent directory as its class", {"label_pattern": "([^/]+)/[^/]*$"}
)
LABEL_PATTERN_FIXES = tuple(
    SuggestedFix(f"use {description} as the label", {"label_pattern": pattern})
    for description, pattern in _LABEL_PATTERNS_BY_DESCRIPTION.items()
)


class AmbiguousSourceError(SteadfitError):
    """The source has several interpretations, and the user must select one with params.

    `suggested_fixes` are unverified candidates: `FixSuggester` tests which of them work.
    """

    def __init__(
        self,
        message: str,
        suggested_fixes: Iterable[SuggestedFix],
        is_first_fix_likely: bool = True,
    ) -> None:
        super().__init__(message)
        self.suggested_fixes = list(suggested_fixes)
        self.likely_fix = (
            self.suggested_fixes[0] if self.suggested_fixes and is_first_fix_likely else None
        )


class ParseSummary(NamedTuple):
    """The result of parsing a source successfully with one set of params."""

    description: str
    fingerprint: int  # equal for parses that yield the same samples and task


class FixSuggester(NamedTuple):
    """Dry-runs the suggested fixes of an error, and formats a command for each one that works."""

    params: DataParams
    parse_source: Callable[[DataParams], ParseSummary]
    command: str  # the prefix of each suggested command

    def format_message(self, error: AmbiguousSourceError) -> str:
        """Return the message of `error`, followed by one command per distinct valid result."""
        suggestions_by_fingerprint: dict[int, str] = {}
        failures = []
        for candidate in self._list_candidate_fixes(error):
            fix, result = self._chain_likely_fixes(candidate)
            heading = _capitalize_first_letter(fix.description)
            if isinstance(result, ParseSummary):
                flags = format_override_flags(self._resolve_overrides(fix))
                suggestion = (
                    f"{heading}. That gives {result.description}:\n    {self.command} {flags}"
                )
                suggestions_by_fingerprint.setdefault(result.fingerprint, suggestion)
            else:
                failures.append(f"{heading}: {result}")
        if suggestions_by_fingerprint:
            return "\n\n".join([str(error), "\n".join(suggestions_by_fingerprint.values())])
        if error.likely_fix and failures:
            return f"{error}\n\n{failures[0]}"
        return str(error)

    def _list_candidate_fixes(self, error: AmbiguousSourceError) -> list[SuggestedFix]:
        """Return the fixes of `error`. If the first leads to another ambiguity, expand it."""
        if not error.suggested_fixes:
            return []
        first_fix, *other_fixes = error.suggested_fixes
        result = self._try_fix(first_fix)
        if not isinstance(result, AmbiguousSourceError) or not result.suggested_fixes:
            return error.suggested_fixes
        compatible_fixes = [
            fix for fix in result.suggested_fixes if not fix.has_conflict_with(first_fix)
        ]
        follow_up_fixes = compatible_fixes or result.suggested_fixes
        return [first_fix.merge_with(fix) for fix in follow_up_fixes] + other_fixes

    def _chain_likely_fixes(
        self, fix: SuggestedFix
    ) -> tuple[SuggestedFix, ParseSummary | SteadfitError]:
        """Try `fix`, and merge into it the likely fix of each ambiguity that it leads to."""
        result = self._try_fix(fix)
        for _ in range(_MAX_CHAINED_FIXES):
            if not isinstance(result, AmbiguousSourceError) or not result.likely_fix:
                break
            fix = fix.merge_with(result.likely_fix)
            result = self._try_fix(fix)
        return fix, result

    def _try_fix(self, fix: SuggestedFix) -> ParseSummary | SteadfitError:
        values = self.params.model_dump() | self._resolve_overrides(fix)
        try:
            return self.parse_source(validate_record(DataParams, values, "data"))
        except SteadfitError as error:
            return error.with_traceback(None)  # the traceback would keep the manifest in memory

    def _resolve_overrides(self, fix: SuggestedFix) -> ParamOverrides:
        """Return the overrides of `fix`, with the current data.exclude patterns prepended."""
        overrides = dict(fix.overrides)
        if "exclude" in overrides:
            overrides["exclude"] = (*self.params.exclude, *overrides["exclude"])
        return overrides


def make_invalid_rows_error(
    row_errors: list[str], suggested_fixes: Iterable[SuggestedFix] = ()
) -> AmbiguousSourceError:
    """Return an error that lists `row_errors`, one message per invalid table row."""
    return AmbiguousSourceError(
        f"Fix these rows:{format_list(row_errors, 100)}", suggested_fixes, is_first_fix_likely=False
    )


def suggest_class_directories(parent: str, common_prefix: str) -> SuggestedFix:
    """Return a fix that takes labels from all directories at the depth of `parent`'s children."""
    depth = parent.removeprefix(common_prefix).count("/")
    pattern = f"^{'[^/]+/' * depth}([^/]+)/"
    return SuggestedFix(
        f"use the directories in {parent or './'} as the classes", {"label_pattern": pattern}
    )


def format_unverified_fixes(error: AmbiguousSourceError, command: str) -> str:
    """Return the message of `error` and a command for each of its fixes, without a dry run."""
    suggestions = (
        f"{fix.description}:\n    {command} {format_override_flags(fix.overrides)}"
        for fix in error.suggested_fixes
    )
    return "\n".join([f"{error}\n", *suggestions])


def format_override_flags(overrides: ParamOverrides) -> str:
    """Format `overrides` as shell-quoted `-S data.KEY=VALUE` options."""
    assignments = (f"data.{key}={_format_hydra_value(value)}" for key, value in overrides.items())
    return " ".join(f"-S {shlex.quote(assignment)}" for assignment in assignments)


def apply_overrides(values: dict[str, Any], assignments: list[str]) -> DataParams:
    """Apply `data.KEY=VALUE` assignments to `values`, as DVC's `-S` does, and validate them."""
    if assignments:
        from hydra.core.override_parser.overrides_parser import OverridesParser  # a slow import
        from hydra.errors import HydraException

        try:
            overrides = OverridesParser.create().parse_overrides(assignments)
        except HydraException as error:
            raise SteadfitError(f"-S takes data.KEY=VALUE: {summarize_error(error)}") from error
        values = values | {
            override.key_or_group.removeprefix("data."): override.value() for override in overrides
        }
    return validate_record(DataParams, values, "the options")


def _capitalize_first_letter(text: str) -> str:
    return text[0].upper() + text[1:]


def _format_hydra_value(value: str | tuple[str, ...]) -> str:
    """Format `value` in Hydra's override grammar, which `-S` parses."""
    if isinstance(value, tuple):  # every list param also accepts a single value
        items = ",".join(map(_format_hydra_value, value))
        return items if len(value) == 1 else f"[{items}]"
    is_word = re.fullmatch(r"[A-Za-z_][\w./-]*|[1-9]\d*", value, re.ASCII)
    if is_word and value.lower() not in ("true", "false", "null", "nan", "inf"):
        return value
    # Hydra treats backslashes as escape characters only before a quote.
    escaped = re.sub(r'(\\+)(?="|$)', r"\1\1", value)
    return '"' + escaped.replace('"', '\\"') + '"'
