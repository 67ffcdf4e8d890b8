"""Closed-form weighted ridge regression, on all rows or with one fold held out.

The dual form is used unless there are more images than features. Features are standardized one
block at a time, so that memory never holds a second copy of them.
"""

from collections.abc import Iterator

import numpy as np
from scipy.linalg import cho_factor, cho_solve

from steadfit.formats.features import compute_standardization
from steadfit.models.head import LinearHead

# The bias is the coefficient of an extra feature with this value, so it is slightly penalized.
_INTERCEPT_FEATURE = np.float32(0.1**0.5)
_BLOCK_SIZE = 2048  # rows or columns


class StandardizedFeatures:
    """A blockwise view of `features`, standardized and then multiplied by `feature_weights`."""

    def __init__(self, features: np.ndarray, feature_weights: np.ndarray) -> None:
        self.features = features
        self.mean, std = compute_standardization(features, variance_floor=0.01)
        self.scale_factors = (feature_weights / std).astype(np.float32)

    def iterate_row_blocks(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each block of `rows` as its indices and its features, with the intercept last."""
        for start in range(0, len(rows), _BLOCK_SIZE):
            indices = rows[start : start + _BLOCK_SIZE]
            block = (self.features[indices] - self.mean) * self.scale_factors
            yield indices, np.column_stack([block, np.full(len(indices), _INTERCEPT_FEATURE)])

    def iterate_column_blocks(self) -> Iterator[np.ndarray]:
        """Yield blocks of columns for all rows, without the intercept."""
        for start in range(0, len(self.mean), _BLOCK_SIZE):
            columns = slice(start, start + _BLOCK_SIZE)
            block = self.features[:, columns] - self.mean[columns]
            block *= self.scale_factors[columns]
            yield block

    def to_head(self, coefficients: np.ndarray) -> LinearHead:
        """Convert `coefficients` of (features + 1) × outputs to a head on the raw features."""
        weight = coefficients[:-1].T.astype(np.float64) * self.scale_factors
        bias = coefficients[-1] * _INTERCEPT_FEATURE - weight @ self.mean
        return LinearHead(np.ascontiguousarray(weight, np.float32), bias.astype(np.float32))


class DualRidge:
    """Ridge regression in the dual form, with the images × images Gram matrix K = X X^T."""

    def __init__(
        self, features: StandardizedFeatures, targets: np.ndarray, sample_weights: np.ndarray
    ) -> None:
        self.standardized_features = features
        self.targets = targets
        self.sample_weights = sample_weights
        self.gram_matrix = np.full((len(targets),) * 2, _INTERCEPT_FEATURE**2)
        for block in features.iterate_column_blocks():
            self.gram_matrix += block @ block.T

    def predict_held_out(self, held_out_mask: np.ndarray, penalty: float) -> np.ndarray:
        """Fit on the rows outside `held_out_mask`, and return the outputs for those in it."""
        return np.asarray(
            self.gram_matrix[held_out_mask] @ self._solve_dual(held_out_mask, penalty)
        )

    def fit_head(self, held_out_mask: np.ndarray, penalty: float) -> LinearHead:
        """Return the head that is fitted on the rows outside `held_out_mask`."""
        features = self.standardized_features
        dual_coefficients = self._solve_dual(held_out_mask, penalty)
        weight_blocks = [block.T @ dual_coefficients for block in features.iterate_column_blocks()]
        intercept = _INTERCEPT_FEATURE * dual_coefficients.sum(0)
        return features.to_head(np.vstack([*weight_blocks, intercept]))

    def _solve_dual(self, held_out_mask: np.ndarray, penalty: float) -> np.ndarray:
        """Solve (K + diag(penalty / sample_weights)) C = Y for C, which is 0 on held-out rows."""
        train_mask = ~held_out_mask
        dual_coefficients = np.zeros_like(self.targets)
        train_gram = self.gram_matrix[train_mask].compress(train_mask, axis=1)
        dual_coefficients[train_mask] = _solve_regularized(
            train_gram, penalty / self.sample_weights[train_mask], self.targets[train_mask]
        )
        return dual_coefficients


class PrimalRidge:
    """Ridge regression by the normal equations, from which a held-out fold's terms are removed."""

    def __init__(
        self, features: StandardizedFeatures, targets: np.ndarray, sample_weights: np.ndarray
    ) -> None:
        self.standardized_features = features
        self.targets = targets
        self.sample_weights = sample_weights
        self.gram_matrix, self.xty = self._compute_normal_equations(np.arange(len(targets)))

    def predict_held_out(self, held_out_mask: np.ndarray, penalty: float) -> np.ndarray:
        """Fit on the rows outside `held_out_mask`, and return the outputs for those in it."""
        head = self.fit_head(held_out_mask, penalty)
        return head.compute_outputs(self.standardized_features.features[held_out_mask])

    def fit_head(self, held_out_mask: np.ndarray, penalty: float) -> LinearHead:
        """Return the head that is fitted on the rows outside `held_out_mask`."""
        fold_gram, fold_xty = self._compute_normal_equations(np.flatnonzero(held_out_mask))
        train_gram = np.subtract(self.gram_matrix, fold_gram, out=fold_gram)
        coefficients = _solve_regularized(train_gram, penalty, self.xty - fold_xty)
        return self.standardized_features.to_head(coefficients)

    def _compute_normal_equations(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return X^T W X and X^T W Y over `rows`, where W is diag(sample_weights)."""
        column_count = len(self.standardized_features.mean) + 1
        gram_matrix = np.zeros((column_count, column_count), np.float32)
        xty = np.zeros((column_count, self.targets.shape[1]), np.float32)
        for indices, block in self.standardized_features.iterate_row_blocks(rows):
            sqrt_weights = np.sqrt(self.sample_weights[indices, None])
            block *= sqrt_weights
            gram_matrix += block.T @ block
            xty += block.T @ (self.targets[indices] * sqrt_weights)
        return gram_matrix, xty


def create_ridge_solver(
    features: np.ndarray,
    feature_weights: np.ndarray,
    targets: np.ndarray,
    sample_weights: np.ndarray,
) -> DualRidge | PrimalRidge:
    """Return the solver with the smaller Gram matrix. `targets` is float32, images × outputs."""
    image_count, feature_count = features.shape
    solver_class = DualRidge if image_count <= feature_count else PrimalRidge
    return solver_class(StandardizedFeatures(features, feature_weights), targets, sample_weights)


def _solve_regularized(
    matrix: np.ndarray, penalties: np.ndarray | float, targets: np.ndarray
) -> np.ndarray:
    """Solve (`matrix` + diag(`penalties`)) X = `targets` by Cholesky, overwriting `matrix`."""
    min_penalty = 1e-6 * matrix.trace()  # covers the rounding error of float32
    matrix[np.diag_indices(len(matrix))] += np.maximum(penalties, min_penalty)
    factor = cho_factor(matrix.T, lower=True, overwrite_a=True, check_finite=False)
    return np.asarray(cho_solve(factor, targets, check_finite=False))
