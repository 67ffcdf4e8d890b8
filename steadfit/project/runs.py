"""`steadfit runs`: join the records under runs/ with DVC's experiments, and tabulate them."""

import csv
import io
import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
from tabulate import tabulate

from steadfit.core.schema import flatten_dict, read_yaml
from steadfit.formats.outcomes import GIT_OUTCOMES_PATH, RunPredictions
from steadfit.project.repository import list_experiments, read_file_at_commit, run_dvc
from steadfit.runtime.errors import SteadfitError
from steadfit.tasks.metric import COST, PER_IMAGE_METRICS
from steadfit.training.callbacks.run_record import read_run_records

_CURVES_PATH = "plots/curves.csv"
_METRIC_NAMES = ("loss", *(metric.name for metric in PER_IMAGE_METRICS))
_CURVE_COLUMNS = (
    "epoch",
    "step",
    *(f"{split}_{name}" for split in ("train", "val") for name in _METRIC_NAMES),
)
_DECIMALS_BY_COLUMN_SUFFIX = {"loss": 4, "accuracy": 4, "f1": 4, "seconds": 1}

RunTableRow = dict[str, Any]


@dataclass
class RunSummary:
    """The params, training history and selection metrics of one run."""

    name: str
    status: str
    params: dict[str, Any]
    history: list[RunTableRow] = field(default_factory=list)  # one row per epoch
    duration_seconds: float | None = None
    has_resolved_params: bool = True  # False if the run never reached the train stage
    # Such as crossval_accuracy and crossval_cost.
    ranking_metrics: dict[str, float] = field(default_factory=dict)

    @property
    def curves(self) -> list[RunTableRow]:
        """The deterministic columns of `history`, which identify the training."""
        return [{key: row[key] for key in _CURVE_COLUMNS if key in row} for row in self.history]


def collect_runs(root: Path) -> list[RunSummary]:
    """Return the project's recorded, cached, queued and failed runs."""
    runs = []
    for record in read_run_records(root / "runs").values():
        was_killed = record.status == "running" and not psutil.pid_exists(record.pid)
        runs.append(
            RunSummary(
                name=record.name,
                status="interrupted" if was_killed else record.status,
                params=record.params,
                history=record.rows,
                duration_seconds=record.seconds,
                ranking_metrics=record.results,
            )
        )
    for experiment in list_experiments(root):
        _merge_evaluated_run(runs, _read_evaluated_run(root, experiment.name, experiment.commit))
    _merge_evaluated_run(runs, _read_evaluated_run(root, "workspace", None))

    for unfinished_run in _list_unfinished_runs(root):
        matches = [run for run in runs if run.name == unfinished_run.name]
        if not matches:
            runs.append(unfinished_run)
        elif unfinished_run.status == "failed":  # possibly in a stage after train
            matches[-1].status = "failed"
    return runs


def _read_evaluated_run(root: Path, name: str, commit: str | None) -> RunSummary | None:
    """Read the results at `commit`, or in the workspace if that is None."""
    curves_csv = read_file_at_commit(root, commit, _CURVES_PATH)
    predictions_json = read_file_at_commit(root, commit, GIT_OUTCOMES_PATH)
    if not (curves_csv and predictions_json):
        return None
    predictions = RunPredictions.from_json(predictions_json, name)
    history = [
        {key: json.loads(row[key] or "null") for key in _CURVE_COLUMNS if key in row}
        for row in csv.DictReader(io.StringIO(curves_csv.decode()))
    ]
    ranking_metrics = {
        f"{predictions.selection_split}_{key}": value
        for key, value in predictions.selection_metrics.items()
    }
    return RunSummary(name, "cached", predictions.params, history, ranking_metrics=ranking_metrics)


def _merge_evaluated_run(runs: list[RunSummary], evaluated_run: RunSummary | None) -> None:
    """Update the matching record in `runs`, or append: a run from DVC's cache has no record."""
    if evaluated_run is None:
        return
    matches = [run for run in runs if run.curves == evaluated_run.curves]
    if evaluated_run.name != "workspace":
        matches = [run for run in matches if run.name == evaluated_run.name]
    elif any(run.params == evaluated_run.params for run in matches):
        matches = [run for run in matches if run.params == evaluated_run.params]
    else:  # the same training with other params, such as after a change of only miss_cost
        matches = [run for run in matches if run.name.startswith("workspace")]
    if not matches:
        runs.append(evaluated_run)
    elif evaluated_run.ranking_metrics:
        matches[-1].params = evaluated_run.params
        matches[-1].ranking_metrics = evaluated_run.ranking_metrics


