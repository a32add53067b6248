"""The optimal Mountain Car policy, computed by value iteration on a grid.

    V(s) = max over a of  −0.1 a² + (100 if s′ is at the goal, else γ V(s′) − step_penalty)

The solver reimplements the dynamics. Its policy is evaluated in Gymnasium like any other, so an
error here can only lower the reported return.
"""

import math
from functools import lru_cache
from itertools import pairwise

import numpy as np

from mountaincar_ppo.envs.mountain_car import GOAL_POSITION, MAX_POSITION, MAX_SPEED, MIN_POSITION
from mountaincar_ppo.envs.policy_evaluation import SELECTION_SEED, evaluate_policy
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.numerics.arrays import Array
from mountaincar_ppo.numerics.jit import jit_cached, jit_internal

GRID_SIZE = 500
PLOT_GRID_SIZE = 150
N_SOLVER_ACTIONS = 21
N_POLICY_ACTIONS = 201
TOLERANCE = 1e-3
MAX_SWEEPS = 2000
MAX_FINITE_HORIZON = 150  # each step of the horizon needs one grid in memory


class ValueIterationPolicy:
    """The greedy policy of the optimal value function, which the constructor computes.

    :param step_penalty: Cost of each step that does not reach the goal.
    :param horizon: Episode length for backward induction, after which `values[k]` is the value
        with k steps remaining. With None, one stationary value function is computed.
    :param gamma: Discount factor.
    :param grid_size: Number of grid points along each of position and velocity.
    """

    def __init__(
        self,
        step_penalty: float,
        horizon: int | None = None,
        gamma: float = 1.0,
        grid_size: int = GRID_SIZE,
    ) -> None:
        self.step_penalty = step_penalty
        self.horizon = horizon
        self.gamma = gamma
        self.values = np.zeros((horizon or 1, grid_size, grid_size), np.float32)
        if horizon:
            for next_values, values in pairwise(self.values):
                _update_values(next_values, values, step_penalty, gamma)
        else:
            values = self.values[0]
            values.fill(-step_penalty * 1000)
            for _ in range(MAX_SWEEPS):
                if _update_values(values, values, step_penalty, gamma) < TOLERANCE:
                    break

    def get_values_and_actions(self, states: Array, elapsed_steps: int = 0) -> Array:
        """Compute the optimal value and action of each state by a one-step lookahead.

        :param states: Rows of (position, velocity).
        :param elapsed_steps: Steps since the start of the episode.
        :return: Rows of (value, action).
        """
        next_values = self.values[max(0, len(self.values) - 1 - elapsed_steps)]
        result = np.empty((len(states), 2))
        _evaluate_states(next_values, self.step_penalty, self.gamma, states.astype(float), result)
        return result

    def predict(
        self, observation: Array, state: int | None = None, *, deterministic: bool = False
    ) -> tuple[Array, int]:
        """Return the optimal actions and the next `state`, which counts the elapsed steps."""
        elapsed_steps = state or 0
        actions = self.get_values_and_actions(observation, elapsed_steps)[:, 1:]
        return actions.astype(np.float32), elapsed_steps + 1

    def describe(self) -> str:
        """Describe the method for the report."""
        stopping_rule = f"to a tolerance of {TOLERANCE}"
        if self.horizon:
            stopping_rule = "by backward induction from the time limit"
        return (
            f"value iteration on a {GRID_SIZE}×{GRID_SIZE} grid with {N_SOLVER_ACTIONS} actions and"
            f" a step penalty of {self.step_penalty:.2g}, {stopping_rule};"
            f" evaluated in Gymnasium with the best of {N_POLICY_ACTIONS} actions"
        )


@lru_cache(4)
def solve_discounted(step_penalty: float, gamma: float) -> ValueIterationPolicy:
    """Solve the discounted infinite-horizon task, for plots only.

    A coarse grid gives the same plot in a tenth of the time.

    :param step_penalty: Cost of each step that does not reach the goal.
    :param gamma: Discount factor.
    :return: The optimal policy on the coarse grid.
    """
    return ValueIterationPolicy(step_penalty, None, gamma, PLOT_GRID_SIZE)


