"""A wrapper that makes a custom environment conform to Gymnasium's API."""

from typing import Any

import gymnasium as gym
import numpy as np

from mountaincar_ppo.envs.observations import is_image_space
from mountaincar_ppo.errors import InputError
from wrappers.types import Env, ResetResult, StepResult, Wrapper

RESET_REQUIREMENT = "reset(self, *, seed=None, options=None) must return (observation, info)"
STEP_REQUIREMENT = "step must return (observation, reward, terminated, truncated, info)"
INTEGER_SPACES = (gym.spaces.Discrete, gym.spaces.MultiDiscrete, gym.spaces.MultiBinary)


class CoerceEnvApi(Wrapper):
    """Converts actions and results to Gymnasium's types, and raises `InputError` if it cannot.

    Actions, observations and `info` are copied, because the environment may reuse or mutate them.

    :param env: The environment to wrap.
    :param cast_to_float: Whether an integer `Box` becomes float32, so that outer wrappers may scale
        its observations. An image keeps its dtype, by which it is recognized.
    """

    def __init__(self, env: Env, cast_to_float: bool = True) -> None:
        super().__init__(env)
        self._declared_space = space = env.observation_space
        if not isinstance(space, gym.spaces.Box) or not cast_to_float or is_image_space(space):
            return
        if space.dtype not in (np.float32, np.float64):
            low, high = space.low.astype(np.float32), space.high.astype(np.float32)
            self.observation_space = gym.spaces.Box(low, high)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        """Reset the environment, and convert its observation and `info`."""
        gym.Env.reset(self.unwrapped, seed=seed)  # Its `reset` may not call `super().reset`.
        try:
            result = self.env.reset(seed=seed, options=options)
        except TypeError as error:
            if "reset() got an unexpected keyword" in str(error):
                raise _create_old_api_error(RESET_REQUIREMENT) from None
            raise
        match result:
            case [observation, dict() | None as info]:
                return self._convert_observation(observation), dict(info or {})
        raise _create_old_api_error(RESET_REQUIREMENT)

    def step(self, action: Any) -> StepResult:
        """Step the environment with a clipped copy of `action`, and convert its results."""
        space: Any = self.action_space
        if isinstance(space, gym.spaces.Box):
            # Clip in the space's dtype: a float64 bound may lie inside its float32 rounding.
            action = np.minimum(np.maximum(np.asarray(action, space.dtype), space.low), space.high)
        elif isinstance(space, INTEGER_SPACES):
            action = np.array(action, space.dtype)[()]  # For `Discrete`, a hashable scalar.
        match self.env.step(action):
            case [observation, reward, terminated, truncated, dict() | None as info]:
                observation = self._convert_observation(observation)
                reward = _convert_reward(reward)
                return observation, reward, bool(terminated), bool(truncated), dict(info or {})
        raise _create_old_api_error(STEP_REQUIREMENT)

    def _convert_observation(self, value: Any) -> Any:
        space: Any = self._declared_space
        if not isinstance(space, gym.spaces.Box):
            return value
        observation = np.array(value, self.observation_space.dtype)
        if observation.shape != space.shape:
            raise InputError(
                f"the observation has shape {observation.shape}, but observation_space has shape"
                f" {space.shape}"
            )
        if space.dtype.kind != "f" and (np.asarray(value).astype(space.dtype) != value).any():
            raise InputError(
                f"observation_space has dtype {space.dtype}, which cannot represent the"
                f" observation {value}; declare the space as float32"
            )
        return observation


def _convert_reward(reward: Any) -> float:
    if isinstance(reward, float):
        return float(reward)
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise InputError(f"the reward must be a scalar, got {reward!r:.60}")
    return float(array.item())


def _create_old_api_error(requirement: str) -> InputError:
    return InputError(f"the environment uses the old Gym API. In Gymnasium, {requirement}")
