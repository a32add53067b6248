"""An environment with a fixed CPU time per step: `benchmarks.slow_env:Slow-v0`."""

import time
from typing import Any

import gymnasium as gym
import numpy as np

from wrappers.types import ResetResult, StepResult


class Slow(gym.Env[Any, Any]):
    """A noisy linear system with 8 states and 2 actions. Each step takes `milliseconds` of CPU."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (8,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, milliseconds: float = 0.3) -> None:
        self._seconds_per_step = milliseconds / 1000

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        super().reset(seed=seed)
        self._state = self.np_random.standard_normal(8)
        return self._state.astype(np.float32), {}

    def step(self, action: Any) -> StepResult:
        start = time.thread_time()
        noise = self.np_random.normal(0, 0.02, 8)
        self._state = 0.9 * self._state + 0.1 * action.repeat(4) + noise
        result = self._state.astype(np.float32), -float(self._state @ self._state), False, False
        while time.thread_time() - start < self._seconds_per_step:
            pass
        return *result, {}


gym.register("Slow-v0", f"{__name__}:Slow", max_episode_steps=500)
