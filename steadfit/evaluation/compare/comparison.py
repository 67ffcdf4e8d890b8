"""Testing whether two groups of runs differ. The records' fields are `compare --json` keys."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from steadfit.evaluation.compare.pairing import PairedScores, pair_runs
from steadfit.evaluation.compare.statistics import (
    IntervalEstimate,
    compute_mcnemar_p_value,
    compute_permutation_p_value,
    estimate_paired_difference,
    estimate_welch_difference,
)
from steadfit.formats.outcomes import RunPredictions
from steadfit.runtime.errors import SteadfitError
from steadfit.tasks import get_task_type
from steadfit.tasks.metric import Metric

SIGNIFICANCE_LEVEL = 0.05


@dataclass(frozen=True)
class RunGroup:
    """One arm of a comparison. Its scores are means over its runs and the common images."""

    name: str
    runs: int
    held_out: int  # the image count before restricting to the common images
    score: float
    spread: float | None  # the standard deviation across runs
    balanced: float | None


@dataclass(frozen=True)
class PairedTestResult:
    only_a_right: int  # for a continuous metric, the images on which A scores better
    only_b_right: int
    p_value: float


@dataclass(frozen=True)
class ClassScoreChange:
    name: str
    images: int
    score_a: float
    score_b: float
    beyond_chance: bool | None  # significant after Bonferroni correction; None for several runs


@dataclass(frozen=True)
class Comparison:
    task: str
    metric: Metric
    split: str
    images: int
    equal: float  # the fraction of images on which all runs make the same prediction
    a: RunGroup
    b: RunGroup
    params: dict[str, tuple[Any, Any]]
    environment: dict[str, tuple[Any, Any]]
    score: IntervalEstimate  # B - A, paired over images
    balanced: IntervalEstimate | None
    mcnemar: PairedTestResult | None  # for one run in each group
    across_seeds: IntervalEstimate | None  # for several runs in each group
    moved: list[ClassScoreChange]
    different: bool
    verdict: str
    notes: list[str]

    def to_json_dict(self) -> dict[str, Any]:
        """Return the `--json` output, in which each score has the name of the task's metric."""
        task = get_task_type(self.task)
        json_keys = {
            "metric": None,  # omitted, since the other keys name it
            "score": self.metric.name,
            "balanced": task.balanced_metric_name,
            "score_a": f"{task.per_class_metric_name}_a",
            "score_b": f"{task.per_class_metric_name}_b",
        }

        def rename_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
            return {key: value for name, value in fields if (key := json_keys.get(name, name))}

        return asdict(self, dict_factory=rename_fields)


def compare_run_groups(
    names: tuple[str, str], a: Sequence[RunPredictions], b: Sequence[RunPredictions], split: str
) -> Comparison:
    """Compare the runs `a` and `b` on `split`. `auto` is the split that all of them select on."""
    if split == "auto":
        split = "crossval" if all(run.selection_split == "crossval" for run in (*a, *b)) else "val"
    notes: list[str] = []
    for name, runs in zip(names, (a, b), strict=True):
        _validate_split(name, runs, split)
        notes += _iter_group_notes(name, runs, split)
    a, b = _deduplicate_runs(a, split), _deduplicate_runs(b, split)
    miss_cost = b[0].miss_cost or a[0].miss_cost
    paired = pair_runs(a, b, split, miss_cost)
    differences, group_ids, metric = paired.differences, paired.group_ids, paired.metric
    max_score = 1.0 if metric.is_ratio else float(max(paired.scores_a.max(), paired.scores_b.max()))
    change = estimate_paired_difference(differences, group_ids, max_difference=max_score)
    paired_test, across_seeds, is_different = _test_significance(paired, change)

    has_balanced_metric = bool(get_task_type(a[0].task).balanced_metric_name) and not miss_cost

    def estimate_balanced_mean(values: np.ndarray) -> IntervalEstimate | None:
        if not has_balanced_metric:
            return None
        return estimate_paired_difference(values, group_ids, paired.labels)

    def summarize_group(name: str, run: RunPredictions, scores: np.ndarray) -> RunGroup:
        balanced = estimate_balanced_mean(scores.mean(0))
        return RunGroup(
            name=name,
            runs=len(scores),
            held_out=len(run.get_columns(split)["key"]),
            score=float(scores.mean()),
            spread=float(scores.mean(1).std(ddof=1)) if len(scores) > 1 else None,
            balanced=balanced.value if balanced else None,
        )

    return Comparison(
        task=a[0].task,
        metric=metric,
        split=split,
        images=len(differences),
        equal=float(paired.agreement_mask.mean()),
        a=summarize_group(names[0], a[0], paired.scores_a),
        b=summarize_group(names[1], b[0], paired.scores_b),
        params=_diff_settings([run.params for run in a], [run.params for run in b]),
        environment=_diff_settings([run.environment for run in a], [run.environment for run in b]),
        score=change,
        balanced=estimate_balanced_mean(differences),
        mcnemar=paired_test,
        across_seeds=across_seeds,
        moved=_find_class_changes(paired, run_tests=paired_test is not None),
        different=is_different,
        verdict=_format_verdict(names, paired, change, is_different),
        notes=[*notes, *_iter_comparison_notes([*a, *b], paired, split, miss_cost)],
    )


