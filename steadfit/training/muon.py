"""The Muon optimizer (Keller Jordan et al.): momentum with an approximately orthogonalized update.

torch.optim.Muon supports only matrices, not convolution kernels. This class does not subclass
torch.optim.Optimizer, whose constructor imports the compiler, which takes seconds.
"""

from collections import defaultdict
from concurrent.futures import Executor
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

_NEWTON_SCHULZ_STEPS = 3
# The coefficients of the published quintic, which moves every singular value toward 1 in few steps.
_A, _B, _C = 3.4445, -4.7750, 2.0315


def orthogonalize(matrices: Tensor) -> Tensor:
    """Approximately orthogonalize `matrices` (N × rows × columns) by Newton-Schulz iteration."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)
        x = torch.baddbmm(x, polynomial, x, beta=_A)
    return x.mT if is_tall else x


class Muon:
    """Updates the parameter groups whose `muon` entry is true by Muon, and the others by AdamW.

    `dtype` is the precision of the orthogonalization, which runs on `pool` if there is one.
    """

    def __init__(
        self,
        param_groups: list[dict[str, Any]],
        momentum: float,
        dtype: torch.dtype,
        pool: Executor | None = None,
    ) -> None:
        self._map = pool.map if pool else map
        self.param_groups = param_groups
        self.momentum = momentum
        self.dtype = dtype
        # If no group uses Muon, `momentum` applies to AdamW instead.
        self.beta1 = 0.9 if any(group["muon"] for group in param_groups) else momentum
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for group in param_groups:
            for p in group["params"]:
                self.state[p] = {"mean": torch.zeros_like(p)}
                if not group["muon"]:
                    self.state[p] |= {"square": torch.zeros_like(p), "step": p.new_zeros(())}

    @torch.no_grad()
    def step(self) -> None:
        for group in self.param_groups:
            if params := [p for p in group["params"] if p.grad is not None]:
                apply_update = self._apply_muon if group["muon"] else self._apply_adamw
                apply_update(params, [p.grad for p in params], group["lr"], group["weight_decay"])

    def _apply_muon(
        self, params: list[Tensor], grads: list[Tensor], lr: Any, weight_decay: float
    ) -> None:
        momentum_buffers = [self.state[p]["mean"] for p in params]
        torch._foreach_lerp_(momentum_buffers, grads, 1 - self.momentum)
        nesterov_updates = torch._foreach_lerp(grads, momentum_buffers, self.momentum)
        torch._foreach_mul_(params, 1 - lr * weight_decay)
        pairs_by_shape: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
        for p, update in zip(params, nesterov_updates, strict=True):
            # Kernels are channels-last in memory, so in this order they flatten without a copy.
            pairs_by_shape[p.shape].append((p.movedim(1, -1), update.movedim(1, -1).flatten(1)))
        # The last layers tend to be the largest, so on a pool they should start first.
        apply_updates = partial(self._apply_orthogonalized_updates, lr)
        list(self._map(apply_updates, reversed(pairs_by_shape.values())))

    @torch.no_grad()
    def _apply_orthogonalized_updates(self, lr: Any, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Apply each (parameter, update matrix) in `pairs`, which all have the same shape."""
        updates = orthogonalize(torch.stack([matrix for _, matrix in pairs]).to(self.dtype))
        # Match the magnitude of an AdamW update, so that one `lr` suits both optimizers.
        updates = updates.float() * (lr * (0.2 * max(updates.shape[1:]) ** 0.5))
        for (p, _), update in zip(pairs, updates, strict=True):
            p.sub_(update.reshape(p.shape))

    def _apply_adamw(
        self, params: list[Tensor], grads: list[Tensor], lr: Any, weight_decay: float
    ) -> None:
        states = [self.state[p] for p in params]
        adamw(
            params,
            grads,
            exp_avgs=[state["mean"] for state in states],
            exp_avg_sqs=[state["square"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=self.beta1,
            beta2=0.99,
            lr=lr,
            weight_decay=weight_decay,
            eps=1e-8,
            maximize=False,
        )
