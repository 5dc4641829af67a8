"""AdamW on fp32 master weights, with its schedule and gradient clipping."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from tailrace.core.recipe.config import TrainConfig
from tailrace.training.parallel.mesh import Mesh
from tailrace.training.parallel.sharding import local


def rate_factor(config: TrainConfig, step: int, steps: int) -> float:
    """The share of the peak rate for `step`, from 1. No step of the run has a rate of 0."""
    # Rounded first, since 0.07 * 100 is a little over 7.
    warmup = config.warmup_steps or math.ceil(round(config.warmup_ratio * steps, 9))
    if step <= warmup:
        return step / warmup
    if config.schedule == "constant":
        return 1.0
    done = (step - 1 - warmup) / (steps - warmup)
    left = 1 - done if config.schedule == "linear" else (1 + math.cos(math.pi * done)) / 2
    return config.min_lr_ratio + (1 - config.min_lr_ratio) * left


class Optimizer:
    """Turns the gradients that all ranks have summed into one clipped AdamW step."""

    def __init__(self, parameters: Iterable[nn.Parameter], config: TrainConfig, mesh: Mesh) -> None:
        self._mesh, self._parameters = mesh, list(parameters)
        self._max_norm = config.max_grad_norm
        # Decay would pull the gains of norms towards zero, so only matrices have it.
        matrices = [each for each in self._parameters if each.ndim > 1]
        vectors = [each for each in self._parameters if each.ndim <= 1]
        groups: list[Any] = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
        self._adam = torch.optim.AdamW(
            groups, betas=config.betas, weight_decay=config.weight_decay, fused=True
        )

    def state(self, parameters: Mapping[str, nn.Parameter]) -> dict[str, Tensor]:
        """Adam's live state tensors by name, which are created now if it has not stepped yet."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in parameters.items():
            if not (state := self._adam.state[parameter]):
                state["step"] = torch.zeros((), device=local(parameter).device)
                state["exp_avg"] = torch.zeros_like(parameter.detach())
                state["exp_avg_sq"] = torch.zeros_like(parameter.detach())
            tensors |= {f"{key}/{name}": value for key, value in state.items()}
        return tensors

    @torch.no_grad()
    def prepare(self, divisor: float) -> float:
        """Divides and clips the summed gradient, and returns its norm before clipping."""
        for parameter in self._parameters:
            if parameter.grad is None:
                # Skipped work is a gradient of zero: momentum and decay still act.
                parameter.grad = torch.zeros_like(parameter)
        gradients = [local(each.grad) for each in self._parameters if each.grad is not None]
        replicas = self._mesh.add_replicas(gradients)
        squares = torch.stack([each.flatten().dot(each.flatten()) for each in gradients])
        # Every rank gets the same norm, so all skip a step or none does.
        norm = math.sqrt(self._mesh.all_reduce([squares.sum().item()])[0] / replicas) / divisor
        if math.isfinite(norm):
            clip = max(1.0, (norm + 1e-6) / self._max_norm) if self._max_norm else 1.0
            torch._foreach_div_(gradients, divisor * clip)
        return norm

    def step(self, lr: float | None) -> None:
        """Applies the prepared gradient. Without a rate it is dropped, and nothing changes."""
        if lr is not None:
            for group in self._adam.param_groups:
                group["lr"] = lr
            self._adam.step()
        self._adam.zero_grad()
