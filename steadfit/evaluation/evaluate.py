"""Evaluate a model: its scores, calibration, OOD detector, tables, plots and heatmaps."""

import reprlib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from steadfit.core.io import read_json, write_csv, write_json
from steadfit.core.params import Params
from steadfit.evaluation import tables
from steadfit.evaluation.results import EvaluationResults
from steadfit.evaluation.warnings import collect_warnings
from steadfit.formats.arrays import load_arrays
from steadfit.formats.dataset import DatasetInfo, merge_val_into_train
from steadfit.formats.features import load_splits
from steadfit.formats.outcomes import CACHED_OUTCOMES_PATH, GIT_OUTCOMES_PATH
from steadfit.models.inference import InferenceModel, SplitOutputs
from steadfit.models.ood import OodDetector, fit_ood_detector, save_ood_detector
from steadfit.runtime.errors import SteadfitError
from steadfit.runtime.metadata import ModelMetadata
from steadfit.tasks.metric import round_metric


def evaluate_model(model: InferenceModel, params: Params, project_root: Path) -> None:
    """Score `model` on the prepared data under `project_root`, and write the results there."""
    metadata = model.metadata
    prepared_directory = project_root / "data/prepared"
    features_directory = project_root / "models/features"
    check_model_matches_dataset(metadata, DatasetInfo.load(prepared_directory))

    # A frozen model is scored on features, and reads only the few images that get a heatmap.
    splits = load_splits(
        prepared_directory, features_directory, verify_images=not metadata.frozen_backbone
    )
    outputs = {split.name: model.predict_split(split, features_directory) for split in splits}
    logits = {name: split_outputs.logits for name, split_outputs in outputs.items()}
    logits |= load_arrays(project_root / "models/crossval.npz")
    results = EvaluationResults.from_logits(prepared_directory, splits, logits)
    results = results.apply_costs(params.miss_cost)

    # Plotting is pure Python and uses one core, so it can overlap with the model's computation.
    with ThreadPoolExecutor(1) as pool:
        plots_future = pool.submit(write_plots, results, project_root)
        ood_detector = build_ood_detector(metadata, outputs, results)
        heatmaps = compute_error_heatmaps(model, results)
        write_json(project_root / "reports/heat.json", heatmaps)
    plots_future.result()

    results.save(project_root / "reports/logits.npz")
    write_json(project_root / "models/calibration.json", results.task.calibration)
    save_ood_detector(project_root / "models/familiarity.safetensors", ood_detector)
    write_tables(results, metadata, params, project_root)

    metrics = tables.collect_metrics(results)
    test = outputs["test"].feature_set
    if ood_detector and test:
        ood_fraction = float(ood_detector.is_ood(test.features).mean())
        metrics["test"]["unfamiliar"] = round_metric(ood_fraction)
    write_json(project_root / "metrics/evaluate.json", metrics)

    for name, result in results.held_out.items():
        # If the head was trained on val, val's images are already included in crossval.
        if name not in results.out_of_fold:
            print(f"{name:>8} {result.scores.format_summary_with_costs()}")
    for warning in collect_warnings(results):
        print(warning)


def check_model_matches_dataset(metadata: ModelMetadata, dataset: DatasetInfo) -> None:
    """Raise if the model was trained for another task, other classes or other preprocessing."""
    format_value = reprlib.Repr(maxother=200).repr  # there may be thousands of classes
    for field in ("task", "classes", "preprocessing"):
        expected, actual = getattr(metadata, field), getattr(dataset, field)
        if expected != actual:
            raise SteadfitError(
                f"The model was trained on other data: models/model.safetensors has {field} "
                f"{format_value(expected)}, data/prepared has {format_value(actual)}. "
                "Run `dvc repro`."
            )


def write_plots(results: EvaluationResults, project_root: Path) -> None:
    """Plot `results` and the learning curves into plots/."""
    # Slow imports.
    from steadfit.evaluation.plots.curves import plot_learning_curves
    from steadfit.evaluation.plots.task_plots import plot_results

    plots_directory = project_root / "plots"
    plot_results(plots_directory, results)
    penalty_scores = read_json(project_root / "metrics/train.json").get("trials", [])
    plot_learning_curves(
        plots_directory / "curves.png",
        plots_directory / "curves.csv",
        penalty_scores,
        results.task.metric,
    )


def build_ood_detector(
    metadata: ModelMetadata, outputs: dict[str, SplitOutputs], results: EvaluationResults
) -> OodDetector | None:
    """Fit the out-of-distribution detector on the features in `outputs`, if there are any."""
    train, val = outputs["train"].feature_set, outputs["val"].feature_set
    if train is None or val is None:
        return None
    if "val" in results.out_of_fold:  # the model was trained on val too
        train, val = merge_val_into_train(train, val)
    return fit_ood_detector(metadata, train, val)


def write_tables(
    results: EvaluationResults, metadata: ModelMetadata, params: Params, project_root: Path
) -> None:
    """Write the per-image predictions, as CSV for users and as JSON for `steadfit compare`."""
    rows = tables.iter_prediction_rows(results)
    write_csv(project_root / "reports/predictions.csv", next(rows), rows)
    rows = tables.iter_crossval_rows(results)
    write_csv(project_root / "reports/crossval.csv", next(rows), rows)

    predictions = tables.build_run_predictions(
        results, metadata, params.data.to_flat_dict(), params.miss_cost
    )
    predictions.save(project_root / CACHED_OUTCOMES_PATH)
    git_predictions = predictions if results.dataset.public else replace(predictions, splits=None)
    git_predictions.save(project_root / GIT_OUTCOMES_PATH)


def compute_error_heatmaps(
    model: InferenceModel, results: EvaluationResults
) -> list[list[list[float]] | None]:
    """Return a heatmap, or None, for each image in the report's gallery of errors, in order."""
    heatmaps = []
    for split, row in results.find_most_confident_errors():
        output_index = results.out_of_sample[split].prediction_arrays.heatmap_output_index[row]
        heatmap = model.compute_heatmap(results.split_data[split].images[row], output_index)
        heatmaps.append(None if heatmap is None else heatmap.astype(float).round(2).tolist())
    return heatmaps
