"""The linear probe for `effort: high`: stacked ridge regressions, merged into one linear head.

One regression uses all the features, and each other uses one feature group. No group is best on
every dataset, so the blend weights are fitted on the out-of-fold outputs.
"""

from dataclasses import replace
from itertools import groupby

import numpy as np
from scipy.optimize import minimize

from steadfit.formats.features import FeatureSet
from steadfit.models.head import LinearHead, denormalize_outputs
from steadfit.runtime.metadata import ModelMetadata
from steadfit.training.linear_probe.folds import compute_sample_weights
from steadfit.training.linear_probe.ridge import create_task, fit_ridge_probe
from steadfit.training.results import ProbeFit


def fit_blended_probe(
    metadata: ModelMetadata, train: FeatureSet, seed: int, penalty: float | None
) -> ProbeFit:
    """Fit the blend. If `penalty` is None, the regression on all features selects it for all."""
    full_fit = fit_ridge_probe(metadata, train, seed, penalty)
    feature_groups = _list_feature_groups(metadata)
    if full_fit.crossval_logits is None or len(feature_groups) < 2:
        return full_fit
    column_slices, fits = [slice(None)], [full_fit]
    for group_metadata, columns in feature_groups:
        group_train = replace(train, features=train.features[:, columns])
        fits.append(fit_ridge_probe(group_metadata, group_train, seed, full_fit.penalty))
        column_slices.append(columns)

    target_mean, target_std = metadata.target_scale
    logits = np.stack([fit.crossval_logits for fit in fits if fit.crossval_logits is not None], 2)
    outputs = ((logits - target_mean) / target_std).astype(np.float32)
    blend_weights = _fit_blend_weights(metadata, outputs, train)

    def blend_heads(heads: list[LinearHead]) -> LinearHead:
        weight, bias = np.zeros_like(full_fit.head.weight), np.zeros_like(full_fit.head.bias)
        for blend_weight, columns, head in zip(blend_weights, column_slices, heads, strict=True):
            weight[:, columns] += blend_weight * head.weight
            bias += blend_weight * head.bias
        return LinearHead(weight, bias)

    def blend_fold_heads() -> list[tuple[np.ndarray, LinearHead]]:
        # For each fold: the (mask, head) pair of every fit. The masks are all equal.
        pairs_by_fold = zip(*(fit.get_fold_heads() for fit in fits), strict=True)
        return [(pairs[0][0], blend_heads([head for _, head in pairs])) for pairs in pairs_by_fold]

    return ProbeFit(
        head=blend_heads([fit.head for fit in fits]),
        penalty=full_fit.penalty,
        penalty_scores=full_fit.penalty_scores,
        crossval_logits=denormalize_outputs(outputs @ blend_weights, metadata.target_scale),
        get_fold_heads=blend_fold_heads,
    )


def _list_feature_groups(metadata: ModelMetadata) -> list[tuple[ModelMetadata, slice]]:
    """Return each group's metadata and feature columns.

    Within a backbone member, the MLP activation taps form one group and the block outputs another.
    """
    feature_groups, start = [], 0
    for member in metadata.architecture.members:
        for _, taps in groupby(member.taps, lambda tap: tap.layer.endswith(".act")):
            group_member = replace(member, taps=tuple(taps))
            architecture = replace(metadata.architecture, members=(group_member,))
            columns = slice(start, start + group_member.width)
            feature_groups.append((replace(metadata, architecture=architecture), columns))
            start += group_member.width
    return feature_groups


def _fit_blend_weights(
    metadata: ModelMetadata, outputs: np.ndarray, train: FeatureSet
) -> np.ndarray:
    """Return non-negative blend weights for `outputs`, which is images × outputs × regressions.

    An L2 prior shrinks them toward the first regression alone, which dominates with few images.
    """
    task, sample_weights = create_task(metadata), compute_sample_weights(train)
    prior = np.eye(outputs.shape[2])[0]

    def compute_loss_and_gradient(blend_weights: np.ndarray) -> tuple[float, np.ndarray]:
        losses, output_gradients = task.compute_blend_losses(
            outputs @ blend_weights, train.labels, metadata.target_scale
        )
        deviation = blend_weights - prior
        gradient = np.einsum("io,iom->m", output_gradients * sample_weights[:, None], outputs)
        return float(losses @ sample_weights + deviation @ deviation / 2), gradient + deviation

    result = minimize(compute_loss_and_gradient, prior, jac=True, bounds=[(0, None)] * len(prior))
    return np.asarray(result.x, np.float32)
