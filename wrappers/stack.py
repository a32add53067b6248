"""The wrapper stack that training and evaluation share."""

from typing import Any

import gymnasium as gym

from wrappers.episode_statistics import RawStatistics, ShapedReturn
from wrappers.step_penalty import StepPenalty
from wrappers.timeout_as_termination import TimeoutAsTermination
from wrappers.types import Env

MOUNTAIN_CAR = "MountainCarContinuous-v0"


def make_env(
    env_id: str = MOUNTAIN_CAR,
    *,
    step_penalty: float = 0.1,
    max_episode_steps: int | None = 300,
    timeout_is_terminal: bool = False,
    timeout_bonus: float = 0.0,
    render_mode: str | None = None,
) -> Env:
    """Create a wrapped environment. The defaults give the article's task.

    :param env_id: Gymnasium environment ID.
    :param step_penalty: Subtracted from the reward of each non-terminal step.
    :param max_episode_steps: Time limit, or None for the registered one.
    :param timeout_is_terminal: Whether to report truncation as termination, as the article's
        listing does.
    :param timeout_bonus: Added to the reward on truncation, if `timeout_is_terminal`.
    :param render_mode: Passed to `gymnasium.make`.
    :return: The wrapped environment.
    :raises ValueError: If `step_penalty` is negative or not finite.

    >>> env = make_env()
    >>> _ = env.reset(seed=0)
    >>> *_, terminated, truncated, info = [env.step([0.0]) for _ in range(300)][-1]
    >>> terminated, truncated, round(info["totals"]["shaped_return"], 6), info["is_success"]
    (False, True, -30.0, False)
    """
    kwargs: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    # Pass the time limit to `gym.make`: an outer `TimeLimit` cannot extend the registered one.
    env = gym.make(env_id, max_episode_steps=max_episode_steps, disable_env_checker=True, **kwargs)
    return add_wrappers(env, step_penalty, timeout_is_terminal, timeout_bonus)


def add_wrappers(
    env: Env, step_penalty: float, timeout_is_terminal: bool = False, timeout_bonus: float = 0.0
) -> Env:
    """Apply the wrappers to an environment that already has its time limit.

    From inner to outer: `RawStatistics`, `TimeoutAsTermination`, `StepPenalty`, `ShapedReturn`.
    `RawStatistics` is innermost so that it never counts a truncation as a success.

    :param env: Environment to wrap.
    :param step_penalty: Subtracted from the reward of each non-terminal step.
    :param timeout_is_terminal: Whether to report truncation as termination.
    :param timeout_bonus: Added to the reward on truncation, if `timeout_is_terminal`.
    :return: The wrapped environment.
    """
    spec = env.unwrapped.spec
    env = RawStatistics(env, terminates_at_goal=spec is not None and spec.id == MOUNTAIN_CAR)
    if timeout_is_terminal:
        env = TimeoutAsTermination(env, timeout_bonus)
    if step_penalty:
        env = StepPenalty(env, step_penalty)
    return ShapedReturn(env)
