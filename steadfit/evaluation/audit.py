"""The dataset audit: duplicates, leaks between splits, and likely label errors."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import chain
from typing import Annotated, Any

import numpy as np

from steadfit.data.duplicates.near import (
    MIN_NEAR_DUPLICATE_SIMILARITY,
    PEAK_DIFFERENCE_THRESHOLDS,
    find_near_duplicate_clusters,
)
from steadfit.data.duplicates.similarity import compute_thumbnails, find_similar_pairs
from steadfit.evaluation.results import EvaluationResults, SampleRef, SplitResult
from steadfit.formats.dataset import Split, concatenate_rows
from steadfit.formats.features import NearDuplicate
from steadfit.runtime.errors import format_sample
from steadfit.runtime.migrations import stored_as
from steadfit.tasks.base import PredictionArrays

AUDIT_COLUMNS = ("id", "split", "issue", "other", "score", "label")
CONFLICT_COLUMNS = ("id", "split", "label", "other", "other_split", "other_label")
# Stricter than for splitting, where a false positive costs nothing. Here it costs the user's time.
MIN_REPORTED_SIMILARITY = 0.995
_CHUNKS_PER_SPLIT = 4  # for the thread pool that computes thumbnails


@dataclass(frozen=True)
class DuplicatePair:
    """An image and its exact or near duplicate."""

    image: SampleRef
    other: SampleRef  # in the same split, or an earlier one
    is_exact: Annotated[bool, stored_as("exact")]
    similarity: float
    has_label_conflict: Annotated[bool, stored_as("labels_differ")]

    @property
    def is_cross_split(self) -> bool:
        return self.image.split != self.other.split


@dataclass(frozen=True)
class LabelIssue:
    """A label that the model disputes, for a person to check."""

    image: SampleRef
    suggested_label: Annotated[str, stored_as("suggested")]
    score: float  # how strongly the model disagrees with the label


@dataclass(frozen=True)
class AuditFindings:
    """The content of reports/findings.json. Pairs and issues are sorted by descending score."""

    duplicate_pairs: Annotated[list[DuplicatePair], stored_as("twins")]
    label_issues: Annotated[list[LabelIssue], stored_as("suspects")]
    has_checked_labels: Annotated[bool, stored_as("labels_judged")]
    # The classes or tags that the model misses too often for it to check their labels.
    unchecked_classes: Annotated[list[str], stored_as("unjudged")]

    def find_leaked_rows(self, split: str) -> list[int]:
        """Return the rows of `split` that have a duplicate in an earlier split."""
        leaked_images = (pair.image for pair in self.duplicate_pairs if pair.is_cross_split)
        return sorted({image.row for image in leaked_images if image.split == split})

    def get_leak_free_primary_result(self, results: EvaluationResults) -> SplitResult:
        """Return the primary result without its leaked images, unless all of them are leaked.

        crossval has no leaks, since duplicates are in one fold.
        """
        leaked_rows = self.find_leaked_rows(results.primary_split)
        if not leaked_rows or len(leaked_rows) == len(results.primary_result.index):
            return results.primary_result
        return results.primary_result.drop_rows(leaked_rows)

    @property
    def warning(self) -> str | None:
        """Why some or all labels were not checked."""
        if not self.has_checked_labels:
            return (
                "The model is too weak to check labels: its held-out score is less than halfway "
                "from chance to perfect."
            )
        if self.unchecked_classes:
            return (
                f"The model often misses {format_sample(self.unchecked_classes)}. Its frequent "
                "errors on those are not listed as label issues."
            )
        return None

    def compute_metrics(self, results: EvaluationResults) -> dict[str, float]:
        """Return the content of metrics/audit.json."""
        pairs = self.duplicate_pairs
        exact_duplicates = {pair.image for pair in pairs if pair.is_exact}
        metrics: dict[str, float] = {
            "duplicates": len(exact_duplicates),
            "near_duplicates": len({pair.image for pair in pairs} - exact_duplicates),
            "label_conflicts": len({pair.image for pair in pairs if pair.has_label_conflict}),
            "labels_to_check": len(self.label_issues),
        }
        test = results.split_results.get("test")
        if test is None:
            return metrics
        leaked_rows = self.find_leaked_rows("test")
        name = f"test_{results.task.metric.name}"
        metrics |= {"leaked_test_images": len(leaked_rows), name: test.mean_score}
        if len(leaked_rows) < len(test.index):
            metrics[f"{name}_without_leaks"] = test.drop_rows(leaked_rows).mean_score
        return metrics

    def build_audit_rows(self, results: EvaluationResults) -> list[tuple[Any, ...]]:
        """Return a row of AUDIT_COLUMNS for each finding, by descending score."""
        rows = []
        for pair in self.duplicate_pairs:
            image_id, split, label = _describe_sample(results, pair.image)
            issue_type = "duplicate" if pair.is_exact else "near_duplicate"
            other_id = results.ids[pair.other.split][pair.other.row]
            rows.append((image_id, split, issue_type, other_id, pair.similarity, label))
        for issue in self.label_issues:
            image_id, split, label = _describe_sample(results, issue.image)
            rows.append((image_id, split, "label", issue.suggested_label, issue.score, label))
        return sorted(rows, key=lambda row: -row[AUDIT_COLUMNS.index("score")])

    def iter_conflict_rows(self, results: EvaluationResults) -> Iterator[tuple[str, ...]]:
        """Yield a row of CONFLICT_COLUMNS for each pair of duplicates whose labels differ."""
        for pair in self.duplicate_pairs:
            if pair.has_label_conflict:
                yield _describe_sample(results, pair.image) + _describe_sample(results, pair.other)


def _describe_sample(results: EvaluationResults, sample: SampleRef) -> tuple[str, str, str]:
    """Return the id, split and label of `sample`."""
    target = results.split_data[sample.split].labels[sample.row]
    label = results.task.postprocessor.format_target(target)
    return results.ids[sample.split][sample.row], sample.split, label


def run_audit(
    results: EvaluationResults, transformed_duplicates: list[NearDuplicate]
) -> AuditFindings:
    """Find duplicates and label issues. `transformed_duplicates` are those that embed found."""
    pairs = find_duplicate_pairs(list(results.split_data.values()), transformed_duplicates)
    if not can_audit_labels(results):
        return AuditFindings(pairs, [], has_checked_labels=False, unchecked_classes=[])
    issues, unchecked = find_label_issues(results)
    return AuditFindings(pairs, issues, has_checked_labels=True, unchecked_classes=unchecked)


def find_duplicate_pairs(
    splits: list[Split], transformed_duplicates: list[NearDuplicate]
) -> list[DuplicatePair]:
    """Pair each image with its closest duplicate, preferring one in an earlier split.

    `splits` are in order, train first. The indices in `transformed_duplicates` run through all.
    """
    index = concatenate_rows([split.index for split in splits])
    samples = [SampleRef(split.name, row) for split in splits for row in range(len(split))]
    split_ranks = np.repeat(np.arange(len(splits)), [len(split) for split in splits])
    _, distinct_rows, inverse = np.unique(index.keys, return_index=True, return_inverse=True)
    first_occurrences = distinct_rows[inverse]  # for each image, the first with equal content

    def is_cross_split(pair: NearDuplicate) -> bool:
        return bool(split_ranks[pair.image_index] != split_ranks[pair.earlier_index])

    candidates = _match_thumbnails(splits, np.sort(distinct_rows), split_ranks, index.strata)
    candidates += transformed_duplicates
    candidates.sort(key=lambda pair: (is_cross_split(pair), pair.similarity))
    best_pairs = {pair.image_index: pair for pair in candidates}  # the last of each wins

    pairs = list(best_pairs.values())
    for row in np.flatnonzero(first_occurrences != np.arange(len(index))).tolist():
        pairs.append(NearDuplicate(row, int(first_occurrences[row]), 1.0))
        original_pair = best_pairs.get(first_occurrences[row])
        if original_pair and is_cross_split(original_pair):  # so its exact duplicate leaks too
            pairs.append(original_pair._replace(image_index=row))

    pairs.sort(key=lambda pair: (-pair.similarity, pair.image_index, pair.earlier_index))
    return [
        DuplicatePair(
            image=samples[row],
            other=samples[other_row],
            is_exact=bool(index.keys[row] == index.keys[other_row]),
            similarity=similarity,
            has_label_conflict=not np.array_equal(index.labels[row], index.labels[other_row]),
        )
        for row, other_row, similarity in pairs
    ]


def _match_thumbnails(
    splits: list[Split], rows: np.ndarray, split_ranks: np.ndarray, strata: np.ndarray
) -> list[NearDuplicate]:
    """Find the near duplicates among `rows` by comparing their thumbnails."""
    chunks = [
        chunk for split in splits for chunk in np.array_split(split.images, _CHUNKS_PER_SPLIT)
    ]
    with ThreadPoolExecutor() as pool:
        thumbnail_chunks = pool.map(lambda chunk: list(compute_thumbnails(chunk)), chunks)
    thumbnails = list(chain.from_iterable(thumbnail_chunks))
    pairs = find_similar_pairs(
        [thumbnails[row] for row in rows], MIN_NEAR_DUPLICATE_SIMILARITY, split_ranks[rows]
    )
    cluster_ids = np.arange(len(rows))
    for cluster in find_near_duplicate_clusters(pairs, strata[rows].tolist()):
        cluster_ids[list(cluster)] = cluster[0]
    in_one_cluster = cluster_ids[pairs.higher_index] == cluster_ids[pairs.lower_index]
    is_duplicate = in_one_cluster | (pairs.peak_difference <= PEAK_DIFFERENCE_THRESHOLDS[-1])
    pairs = pairs.select_rows(is_duplicate & (pairs.similarity >= MIN_REPORTED_SIMILARITY))
    similarities = pairs.similarity.clip(max=1).round(4)
    columns = rows[pairs.higher_index], rows[pairs.lower_index], similarities
    return list(map(NearDuplicate, *(column.tolist() for column in columns)))


def can_audit_labels(results: EvaluationResults) -> bool:
    """Return whether the model's held-out score is high enough to detect label errors."""
    if results.out_of_fold:
        result = SplitResult.concatenate(list(results.out_of_fold.values()))
    elif results.held_out:
        result = next(iter(results.held_out.values()))
    else:
        return False
    # miss_cost moves the decision threshold, and says nothing about the model's quality.
    return replace(result, task=result.task.remove_costs()).scores.can_detect_label_issues


