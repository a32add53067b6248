"""Reproduces a bug in the article's listing, so that its effect can be measured."""

from typing import Any, override

from gymnasium.utils import RecordConstructorArgs

from wrappers.types import Env, StepResult, Wrapper


class TimeoutAsTermination(Wrapper, RecordConstructorArgs):
    """Report truncation as termination, and add `bonus` to the reward of that step.

    The algorithm then uses a value of zero for the last state instead of bootstrapping.

    :param env: Environment to wrap.
    :param bonus: Added to the reward on truncation.

    >>> import gymnasium as gym
    >>> env = TimeoutAsTermination(gym.make("MountainCarContinuous-v0", max_episode_steps=1), 100)
    >>> _ = env.reset(seed=0)
    >>> env.step([0.0])[1:4]
    (100.0, True, False)
    """

    def __init__(self, env: Env, bonus: float = 0.0) -> None:
        RecordConstructorArgs.__init__(self, bonus=bonus)
        super().__init__(env)
        self._bonus = bonus

    @override
    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if truncated and not terminated:
            return observation, float(reward) + self._bonus, True, False, info
        return observation, reward, terminated, truncated, info
