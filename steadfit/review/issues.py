"""Issues for the Check tab: label errors, conflicts, leaks and superseded annotations."""

import csv
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from steadfit.review.image_set import ImageSet
from steadfit.review.probe import ProbeSnapshot
from steadfit.runtime.spreadsheets import unescape_formula


class ReviewIssue(NamedTuple):
    """An issue with one image, or with a duplicate pair for a conflict or a leak."""

    kind: Literal["superseded", "conflict", "label", "leak"]
    rows: tuple[int, ...]


class AuditIssues(NamedTuple):
    """The issues that the last run of the audit stage reported."""

    label_issues: dict[int, tuple[str, float]]  # row -> (audited label, label error score)
    duplicate_pairs: list[tuple[int, int]]

    @classmethod
    def load(cls, path: Path, image_set: ImageSet) -> "AuditIssues":
        """Read the audit CSV at `path`, if it exists. Skip images that `image_set` lacks."""
        issues = cls({}, [])
        if not path.exists():
            return issues
        row_by_id = {entry.sample.id: row for row, entry in enumerate(image_set.entries)}
        with path.open(encoding="utf-8", newline="") as file:
            for record in csv.DictReader(file):
                row = row_by_id.get(unescape_formula(record["id"]))
                other_row = row_by_id.get(unescape_formula(record["other"]))
                if row is not None and record["issue"] == "label":
                    label = unescape_formula(record.get("label", ""))
                    issues.label_issues[row] = label, float(record["score"])
                elif row is not None and other_row is not None:
                    issues.duplicate_pairs.append((row, other_row))
        return issues


def find_review_issues(
    image_set: ImageSet, probe: ProbeSnapshot | None, audit_issues: AuditIssues
) -> list[ReviewIssue]:
    """Return the open issues: superseded annotations, conflicts, label errors, then leaks."""
    label_states = image_set.label_states
    superseded_issues = [
        ReviewIssue("superseded", (row,))
        for row, state in enumerate(label_states)
        if state.superseded_annotation
    ]
    duplicate_issues = list(_find_duplicate_issues(image_set, probe, audit_issues))
    conflicts = [issue for issue in duplicate_issues if issue.kind == "conflict"]
    leaks = [issue for issue in duplicate_issues if issue.kind == "leak"]

    # An audit score applies only while the image still has the audited label.
    error_scores = {
        row: score
        for row, (label, score) in audit_issues.label_issues.items()
        if set(label.split(";")) - {""} == set(label_states[row].label or ())
    }
    error_scores |= probe.label_error_scores if probe else {}
    reported_rows = {row for issue in superseded_issues + conflicts for row in issue.rows}
    error_rows = [
        row
        for row in error_scores
        if label_states[row].is_labeled
        and not (label_states[row].is_checked or row in reported_rows)
    ]
    error_rows.sort(key=lambda row: -error_scores[row])
    label_issues = [ReviewIssue("label", (row,)) for row in error_rows]
    return superseded_issues + conflicts + label_issues + leaks


def _find_duplicate_issues(
    image_set: ImageSet, probe: ProbeSnapshot | None, audit_issues: AuditIssues
) -> Iterator[ReviewIssue]:
    """Yield the unchecked duplicate pairs that have different labels, or leak across splits."""
    exact_pairs = [(row, rows[0]) for rows in image_set.rows_by_hash.values() for row in rows[1:]]
    unique_pairs = {frozenset(pair): pair for pair in (*exact_pairs, *audit_issues.duplicate_pairs)}
    split_by_row = probe.split_by_row if probe else {}
    for pair in unique_pairs.values():
        first, second = (image_set.label_states[row] for row in pair)
        if not (first.is_labeled and second.is_labeled) or (first.is_checked and second.is_checked):
            continue
        splits = [split_by_row.get(row) for row in pair]
        if first.label != second.label:
            yield ReviewIssue("conflict", pair)
        elif _is_leak(image_set, pair, splits):
            yield ReviewIssue("leak", pair)


def _is_leak(image_set: ImageSet, pair: tuple[int, int], splits: list[str | None]) -> bool:
    """Return whether `pair` spans two `splits`, one of which is test or the source's val.

    Duplicates in train and a generated val split are in the same fold, so they do not leak.
    """
    if None in splits or splits[0] == splits[1]:
        return False
    return "test" in splits or any(image_set.entries[row].sample.split == "val" for row in pair)