def find_label_issues(results: EvaluationResults) -> tuple[list[LabelIssue], list[str]]:
    """Return the labels to check, and the classes or tags that the model cannot check."""
    # Prefer out-of-fold predictions, which come from a head that never saw the image's label.
    by_split = results.split_results | results.out_of_fold
    columns = [vars(result.prediction_arrays) for result in by_split.values()]
    predictions = PredictionArrays(
        **{name: np.concatenate([arrays[name] for arrays in columns]) for name in columns[0]}
    )
    samples = [
        SampleRef(split, row)
        for split, result in by_split.items()
        for row in range(len(result.index))
    ]
    is_issue, unchecked_classes = by_split["train"].task.detect_label_issues(predictions)

    # val or test may be harder than train, whose many images would hide their frequent errors.
    for split in sorted(by_split.keys() - {"train", *results.out_of_fold}):
        split_mask = by_split[split].task.detect_label_issues(by_split[split].prediction_arrays)
        is_issue[[sample.split == split for sample in samples]] &= split_mask.is_issue
        unchecked_classes += split_mask.unchecked_classes
    postprocessor = results.task.postprocessor
    issues = [
        LabelIssue(
            image=samples[row],
            suggested_label=postprocessor.format_target(predictions.most_probable[row]),
            score=float(f"{predictions.label_error_score[row]:.7g}"),
        )
        for row in np.flatnonzero(is_issue)
    ]
    issues.sort(key=lambda issue: -issue.score)
    return issues, list(dict.fromkeys(unchecked_classes))