def _validate_split(name: str, runs: Sequence[RunPredictions], split: str) -> None:
    available_splits = [
        candidate
        for candidate in ("crossval", "val", "test")
        if all(run.has_split(candidate) for run in runs)
    ]
    if split in available_splits:
        return
    if not available_splits:
        raise SteadfitError(f"{name} has no {split} split. It held no image out.")
    raise SteadfitError(
        f"{name} has no {split} split. Compare with `--split {available_splits[0]}`."
    )


def _deduplicate_runs(runs: Sequence[RunPredictions], split: str) -> list[RunPredictions]:
    """Drop repeats of a run, which add no evidence and would shrink the standard deviation."""
    by_content = {
        (repr(run.params), run.get_columns(split)["predicted"].tobytes()): run for run in runs
    }
    return list(by_content.values())


def _test_significance(
    paired: PairedScores, change: IntervalEstimate
) -> tuple[PairedTestResult | None, IntervalEstimate | None, bool]:
    """Return the paired test or the interval across seeds, and whether the groups differ."""
    run_counts = len(paired.scores_a), len(paired.scores_b)
    if run_counts == (1, 1):
        gains = paired.differences * paired.metric.sign
        p_value = compute_permutation_p_value(paired.differences, paired.group_ids)
        paired_test = PairedTestResult(int((gains < 0).sum()), int((gains > 0).sum()), p_value)
        return paired_test, None, p_value < SIGNIFICANCE_LEVEL
    if min(run_counts) > 1:
        across_seeds = estimate_welch_difference(paired.scores_a.mean(1), paired.scores_b.mean(1))
        return None, across_seeds, across_seeds.is_significant and change.is_significant
    return None, None, change.is_significant


def _find_class_changes(paired: PairedScores, run_tests: bool) -> list[ClassScoreChange]:
    """Return the classes or tags whose score changed, the clearest change first."""
    corrected_level = SIGNIFICANCE_LEVEL / max(len(paired.per_class), 1)
    changes = []
    for name, (rows, a, b) in paired.per_class.items():
        if a.mean() == b.mean():
            continue
        is_significant = None
        if run_tests:
            p_value = compute_mcnemar_p_value(b - a, paired.group_ids[rows])
            is_significant = p_value < corrected_level
        changes.append(
            ClassScoreChange(name, len(rows), float(a.mean()), float(b.mean()), is_significant)
        )
    return sorted(
        changes, key=lambda change: -abs(change.score_b - change.score_a) * change.images**0.5
    )


def _diff_settings(a: list[dict[str, Any]], b: list[dict[str, Any]]) -> dict[str, tuple[Any, Any]]:
    """Return each key whose values differ between `a` and `b`, which have one dict per run."""

    def collect_values(runs: list[dict[str, Any]], key: str) -> Any:
        by_repr = {repr(run.get(key)): run.get(key) for run in runs}
        return [by_repr[text] for text in sorted(by_repr)] if len(by_repr) > 1 else runs[0].get(key)

    pairs = {key: (collect_values(a, key), collect_values(b, key)) for run in a + b for key in run}
    return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}


def _format_verdict(
    names: tuple[str, str], paired: PairedScores, change: IntervalEstimate, is_different: bool
) -> str:
    if not paired.differences.any():
        return "No difference: both score exactly the same on every image."
    metric = paired.metric
    magnitude = metric.format_difference(abs(change.value)).removeprefix("+")
    magnitude += " points" if metric.is_ratio else f" in {metric.title}"
    if not is_different:
        return f"No clear difference: a gap of {magnitude} is not statistically significant."
    worse, better = names if change.value * metric.sign > 0 else names[::-1]
    return f"{better} is better than {worse}, by {magnitude}, which is statistically significant."


def _iter_group_notes(name: str, runs: Sequence[RunPredictions], split: str) -> Iterator[str]:
    repeat_count = len(runs) - len(_deduplicate_runs(runs, split))
    if repeat_count:
        yield f"{repeat_count} of the runs in {name} repeat another, and are not counted."
    keys = sorted({key for run in runs for key in run.params} - {"seed"})
    varying_keys = [key for key in keys if len({repr(run.params.get(key)) for run in runs}) > 1]
    if varying_keys:
        yield f"The runs in {name} differ in more than the seed: {', '.join(varying_keys)}."


def _iter_comparison_notes(
    runs: list[RunPredictions], paired: PairedScores, split: str, miss_cost: dict[str, float]
) -> Iterator[str]:
    image_count, group_count = len(paired.group_ids), len(np.unique(paired.group_ids))
    if min(len(paired.scores_a), len(paired.scores_b)) == 1:
        yield (
            "A single run says nothing about seed noise: this compares these models, not their "
            "params. For that, run several seeds of each: steadfit compare 'base-*' 'wide-*'."
        )
    if any(len(run.get_columns(split)["key"]) != image_count for run in runs):
        yield (
            f"The data differs between the runs, so this uses the {image_count:,} images that all "
            f"of them held out in {split} under the same label."
        )
    if group_count < image_count:
        yield (
            f"Duplicates and groups count once, which leaves {group_count:,} for tests and "
            "intervals."
        )
    if any(run.miss_cost != miss_cost for run in runs):
        costs = ", ".join(f"{name}: {cost:g}" for name, cost in miss_cost.items())
        yield f"The runs differ in miss_cost. All are scored by {{{costs}}}."
