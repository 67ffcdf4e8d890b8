"""Train the model, by a linear probe or by gradient descent. An interrupted run resumes."""

from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import Any

from steadfit.core import stage
from steadfit.core.distributed import is_nonzero_rank, is_torchrun_worker, launch_torchrun
from steadfit.core.io import get_workspace_root, read_record, write_csv, write_json
from steadfit.core.params import Params
from steadfit.core.schema import flatten_dict, read_yaml
from steadfit.formats.arrays import save_arrays
from steadfit.formats.dataset import DatasetInfo, Split
from steadfit.formats.features import load_features, load_splits
from steadfit.models.frozen import attach_backbone_hash, read_embed_environment
from steadfit.models.selection import BackboneSpec, check_backbone_is_current
from steadfit.runtime.metadata import Normalization
from steadfit.tasks import get_task_type
from steadfit.training.callbacks.tracking import TrackedRun, track_run
from steadfit.training.checkpoint import CheckpointCallback
from steadfit.training.config.resolve import is_frozen_run
from steadfit.training.config.schema import LinearProbeConfig
from steadfit.training.metadata import compute_run_key
from steadfit.training.train import TrainedModel, TrainingPlan, plan_training, train_model

PREPARED_DIRECTORY = Path("data/prepared")
MODELS_DIRECTORY = Path("models")
FEATURES_DIRECTORY = MODELS_DIRECTORY / "features"


def main(params: Params) -> None:
    plan = load_plan(params)
    if plan.hardware.world_size > 1 and not is_torchrun_worker():
        launch_torchrun("stages.train", plan.hardware.world_size)
        return
    features = [
        load_features(FEATURES_DIRECTORY, split, plan.metadata.backbone_key)
        for split in (plan.train, plan.val)
        if plan.config.pretrained
    ]
    if is_nonzero_rank():  # only rank 0 prints, logs and writes outputs
        if plan.hardware.world_size > 1:
            train_model(plan, features)
        return

    runs_directory = get_workspace_root() / "runs"
    run_key = compute_run_key(plan.metadata, read_yaml(Path("dvc.yaml"))["stages"]["train"]["deps"])
    checkpoint = CheckpointCallback(runs_directory / "resume" / run_key, params.checkpoint_seconds)
    resume_state, optimization = checkpoint.load(), plan.optimization
    start_step = int(resume_state["done"]) if resume_state else 0
    if optimization and start_step:
        print(f"Resuming after step {start_step:,} of {optimization.total_steps:,}")
    with track_run(params, plan.metadata, runs_directory, run_key, optimization, start_step) as run:
        model = train_model(plan, features, [*run.callbacks, checkpoint], resume_state)
        write_outputs(plan, model, run)
    checkpoint.delete_checkpoint()


def load_plan(params: Params) -> TrainingPlan:
    """Resolve the run from `params` and the outputs of the earlier stages."""
    dataset = DatasetInfo.load(PREPARED_DIRECTORY)
    backbone = read_record(BackboneSpec, MODELS_DIRECTORY / "body.json")
    train_image_count = len(Split.load(PREPARED_DIRECTORY, "train", verify_images=False))
    check_backbone_is_current(backbone, params, dataset, train_image_count)
    reads_images = not is_frozen_run(params, dataset, backbone, train_image_count)
    train, val = load_splits(
        PREPARED_DIRECTORY, FEATURES_DIRECTORY, ("train", "val"), verify_images=reads_images
    )
    normalization = read_record(Normalization, Path("metrics/normalize.json"))
    environment = read_embed_environment(MODELS_DIRECTORY)
    plan = plan_training(params, dataset, backbone, normalization, train, val, environment)
    return replace(plan, metadata=attach_backbone_hash(plan.metadata, MODELS_DIRECTORY))


def write_outputs(plan: TrainingPlan, model: TrainedModel, run: TrackedRun) -> None:
    """Write the model, its metrics, curves and out-of-fold logits, and print a summary."""
    params, config, metadata, result = plan.params, plan.config, model.metadata, model.result
    parameter_count = model.save(MODELS_DIRECTORY / "model.safetensors")
    metrics: dict[str, Any] = {
        "parameters": parameter_count,
        "steps": result.selected_metrics.step,
        "train_loss": result.selected_metrics.train_loss,
    }
    if metadata.params["penalty"]:
        metrics["penalty"] = metadata.params["penalty"]
        # A list, because DVC omits lists from its tables of metrics.
        metrics["trials"] = list(map(asdict, result.penalty_scores))
    write_json(Path("metrics/train.json"), metrics)
    metric = get_task_type(metadata.task).metric
    header = list(result.selected_metrics.to_row(metric))
    write_csv(Path("plots/curves.csv"), header, map(astuple, result.curves))
    save_arrays(Path("models/crossval.npz"), result.out_of_fold_logits)
    if result.crossval_score is not None:
        run.results[f"crossval_{metric.name}"] = result.crossval_score

    if isinstance(config, LinearProbeConfig) and config.trains_on_val:
        print("The head was trained on val too. Cross-validation replaces the val score.")
    requested_params = flatten_dict(params.model_dump())
    resolved_params = [
        f"{key}={value}"
        for key, value in metadata.used_params.items()
        if requested_params[key] == "auto"
    ]
    print(f"auto resolved to: {', '.join(resolved_params)}")
    if metadata.training_reverted:
        print("Fine-tuning made the val score worse, so the weights were reverted to epoch 0.")


if __name__ == "__main__":
    stage.run_stage(main, __file__)
