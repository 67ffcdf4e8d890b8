"""The linear probe's entry point: fits one ridge regression, or a blend of several."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from threadpoolctl import threadpool_limits

from steadfit.formats.dataset import merge_val_into_train
from steadfit.formats.features import FeatureSet
from steadfit.models.head import denormalize_outputs
from steadfit.runtime.metadata import ModelMetadata
from steadfit.tasks.metric import round_metric
from steadfit.training.config.schema import LinearProbeConfig
from steadfit.training.linear_probe.ridge import compute_mean_score, create_task, fit_ridge_probe
from steadfit.training.results import Callback, EpochMetrics, ProbeFit, TrainingResult


@dataclass(frozen=True)
class LinearProbeResult:
    """A fitted linear probe, with the data that it was and was not trained on."""

    metadata: ModelMetadata  # includes the selected penalty
    probe_fit: ProbeFit
    train: FeatureSet  # includes val's images if `trains_on_val`
    val: FeatureSet  # empty if `trains_on_val`

    def report_result(self, callbacks: Sequence[Callback] = ()) -> TrainingResult:
        """Return the result of a run with no gradient steps, and pass its row to `callbacks`."""
        val_metrics = self._compute_loss_and_score(self.val) if self.val else (None, None)
        metrics = EpochMetrics(0, 0, 0, *self._compute_loss_and_score(self.train), *val_metrics)
        for callback in callbacks:
            callback.on_validation_end(metrics)
        return self.to_training_result([metrics], self.probe_fit.crossval_logits)

    def to_training_result(
        self, curves: list[EpochMetrics], crossval_logits: np.ndarray | None
    ) -> TrainingResult:
        """Return a result that selects the last row of `curves`, and scores `crossval_logits`."""
        score = None
        if crossval_logits is not None:
            score = compute_mean_score(self.metadata, crossval_logits, self.train.labels)
        return TrainingResult(
            curves, curves[-1], self.probe_fit.penalty_scores, crossval_logits, crossval_score=score
        )

    def _compute_loss_and_score(self, feature_set: FeatureSet) -> tuple[float, float]:
        outputs = self.probe_fit.head.compute_outputs(feature_set.features)
        logits = denormalize_outputs(outputs, self.metadata.target_scale)
        task = create_task(self.metadata)
        loss = task.compute_mean_loss(logits, feature_set.labels, self.metadata.target_scale)
        return round_metric(loss), compute_mean_score(self.metadata, logits, feature_set.labels)


def fit_linear_probe(
    config: LinearProbeConfig, metadata: ModelMetadata, train: FeatureSet, val: FeatureSet
) -> LinearProbeResult:
    """Fit and cross-validate a linear head on `train`, and on `val` if `config.trains_on_val`."""
    if config.trains_on_val:
        train, val = merge_val_into_train(train, val)
    fit_probe = fit_ridge_probe
    if config.effort == "high":
        from steadfit.training.linear_probe.blend import fit_blended_probe  # a slow import

        fit_probe = fit_blended_probe
    with threadpool_limits(config.threads or 1, "blas"):
        probe_fit = fit_probe(metadata, train, config.seed, config.penalty)
    metadata = replace(metadata, params=metadata.params | {"penalty": probe_fit.penalty})
    return LinearProbeResult(metadata, probe_fit, train, val)
