"""A custom environment with `Dict` observations of any size, whose steps take no time."""

from typing import Any

import gymnasium as gym
import numpy as np

type Observation = dict[str, Any]


class DictEnv(gym.Env[Observation, Any]):
    """Rewards the action that equals the observation's `target`.

    :param size: The number of constant values in the observation's `padding`.
    """

    def __init__(self, size: int = 10) -> None:
        self.action_space = gym.spaces.Discrete(3)
        self.observation_space = gym.spaces.Dict(
            target=gym.spaces.Discrete(3), padding=gym.spaces.Box(-1, 1, (size,))
        )
        self._padding = np.zeros(size, np.float32)
        self._target = 0

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        return self._sample_observation(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        reward = float(action == self._target)
        return self._sample_observation(), reward, False, False, {}

    def _sample_observation(self) -> Observation:
        self._target = int(self.np_random.integers(3))
        return {"target": self._target, "padding": self._padding}


gym.register("Dict-v0", f"{__name__}:DictEnv", max_episode_steps=50)
