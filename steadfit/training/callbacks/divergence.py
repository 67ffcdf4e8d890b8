"""The callback that stops a run when its loss or weights become NaN or infinite."""

import math

from torch import nn

from steadfit.runtime.errors import SteadfitError
from steadfit.training.config.schema import OptimizationConfig
from steadfit.training.results import Callback, EpochMetrics


class DivergenceCallback(Callback):
    """Raises on a non-finite value. Must be the first callback, so that no log records a NaN."""

    def __init__(self, config: OptimizationConfig, model: nn.Module) -> None:
        self.config = config
        self.model = model

    def on_losses(self, first_step: int, losses: list[float]) -> None:
        for step, loss in enumerate(losses, first_step):
            self._check_finite(math.isfinite(loss), step)

    def on_validation_end(self, metrics: EpochMetrics) -> None:
        total_loss = metrics.train_loss + (metrics.val_loss or 0)
        self._check_finite(math.isfinite(total_loss), metrics.step)
        # No later loss reflects the last update, so check the weights directly.
        if metrics.step == self.config.total_steps:
            is_finite = all(parameter.isfinite().all() for parameter in self.model.parameters())
            self._check_finite(is_finite, metrics.step)

    def _check_finite(self, is_finite: bool, step: int) -> None:
        if not is_finite:
            raise SteadfitError(
                f"Training diverged at step {step:,} of {self.config.total_steps:,}: the loss or "
                f"the weights are NaN or infinite. Lower lr, which is {self.config.lr:g}."
            )
