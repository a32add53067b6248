"""A reward wrapper for potential-based shaping with the car's mechanical energy.

    python train.py --hyperparams "env_wrapper:{examples.energy_shaping.EnergyShaping: {weight: 5}}"

The bonus is γ Φ(s′) − Φ(s) for a potential Φ. Its discounted sum over an episode does not depend
on the actions, so the reward is denser and the optimal policy is unchanged (Ng, Harada and Russell,
1999).
"""

import math
from typing import Any, SupportsFloat

import gymnasium as gym

GRAVITY = 0.0025  # In Mountain Car, the height is sin(3x) and the acceleration −GRAVITY × cos(3x).


class EnergyShaping(gym.Wrapper[Any, Any, Any, Any]):
    """Adds a bonus for the energy that the car gains.

    :param env: A Mountain Car environment.
    :param weight: The potential difference between the valley and the hilltop.
    :param gamma: The discount factor of the algorithm.
    """

    def __init__(self, env: gym.Env[Any, Any], weight: float = 10.0, gamma: float = 0.99) -> None:
        super().__init__(env)
        self.weight = weight
        self.gamma = gamma
        self._previous_potential = 0.0

    def compute_potential(self, observation: Any) -> float:
        """Return Φ: the sum of kinetic and potential energy, scaled by `weight`."""
        position, velocity = map(float, observation)
        energy = velocity**2 / 2 + GRAVITY / 3 * (math.sin(3 * position) + 1)
        return self.weight * energy / (2 * GRAVITY / 3)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        self._previous_potential = self.compute_potential(observation)
        return observation, info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        # A terminal state has potential 0. A truncated episode does not end in a terminal state.
        potential = 0.0 if terminated else self.compute_potential(observation)
        bonus = self.gamma * potential - self._previous_potential
        self._previous_potential = potential
        return observation, float(reward) + bonus, terminated, truncated, info
