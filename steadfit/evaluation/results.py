"""A model's predictions and scores on the prepared splits, derived from its logits."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from steadfit.formats.arrays import load_arrays, save_arrays
from steadfit.formats.dataset import (
    SPLITS,
    DatasetInfo,
    ReviewMetadata,
    SampleIndex,
    Split,
    concatenate_rows,
    load_image_ids,
    select_rows,
)
from steadfit.formats.features import load_splits
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.postprocess import Calibration, Prediction
from steadfit.tasks import Task, get_task_type
from steadfit.tasks.base import PredictionArrays, Scores
from steadfit.tasks.metric import round_metric

# Each image tests one fold's head and trains the others, so the folds' errors are correlated and an
# interval that assumes independence is too narrow. docs/benchmarks.md has the measured coverage.
CROSSVAL_INTERVAL_FACTOR = 1.25
# Keys of out-of-fold logits: train's rows, then val's if the head was also fitted on val.
# `head_crossval` belongs to a linear probe that gradient steps have since changed.
OUT_OF_FOLD_KEYS = ("crossval", "head_crossval")
# With fewer groups, the 95% interval of a 90% accuracy exceeds ±2.5 points.
SMALL_SPLIT_GROUP_COUNT = 500
MAX_DISPLAYED_ERRORS = 8


class SampleRef(NamedTuple):
    split: str
    row: int


class OriginalLabelScore(NamedTuple):
    """The task's metric on the labels from before review."""

    score: float  # for a ratio, a dropped image counts as an error
    relabeled_count: int
    dropped_count: int


@dataclass(frozen=True)
class SplitResult:
    """The logits of a set of images, with the predictions and scores that follow from them."""

    task: Task
    index: SampleIndex
    ids: list[str]
    logits: np.ndarray
    is_out_of_fold: bool = False

    @classmethod
    def concatenate(cls, results: Sequence["SplitResult"]) -> "SplitResult":
        """Join the rows of `results`, which must share one task."""
        index = concatenate_rows([result.index for result in results])
        ids = [image_id for result in results for image_id in result.ids]
        logits = np.concatenate([result.logits for result in results])
        return replace(results[0], index=index, ids=ids, logits=logits)

    def drop_rows(self, rows: Sequence[int]) -> "SplitResult":
        if not len(rows):
            return self
        remaining_rows = np.setdiff1d(np.arange(len(self.index)), rows)
        return replace(
            self,
            index=select_rows(self.index, remaining_rows),
            ids=[self.ids[row] for row in remaining_rows],
            logits=self.logits[remaining_rows],
        )

    @cached_property
    def prediction_arrays(self) -> PredictionArrays:
        outputs = self.task.apply_activation(self.logits)
        return self.task.build_prediction_arrays(outputs, self.index.labels)

    @cached_property
    def scores(self) -> Scores:
        scores = self.task.compute_scores(self.prediction_arrays, self.index.group_ids)
        if not self.is_out_of_fold:
            return scores
        upper_bound = 1 if self.task.metric.is_ratio else math.inf
        return scores.widen_interval(CROSSVAL_INTERVAL_FACTOR, upper_bound=upper_bound)

    @property
    def mean_score(self) -> float:
        """The mean of the task's per-image metric, rounded as in the metrics files."""
        predicted = self.prediction_arrays.predicted
        per_image_scores = self.task.compute_per_image_metric(self.index.labels, predicted)
        return round_metric(float(per_image_scores.mean()))

    @cached_property
    def uncalibrated(self) -> "SplitResult":
        """This result without calibration, under the same `miss_cost`."""
        costs = {key: value for key, value in self.task.calibration.items() if key == "miss_cost"}
        return replace(self, task=replace(self.task, calibration=costs))

    def iter_predictions(self, rows: slice = slice(None)) -> Iterator[Prediction]:
        """Yield the prediction for each of `rows`, through the runtime's postprocessor."""
        postprocessor = self.task.postprocessor
        for outputs in self.task.apply_activation(self.logits[rows]):
            yield from map(postprocessor.predict, outputs)