@lru_cache(4)
def solve_task(task: Task) -> ValueIterationPolicy:
    """Compute the optimal policy of a Mountain Car task.

    A short time limit is solved exactly, and a long one is approximated by a step penalty. A force
    a reaches the goal in about 80 / a steps, and the optimal a is near √(10 × step penalty). If
    the task's penalty is too small to reach the goal in time, higher penalties are tried.

    :param task: Step penalty and time limit.
    :return: The policy with the highest return on `task`.
    """
    horizon = min(task.max_episode_steps or 999, 999)
    if horizon <= MAX_FINITE_HORIZON:
        return ValueIterationPolicy(task.step_penalty, horizon)
    penalties = {max(task.step_penalty, scale / horizon**2) for scale in (900, 500, 300)}
    if len(penalties) == 1:
        return ValueIterationPolicy(penalties.pop())
    return max(
        map(ValueIterationPolicy, sorted(penalties)),
        key=lambda policy: evaluate_policy(policy, task, seed=SELECTION_SEED).shaped_return,
    )


@jit_cached
def _update_values(next_values: Array, values: Array, step_penalty: float, gamma: float) -> float:
    """Fill `values` by one Bellman backup of `next_values`, and return the largest change.

    The two may be the same array. Sweeping against the direction of motion then converges fastest.
    """
    grid_size = len(values)
    middle = grid_size // 2
    max_change = 0.0
    for is_moving_right in (True, False):
        velocity_indices = range(middle, grid_size) if is_moving_right else range(middle)
        for offset in range(grid_size):
            i = grid_size - 1 - offset if is_moving_right else offset
            for j in velocity_indices:
                position = MIN_POSITION + (MAX_POSITION - MIN_POSITION) * i / (grid_size - 1)
                velocity = MAX_SPEED * (2 * j / (grid_size - 1) - 1)
                value, _ = _find_best_action(
                    next_values, step_penalty, gamma, position, velocity, N_SOLVER_ACTIONS
                )
                max_change = max(max_change, abs(value - values[i, j]))
                values[i, j] = value
    return max_change


@jit_cached
def _evaluate_states(
    values: Array, step_penalty: float, gamma: float, states: Array, result: Array
) -> None:
    """Fill `result` with the optimal value and action of each row of `states`."""
    for i in range(len(states)):
        result[i, 0], result[i, 1] = _find_best_action(
            values, step_penalty, gamma, states[i, 0], states[i, 1], N_POLICY_ACTIONS
        )


@jit_internal
def _find_best_action(
    values: Array,
    step_penalty: float,
    gamma: float,
    position: float,
    velocity: float,
    n_actions: int,
) -> tuple[float, float]:
    """Return the highest Q-value among `n_actions` evenly spaced actions, and its action."""
    unforced_velocity = velocity - 0.0025 * math.cos(3 * position)
    best_value, best_action = -1e30, 0.0
    max_index = len(values) - 1
    for action_index in range(n_actions):
        action = 2 * action_index / (n_actions - 1) - 1
        next_velocity = min(max(unforced_velocity + 0.0015 * action, -MAX_SPEED), MAX_SPEED)
        next_position = min(max(position + next_velocity, MIN_POSITION), MAX_POSITION)
        if next_position == MIN_POSITION and next_velocity < 0:
            next_velocity = 0.0
        next_value = 100.0
        if next_position < GOAL_POSITION or next_velocity < 0:
            # Bilinear interpolation between the four nearest grid points.
            row = (next_position - MIN_POSITION) * (max_index / (MAX_POSITION - MIN_POSITION))
            column = (next_velocity + MAX_SPEED) * (max_index / (2 * MAX_SPEED))
            i, j = min(int(row), max_index - 1), min(int(column), max_index - 1)
            lower = values[i, j] + (column - j) * (values[i, j + 1] - values[i, j])
            upper = values[i + 1, j] + (column - j) * (values[i + 1, j + 1] - values[i + 1, j])
            next_value = gamma * (lower + (row - i) * (upper - lower)) - step_penalty
        value = next_value - 0.1 * action * action
        if value > best_value:
            best_value, best_action = value, action
    return best_value, best_action
