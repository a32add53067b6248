"""Generalized advantage estimation (Schulman et al., 2016)."""

import numpy as np

from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.numerics.jit import jit_cached


def compute_gae(
    rewards: Array,
    values: Array,
    dones: Array,
    terminal_values: Array,
    gamma: float,
    gae_lambda: float,
) -> Array:
    """Compute the advantage of each step. The recursion restarts at each episode boundary.

        δₜ = rₜ + γ V(sₜ₊₁) − V(sₜ);   Aₜ = δₜ + γλ Aₜ₊₁

    :param rewards: Shape (n_steps, n_envs).
    :param values: Shape (n_steps + 1, n_envs).
    :param dones: Whether each step terminated or truncated its episode, shape (n_steps, n_envs).
    :param terminal_values: V(sₜ₊₁) where `dones` is set, since `values[t + 1]` then belongs to the
        next episode. It is 0 after a termination, and V(terminal observation) after a truncation:
        the time limit is not part of the task, so 0 would bias the values of ordinary states.
    :param gamma: Discount factor γ.
    :param gae_lambda: Bias-variance trade-off λ.
    :return: Advantages of shape (n_steps, n_envs).
    """
    advantages = np.empty(rewards.shape, np.float32)
    _compute_gae(rewards, values, dones, terminal_values, gamma, gae_lambda, advantages)
    return advantages


@jit_cached
def _compute_gae(
    rewards: Array,
    values: Array,
    dones: Array,
    terminal_values: Array,
    gamma: float,
    gae_lambda: float,
    advantages: Array,
) -> None:
    """Fill `advantages`, from the last step to the first."""
    n_steps, n_envs = rewards.shape
    for env_index in range(n_envs):
        advantage = 0.0
        for t in range(n_steps - 1, -1, -1):
            next_value = values[t + 1, env_index]
            if dones[t, env_index]:
                next_value = terminal_values[t, env_index]
                advantage = 0.0
            delta = rewards[t, env_index] + gamma * next_value - values[t, env_index]
            advantage = delta + gamma * gae_lambda * advantage
            advantages[t, env_index] = advantage