@dataclass(frozen=True)
class EvaluationResults:
    """One model's results on every split, and the rules for which of them is reported."""

    dataset: DatasetInfo
    task: Task  # with the model's calibration
    split_data: dict[str, Split]  # the non-empty splits
    logits: Mapping[str, np.ndarray]  # for each of SPLITS, and at most one of OUT_OF_FOLD_KEYS
    ids: dict[str, list[str]]
    review_metadata: ReviewMetadata = field(default_factory=ReviewMetadata)

    @classmethod
    def from_logits(
        cls,
        prepared_directory: Path,
        splits: list[Split],
        logits: Mapping[str, np.ndarray],
        calibration: Calibration | None = None,
    ) -> "EvaluationResults":
        """Build the results for `splits` (train, val, test). Fit a `calibration` if it is None."""
        dataset = DatasetInfo.load(prepared_directory)
        _validate_logits(logits, splits, len(dataset.classes))
        split_data = {split.name: split for split in splits if len(split)}
        ids = {name: load_image_ids(prepared_directory, name) for name in split_data}
        task = get_task_type(dataset.task)(dataset.classes, calibration or {})
        review_metadata = ReviewMetadata.load(prepared_directory)
        results = cls(dataset, task, split_data, logits, ids, review_metadata)
        return results if calibration else results.fit_calibration()

    @classmethod
    def load(
        cls,
        prepared_directory: Path,
        features_directory: Path,
        logits_path: Path,
        verify_checksums: bool = True,
    ) -> "EvaluationResults":
        """Load the results that `save` wrote to `logits_path`."""
        arrays = load_arrays(logits_path)
        logits = {name: arrays.pop(name) for name in (*SPLITS, *OUT_OF_FOLD_KEYS) if name in arrays}
        calibration = {key: value.tolist() for key, value in arrays.items()}
        splits = load_splits(prepared_directory, features_directory, verify_images=verify_checksums)
        return cls.from_logits(prepared_directory, splits, logits, calibration)

    def save(self, path: Path) -> None:
        """Write the logits and the calibration, from which every prediction follows."""
        save_arrays(path, self.task.calibration | dict(sorted(self.logits.items())))

    def apply_costs(self, miss_cost: Mapping[str, float]) -> "EvaluationResults":
        return replace(self, task=self.task.apply_costs(miss_cost))

    def fit_calibration(self) -> "EvaluationResults":
        """Calibrate on val. Add the out-of-fold logits if val is small and no harder than they."""
        val = self.held_out.get("val")
        needs_crossval = (
            not val
            or "val" in self.out_of_fold
            or (_is_small_split(val) and not self.is_worse_than_crossval("val"))
        )
        if "crossval" in self.logits and needs_crossval:
            results = [self._select_scorable(name) for name in self.out_of_sample if name != "test"]
        else:
            results = [val] if val else []
        return replace(self, task=self._calibrate_task(results))

    def _calibrate_task(self, results: list[SplitResult]) -> Task:
        train = self.split_results["train"]
        if results:
            held_out = SplitResult.concatenate(results)
        else:
            held_out = train.drop_rows(range(len(train.index)))
        calibration = self.task.fit_calibration(
            held_out.logits, held_out.index.labels, held_out.index.group_ids, train.index.labels
        )
        return replace(self.task, calibration=calibration)

    @cached_property
    def split_results(self) -> dict[str, SplitResult]:
        """The final model's results on each split, including those that it was trained on."""
        return {
            name: SplitResult(self.task, split.index, self.ids[name], self.logits[name])
            for name, split in self.split_data.items()
        }

    @cached_property
    def out_of_fold(self) -> dict[str, SplitResult]:
        """The cross-validated results on the splits that cross-validation covers."""
        logits = self.logits.get("crossval", self.logits.get("head_crossval"))
        if logits is None:
            return {}
        train_count = len(self.split_data["train"])
        logits_by_split = {"train": logits[:train_count], "val": logits[train_count:]}
        results = {
            name: replace(self.split_results[name], logits=split_logits, is_out_of_fold=True)
            for name, split_logits in logits_by_split.items()
            if len(split_logits)
        }
        if "crossval" in self.logits:
            return results
        # The final model's calibration does not apply to the probe that it started from.
        task = self._calibrate_task(list(results.values()))
        return {name: replace(result, task=task) for name, result in results.items()}

    @cached_property
    def out_of_sample(self) -> dict[str, SplitResult]:
        """Each split's results from a model that was not trained on its images."""
        results = {name: result for name, result in self.split_results.items() if name != "train"}
        if "crossval" in self.logits:
            results |= self.out_of_fold
        return {name: results[name] for name in SPLITS if name in results}

    @cached_property
    def held_out(self) -> dict[str, SplitResult]:
        """The estimates for new images: those of crossval, val and test that exist."""
        results = {name: result for name, result in self.out_of_sample.items() if name != "train"}
        if "crossval" not in self.logits:
            return results
        crossval = SplitResult.concatenate(list(map(self._select_scorable, self.out_of_fold)))
        return {"crossval": crossval} | results if len(crossval.index) else results

    def _select_scorable(self, split: str) -> SplitResult:
        return self.out_of_sample[split].drop_rows(self._list_train_only_rows(split))

    def _list_train_only_rows(self, split: str) -> list[int]:
        """Return the rows that active learning selected. They are a biased sample."""
        return list(self.review_metadata.train_only_rows) if split == "train" else []

    def score_original_labels(self, name: str) -> OriginalLabelScore | None:
        """Score `held_out[name]` on its labels from before review. Return None if none changed."""
        splits = list(self.out_of_fold) if name == "crossval" else [name]
        if self.review_metadata.label_changes.keys().isdisjoint(splits):
            return None
        scores, relabeled_count, dropped_count = [], 0, 0
        for split in splits:
            result = self.out_of_sample[split]
            labels = result.index.labels.copy()
            if changes := self.review_metadata.label_changes.get(split):
                labels[changes.rows] = changes.original_targets
                relabeled_count += len(changes.rows)
                dropped_count += changes.dropped_count
            predicted = result.prediction_arrays.predicted
            per_image_scores = self.task.compute_per_image_metric(labels, predicted)
            scores += np.delete(per_image_scores, self._list_train_only_rows(split)).tolist()
        if self.task.metric.is_ratio:
            scores += [0] * dropped_count
        return OriginalLabelScore(float(np.mean(scores)), relabeled_count, dropped_count)

    @property
    def primary_split(self) -> str:
        """The split that is reported first. docs/results.md states the rule."""
        test = self.held_out.get("test")
        if test and ("test" not in self.dataset.generated_splits or not _is_small_split(test)):
            return "test"
        return self._find_first_held_out("crossval", "test", "val") or "train"

    @property
    def primary_result(self) -> SplitResult:
        return (self.split_results | self.held_out)[self.primary_split]

    @property
    def selection_split(self) -> str | None:
        """The split for model selection, which is never test."""
        if self.primary_split == "test":
            return self._find_first_held_out("val", "crossval")
        return self._find_first_held_out("crossval", "val")

    def _find_first_held_out(self, *names: str) -> str | None:
        return next((name for name in names if name in self.held_out), None)

    def is_worse_than_crossval(self, split: str) -> bool:
        """Return whether the whole confidence interval of `split` is worse than crossval's."""
        if not {"crossval", split} <= self.held_out.keys():
            return False
        sign = self.task.metric.sign
        split_interval = self.held_out[split].scores.confidence_interval
        crossval_interval = self.held_out["crossval"].scores.confidence_interval
        split_best = max(sign * bound for bound in split_interval)
        crossval_worst = min(sign * bound for bound in crossval_interval)
        return split_best < crossval_worst

    def find_most_confident_errors(self) -> list[SampleRef]:
        """Return up to MAX_DISPLAYED_ERRORS out-of-sample errors, the most confident first."""
        errors = [
            (-result.prediction_arrays.error_confidence[row], SampleRef(name, row))
            for name, result in self.out_of_sample.items()
            for row in np.flatnonzero(~result.prediction_arrays.is_correct).tolist()
        ]
        return [sample for _, sample in sorted(errors)[:MAX_DISPLAYED_ERRORS]]


def _is_small_split(result: SplitResult) -> bool:
    return result.index.group_count < SMALL_SPLIT_GROUP_COUNT


def _validate_logits(
    logits: Mapping[str, np.ndarray], splits: list[Split], output_count: int
) -> None:
    train, val, _ = splits
    valid_row_counts = {split.name: [len(split)] for split in splits}
    valid_row_counts |= {name: [len(train), len(train) + len(val)] for name in OUT_OF_FOLD_KEYS}
    for name, values in logits.items():
        if len(values) not in valid_row_counts[name] or values.shape[1] != output_count:
            raise SteadfitError(
                f"The {name} logits have shape {values.shape}, and the prepared data needs "
                f"{(valid_row_counts[name][0], output_count)}. Run `dvc repro`."
            )
        if not np.isfinite(values).all():
            raise SteadfitError(f"The {name} logits are not finite: training diverged. Lower lr.")
