"""Sample weights and cross-validation folds for the linear probe."""

import numpy as np

from steadfit.formats.dataset import SampleIndex

# An image's weight is its class's size to this power. At -1, where all classes have equal weight,
# the rarest class's few images cost more accuracy than they gain in balanced accuracy.
_CLASS_WEIGHT_EXPONENT = -0.625


def compute_sample_weights(train: SampleIndex) -> np.ndarray:
    """Return a weight per image, with mean 1, that partly offsets class imbalance."""
    weights = np.bincount(train.strata)[train.strata] ** _CLASS_WEIGHT_EXPONENT
    return np.asarray(weights / weights.mean(), np.float32)


def make_fold_masks(train: SampleIndex, seed: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Return a row mask per fold, and a mask of the rows that count when scoring a penalty.

    A row does not count if the other folds lack its class, since no penalty can predict it.
    """
    fold_ids = train.assign_folds(seed)
    fold_masks = [fold_ids == fold_id for fold_id in np.unique(fold_ids)]
    scorable_masks = [mask & np.isin(train.strata, train.strata[~mask]) for mask in fold_masks]
    return fold_masks, np.any(scorable_masks, 0)
