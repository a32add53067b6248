"""The article's reward shaping."""

import math
from typing import Any, override

from gymnasium.utils import RecordConstructorArgs

from wrappers.types import Env, StepResult, Wrapper


class StepPenalty(Wrapper, RecordConstructorArgs):
    """Subtract `penalty` from the reward of every step that does not terminate the episode.

    Truncation is not termination, so the penalty also applies to a truncated step.

    :param env: Environment to wrap.
    :param penalty: Amount to subtract.
    :raises ValueError: If `penalty` is negative or not finite.

    >>> import gymnasium as gym
    >>> env = StepPenalty(gym.make("MountainCarContinuous-v0"), 0.1)
    >>> _ = env.reset(seed=0)
    >>> env.step([0.0])[1]
    -0.1
    """

    def __init__(self, env: Env, penalty: float = 0.1) -> None:
        if not 0 <= penalty < math.inf:
            raise ValueError(f"penalty must be finite and non-negative, got {penalty}")
        RecordConstructorArgs.__init__(self, penalty=penalty)
        super().__init__(env)
        self._penalty = penalty

    @override
    def step(self, action: Any) -> StepResult:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not terminated:
            reward = float(reward) - self._penalty
        return observation, reward, terminated, truncated, info


def shaped_return(raw_return: Any, penalty: float, length: Any, terminated: Any) -> Any:
    """Compute the return of an episode under `StepPenalty`, elementwise for arrays.

    :param raw_return: Return without the penalty.
    :param penalty: Penalty per step.
    :param length: Number of steps.
    :param terminated: Whether the episode terminated, which exempts its last step.
    :return: The shaped return.

    >>> shaped_return(100.0, 0.5, length=21, terminated=True)
    90.0
    """
    return raw_return - penalty * (length - terminated)
