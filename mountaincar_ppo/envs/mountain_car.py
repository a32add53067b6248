"""Mountain Car's constants, the article's task, and the metadata for reports and lockstep."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any, NamedTuple, Protocol

import numpy as np

from mountaincar_ppo.envs.policy_evaluation import FunctionPolicy, Policy
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.numerics.arrays import Array
from wrappers.stack import MOUNTAIN_CAR
from wrappers.types import Env, ResetResult, Wrapper

MIN_POSITION, MAX_POSITION = -1.2, 0.6
GOAL_POSITION = 0.45
MAX_SPEED = 0.07

ARTICLE_TASK = Task(MOUNTAIN_CAR, step_penalty=0.1, max_episode_steps=300)
TARGET_RETURN = 70  # the lowest return that the article counts as learned
# About the spread between seeds of `default`, and under 2% of the difference between the returns
# of the zero-action policy and the optimal one.
EQUIVALENCE_MARGIN = 2.0
MIN_STEPS_TO_GOAL = 67  # of the fastest policy, from the worst initial state

ZERO_ACTION_POLICY = FunctionPolicy(lambda states: np.zeros((len(states), 1)))
VELOCITY_SIGN_POLICY = FunctionPolicy(lambda states: np.where(states[:, 1:] > 0, 1.0, -1.0))


class AlternateStartNearGoal(Wrapper):
    """Starts every other episode near the goal, which an untrained policy seldom reaches."""

    def __init__(self, env: Env) -> None:
        super().__init__(env)
        self._starts_near_goal = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> ResetResult:
        """Reset the environment, and move the car on every other call."""
        observation, info = self.env.reset(seed=seed, options=options)
        self._starts_near_goal = not self._starts_near_goal
        if self._starts_near_goal:
            observation[:] = 0.3, 0.04
            vars(self.unwrapped)["state"] = observation.copy()
        return observation, info


class OptimalPolicy(Policy, Protocol):
    """A policy that also provides the optimal value function."""

    def get_values_and_actions(self, states: Array) -> Array:
        """Return one row of (optimal value, optimal action) for each state."""

    def describe(self) -> str:
        """Describe the method for the report."""


class StateGrid(NamedTuple):
    """The axes of a two-dimensional state space, for heatmaps."""

    labels: tuple[str, str]
    extent: tuple[float, float, float, float]  # left, right, bottom, top
    goal: float  # its coordinate on the first axis


class TaskMetadata(NamedTuple):
    """Properties of an environment that Gymnasium's registry does not provide."""

    target_return: float  # a training curve that reaches this has learned
    margin: float  # the equivalence margin for a difference in return
    min_steps_to_goal: int  # under a shorter time limit, no policy always succeeds
    simple_policies: Mapping[str, Policy]
    solve: Callable[[Task], OptimalPolicy]
    solve_discounted: Callable[[float, float], OptimalPolicy]  # takes (step_penalty, gamma)
    state_grid: StateGrid
    action_name: str  # of its one action, which lies within ±1
    wrap_to_force_termination: Callable[[Env], Env]  # even under an untrained policy


def get_task_metadata(task: Task) -> TaskMetadata | None:
    """Return the metadata of unmodified Mountain Car, or None for any other environment."""
    if task.env == ARTICLE_TASK.env and not task.env_kwargs:
        return _MOUNTAIN_CAR_METADATA
    return None


def _import_solver() -> Any:
    """Import `value_iteration` on demand, because it loads Numba."""
    return import_module("mountaincar_ppo.envs.value_iteration")


_MOUNTAIN_CAR_METADATA = TaskMetadata(
    target_return=TARGET_RETURN,
    margin=EQUIVALENCE_MARGIN,
    min_steps_to_goal=MIN_STEPS_TO_GOAL,
    simple_policies={
        "push with the motion": VELOCITY_SIGN_POLICY,
        "do nothing": ZERO_ACTION_POLICY,
    },
    solve=lambda task: _import_solver().solve_task(task),
    solve_discounted=lambda penalty, gamma: _import_solver().solve_discounted(penalty, gamma),
    state_grid=StateGrid(
        labels=("Position (dotted: goal)", "Velocity"),
        extent=(MIN_POSITION, MAX_POSITION, -MAX_SPEED, MAX_SPEED),
        goal=GOAL_POSITION,
    ),
    action_name="throttle",
    wrap_to_force_termination=AlternateStartNearGoal,
)
