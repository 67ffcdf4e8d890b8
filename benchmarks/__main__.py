"""The command line of `python -m benchmarks`."""

import typer

from benchmarks import (
    audit,
    efforts,
    gpu,
    labels,
    near_duplicates,
    other_data,
    portable,
    pretrained,
    review,
    scale,
    serve,
    speed,
    tasks,
    tiles,
    trust,
    tuning,
)

COMMANDS = {
    "cpu": speed.run_cpu_benchmarks,
    "pipelines": speed.compare_pipelines,
    "epochs": speed.compare_epoch_times,
    "tensorboard": speed.measure_tensorboard_overhead,
    "busy": speed.measure_cpu_contention,
    "tune": tuning.tune_params,
    "gpu": gpu.run_gpu_benchmarks,
    "audit": audit.compare_audit_tools,
    "photos": scale.measure_photo_decoding,
    "scale": scale.measure_stage_scaling,
    "predict": scale.measure_predict_command,
    "cifar": other_data.measure_cifar_accuracy,
    "table": other_data.measure_tabular_accuracy,
    "copies": near_duplicates.measure_duplicate_grouping,
    "efforts": efforts.compare_efforts,
    "relabel": efforts.measure_relabel_time,
    "own-photos": pretrained.compare_photo_peers,
    "subsets": pretrained.compare_models_on_subsets,
    "number": tasks.measure_regression,
    "mosaics": tasks.measure_multilabel,
    "emulated": portable.compare_emulated_cpus,
    "portable": portable.measure_portable_overhead,
    "few-labels": labels.measure_few_labels,
    "wrong-labels": labels.measure_label_error_detection,
    "review-labels": review.measure_active_learning,
    "review-fixes": review.measure_label_correction,
    "review-speed": review.measure_review_latency,
    "serve": serve.compare_servers,
    "serve-long": serve.run_soak_test,
    "tiles": tiles.measure_groups_and_costs,
    "twins": trust.measure_transformed_duplicates,
    "unfamiliar": trust.measure_ood_detection,
    "new-class": trust.measure_new_class_detection,
    "heat": trust.measure_heatmap_localization,
}

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
for name, command in COMMANDS.items():
    app.command(name)(command)
app()
