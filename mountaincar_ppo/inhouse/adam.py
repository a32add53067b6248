"""Gradient clipping and the Adam optimizer (Kingma and Ba, 2015), on flat parameter vectors."""

import math
from typing import NamedTuple

import numpy as np
from numpy import float32

from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.numerics.jit import jit_internal

BETA1, BETA2 = 0.9, 0.999


class Adam(NamedTuple):
    """The optimizer's state."""

    moments: Array  # m and v, shape (2, n_parameters)
    step_count: Array  # shape (1,), so that compiled code can increment it
    eps: float

    @classmethod
    def create(cls, n_parameters: int, eps: float) -> Adam:
        """Create the state before the first step."""
        return cls(np.zeros((2, n_parameters), float32), np.zeros(1, np.int64), eps)


@jit_internal
def apply_adam_step(adam: Adam, parameters: Array, gradient: Array, learning_rate: float) -> None:
    """Update `parameters` (θ) and `adam` in place from `gradient` (g).

        m ← β₁ m + (1 − β₁) g;   v ← β₂ v + (1 − β₂) g²;   θ ← θ − learning_rate m̂ / (√v̂ + eps)

    Both moments start at zero; m̂ = m / (1 − β₁ᵗ) and v̂ = v / (1 − β₂ᵗ) correct that bias.
    """
    adam.step_count[0] += 1
    t = adam.step_count[0]
    eps = float32(adam.eps)
    step_size = float32(learning_rate / (1 - math.pow(BETA1, t)))
    bias_correction = float32(1 / math.sqrt(1 - math.pow(BETA2, t)))
    m, v = adam.moments[0], adam.moments[1]
    for i in range(len(parameters)):
        g = gradient[i]
        m[i] += float32(1 - BETA1) * (g - m[i])
        v[i] += float32(1 - BETA2) * (g * g - v[i])
        parameters[i] -= step_size * m[i] / (math.sqrt(v[i]) * bias_correction + eps)


@jit_internal
def clip_grad_norm(gradient: Array, max_norm: float) -> None:
    """Scale `gradient` in place so that its L2 norm is at most `max_norm`."""
    squared_norm = 0.0
    for i in range(len(gradient)):
        squared_norm += np.float64(gradient[i]) ** 2
    scale = float32(max_norm / (math.sqrt(squared_norm) + 1e-6))
    if scale < 1:
        for i in range(len(gradient)):
            gradient[i] *= scale
