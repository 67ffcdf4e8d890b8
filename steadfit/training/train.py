"""The work of the train stage: resolve a run from the params and the data, then train its model.

A model is frozen or trained. A frozen one is a head on embed's features: its backbone is never
built here, and torch is imported only for gradient steps, as that takes longer than the fit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadfit.core.device import Hardware, select_cpu_hardware, select_hardware, to_single_process
from steadfit.core.distributed import ProcessGroup, is_nonzero_rank, join_process_group
from steadfit.core.params import Params
from steadfit.formats.dataset import DatasetInfo, Split
from steadfit.formats.features import FeatureSet
from steadfit.models.environment import describe_torch_environment
from steadfit.models.frozen import save_frozen_model
from steadfit.models.head import LinearHead
from steadfit.models.registry import BUILTIN_MODELS
from steadfit.models.selection import BackboneSpec
from steadfit.runtime.metadata import ModelMetadata, Normalization
from steadfit.training.config.resolve import is_frozen_run, resolve_training_config
from steadfit.training.config.schema import (
    LinearProbeConfig,
    OptimizationConfig,
    ResolutionContext,
    TrainerConfig,
)
from steadfit.training.linear_probe.fit import LinearProbeResult, fit_linear_probe
from steadfit.training.metadata import create_model_metadata
from steadfit.training.results import Callback, TrainerState, TrainingResult

if TYPE_CHECKING:
    from steadfit.models.classifier import Classifier


@dataclass(frozen=True)
class TrainingPlan:
    """A run whose params are all resolved."""

    params: Params
    config: LinearProbeConfig | TrainerConfig
    hardware: Hardware
    metadata: ModelMetadata  # of the untrained model
    train: Split
    val: Split

    @property
    def is_frozen(self) -> bool:
        return isinstance(self.config, LinearProbeConfig) and self.config.pretrained

    @property
    def optimization(self) -> OptimizationConfig | None:
        """The settings of the gradient steps, or None if the run takes none."""
        if isinstance(self.config, TrainerConfig):
            return self.config
        return self.config.head_optimization


@dataclass(frozen=True)
class TrainedModel:
    """The output of `train_model`."""

    metadata: ModelMetadata
    weights: "LinearHead | Classifier"  # only the head if the model is frozen
    result: TrainingResult

    def save(self, path: Path) -> int:
        """Write the model file to `path`, and return the model's parameter count."""
        if isinstance(self.weights, LinearHead):
            return save_frozen_model(path, self.metadata, self.weights)
        from steadfit.models.classifier import count_parameters
        from steadfit.models.serialization import save_model

        save_model(path, self.weights)
        return count_parameters(self.weights)


def plan_training(
    params: Params,
    dataset: DatasetInfo,
    backbone: BackboneSpec,
    normalization: Normalization,
    train: Split,
    val: Split,
    embed_environment: Mapping[str, Any],
) -> TrainingPlan:
    """Resolve the hardware, config and metadata of a run, or raise if a param has no effect.

    A frozen model records `embed_environment`, since that is where its backbone ran.
    """
    if is_frozen_run(params, dataset, backbone, len(train)):
        hardware, environment = select_cpu_hardware(params), dict(embed_environment)
        recorded_hardware = replace(hardware, device=environment.get("device", "cpu"))
    else:
        hardware = recorded_hardware = select_hardware(params)
        model_name = backbone.architecture.name
        environment = describe_torch_environment(hardware.device, model_name, params.portable)
    context = ResolutionContext.from_splits(dataset, backbone, train, val, recorded_hardware)
    config = resolve_training_config(params, context)
    if config.nproc < hardware.world_size:
        if not is_nonzero_rank():
            print(
                f"One process fits the head. Only embed uses all {hardware.world_size} processes, "
                "when it has new images."
            )
        hardware = to_single_process(hardware, params)
    metadata = create_model_metadata(
        config, backbone, dataset, normalization, train, val, environment
    )
    return TrainingPlan(params, config, hardware, metadata, train, val)