def _list_unfinished_runs(root: Path) -> list[RunSummary]:
    """Return HEAD's queued and failed experiments, which only `dvc exp show` lists."""
    try:
        baselines = json.loads(run_dvc(root, "exp", "show", "--json"))
    except SteadfitError:  # there is no commit yet, or no git repository
        return []
    runs = []
    for baseline in baselines:
        for experiment in baseline.get("experiments") or []:
            state = (experiment.get("executor") or {}).get("state")
            if state in ("queued", "failed"):
                revision = experiment["revs"][0]
                params_file = (revision.get("data") or {}).get("params", {}).get("params.yaml", {})
                params = flatten_dict(params_file.get("data", {}))
                runs.append(RunSummary(revision["name"], state, params, has_resolved_params=False))
    return runs


def find_differing_params(runs: list[RunSummary], root: Path) -> list[str]:
    """Return the param keys that vary. Resolved and unresolved params are compared separately."""
    resolved_params = [run.params for run in runs if run.has_resolved_params]
    unresolved_params = [run.params for run in runs if not run.has_resolved_params]
    if unresolved_params:
        unresolved_params.append(flatten_dict(read_yaml(root / "params.yaml")))
    keys = []
    for param_sets in (resolved_params, unresolved_params):
        for key in dict.fromkeys(key for params in param_sets for key in params):
            if any(params.get(key) != param_sets[0].get(key) for params in param_sets):
                keys.append(key)
    return list(dict.fromkeys(keys))


def build_epoch_rows(runs: list[RunSummary], param_keys: list[str]) -> list[RunTableRow]:
    """Return one row per run and epoch, with a column for each of `param_keys`."""
    logged_columns = {key for run in runs for row in run.history[:1] for key in row}
    columns = [*(key for key in _CURVE_COLUMNS if key in logged_columns), "epoch_seconds"]
    return [
        _build_row(run, metrics, columns, param_keys)
        for run in runs
        for metrics in run.history or [{}]
    ]


def build_ranked_rows(runs: list[RunSummary], param_keys: list[str]) -> list[RunTableRow]:
    """Return one row for each run's saved model, best first. Runs with a cost rank first, by it."""
    ranked_runs = sorted(runs, key=_compute_sort_key)
    run_metrics = [_get_saved_epoch(run) | run.ranking_metrics for run in ranked_runs]
    nonempty_columns = {
        key for metrics in run_metrics for key, value in metrics.items() if value is not None
    }
    metric_columns = [
        f"{split}_{name}" for split in ("crossval", "val") for name in ("cost", *_METRIC_NAMES)
    ]
    columns = [key for key in ("epoch", *metric_columns) if key in nonempty_columns]
    return [
        _build_row(run, metrics, columns, param_keys)
        for run, metrics in zip(ranked_runs, run_metrics, strict=True)
    ]


def _build_row(
    run: RunSummary, metrics: RunTableRow, columns: list[str], param_keys: list[str]
) -> RunTableRow:
    row: RunTableRow = {"run": run.name, "status": run.status}
    row |= {key: metrics.get(key) for key in columns}
    row["run_seconds"] = run.duration_seconds
    for key in param_keys:
        value = run.params.get(key)
        row[key] = json.dumps(value) if isinstance(value, list) else value
    return row


def _get_saved_epoch(run: RunSummary) -> RunTableRow:
    """Return the history row of the model that `run` saved."""
    if not run.history:
        return {}
    first_row, last_row = run.history[0], run.history[-1]
    # Fine-tuning reverts to its initial weights if they scored better.
    is_fine_tuned = first_row["step"] == 0 and "augment.flip" in run.params
    was_reverted = is_fine_tuned and _get_error_score(first_row) < _get_error_score(last_row)
    return first_row if was_reverted else last_row


def _compute_sort_key(run: RunSummary) -> tuple[float, float, float]:
    saved_epoch = _get_saved_epoch(run)
    costs = [value for key, value in run.ranking_metrics.items() if key.endswith(COST.name)]
    return (
        min(costs, default=math.inf),
        _get_error_score(run.ranking_metrics or saved_epoch),
        saved_epoch.get("val_loss") or 0,
    )


def _get_error_score(metrics: RunTableRow) -> float:
    """Return the primary metric on crossval or else val, signed so that lower is better."""
    for split in ("crossval", "val"):
        for metric in PER_IMAGE_METRICS:
            value = metrics.get(f"{split}_{metric.name}")
            if value is not None:
                return float(-metric.sign * value)
    return math.inf


def format_run_table(rows: list[RunTableRow]) -> str:
    cells = [[_format_cell(column, value) for column, value in row.items()] for row in rows]
    return str(tabulate(cells, list(rows[0]), disable_numparse=True))


def _format_cell(column: str, value: Any) -> str:
    if value is None:
        return ""
    decimals = _DECIMALS_BY_COLUMN_SUFFIX.get(column.rpartition("_")[2])
    is_metric = column.startswith(("train_", "val_", "crossval_")) or column.endswith("_seconds")
    return f"{value:.{decimals}f}" if decimals and is_metric else str(value)