def train_model(
    plan: TrainingPlan,
    features: Sequence[FeatureSet] = (),
    callbacks: Sequence[Callback] = (),
    resume_state: TrainerState | None = None,
    model: "Classifier | None" = None,
) -> TrainedModel:
    """Run `plan`. Every rank calls this, and only rank 0 passes `callbacks` and `resume_state`.

    `features` are embed's for train and val, which a frozen model requires. Any other is trained in
    place if `model` is given, and is built otherwise.
    """
    if plan.is_frozen:
        return _fit_frozen_model(plan, features, callbacks, resume_state)
    if model is None:
        model = build_model(plan)
    with join_process_group(plan.hardware.world_size, model.device.type) as process_group:
        result = _fit_torch_model(plan, model, features, callbacks, resume_state, process_group)
    return TrainedModel(model.card, model, result)


def _fit_frozen_model(
    plan: TrainingPlan,
    features: Sequence[FeatureSet],
    callbacks: Sequence[Callback],
    resume_state: TrainerState | None,
) -> TrainedModel:
    assert isinstance(plan.config, LinearProbeConfig)
    probe = fit_linear_probe(plan.config, plan.metadata, *features)
    if plan.config.head_optimization is None:
        return TrainedModel(probe.metadata, probe.probe_fit.head, probe.report_result(callbacks))

    from steadfit.core.torch_setup import configure_torch
    from steadfit.training.head_training import train_head

    configure_torch(plan.hardware)
    head, result = train_head(plan.config.head_optimization, probe, callbacks, resume_state)
    return TrainedModel(probe.metadata, head, result)


def build_model(plan: TrainingPlan) -> "Classifier":
    """Configure torch for `plan`'s hardware, and return the initialized model on its device."""
    from steadfit.core.torch_setup import configure_torch
    from steadfit.training.initialization import initialize_model

    device = configure_torch(plan.hardware)
    return initialize_model(plan.config, plan.metadata, device, plan.params.weights_folder)


def _fit_torch_model(
    plan: TrainingPlan,
    model: "Classifier",
    features: Sequence[FeatureSet],
    callbacks: Sequence[Callback],
    resume_state: TrainerState | None,
    process_group: ProcessGroup,
) -> TrainingResult:
    from steadfit.models.classifier import summarize_model
    from steadfit.models.torch_inference import predict_features
    from steadfit.training.callbacks.divergence import DivergenceCallback
    from steadfit.training.head_training import report_initial_metrics
    from steadfit.training.trainer import train_on_images

    config, train, val = plan.config, plan.train, plan.val

    def fit_head(probe_config: LinearProbeConfig) -> LinearProbeResult:
        feature_sets = features or [
            FeatureSet.from_index(split, predict_features(model, split.images))
            for split in (train, val)
        ]
        probe = fit_linear_probe(probe_config, model.card, *feature_sets)
        model.card = probe.metadata
        model.load_head(probe.probe_fit.head)
        return probe

    if process_group.is_main_process:
        print(summarize_model(model))
    if isinstance(config, LinearProbeConfig):  # least squares on the pixels
        return fit_head(config).report_result(callbacks)

    if process_group.is_main_process:
        if plan.params.export and config.model not in BUILTIN_MODELS:
            from steadfit.models.torch_export import check_exportable  # a slow import

            check_exportable(model, train.images)
        callbacks = [DivergenceCallback(config, model), *callbacks]
    for callback in callbacks:
        callback.on_train_start(model, train.images)

    probe_result = None
    # LP-FT: fine-tuning with a random head would distort pretrained features (Kumar et al. 2022).
    if config.probe_config:
        probe = fit_head(config.probe_config)
        metrics = report_initial_metrics(config, probe, [] if resume_state else callbacks)
        probe_result = probe.to_training_result([metrics], probe.probe_fit.crossval_logits)
    return train_on_images(config, model, train, val, callbacks, resume_state, probe_result)
