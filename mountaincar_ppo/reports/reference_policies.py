"""Returns and heatmaps of the optimal and simple policies, for tasks with `TaskMetadata`.

They take seconds to compute and do not depend on any run, so they are cached in `__pycache__`,
keyed by the source code and the Gymnasium version.
"""

import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import wrappers
from mountaincar_ppo.envs.mountain_car import StateGrid, TaskMetadata
from mountaincar_ppo.envs.policy_evaluation import (
    EVALUATION_SEED,
    Policy,
    evaluate_policy,
    run_episodes,
)
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import Array, Arrays
from mountaincar_ppo.runs.run import read_arrays

RESOLUTION = 100  # grid points per axis
CACHE_DIRECTORY = Path(__file__).with_name("__pycache__")
OPTIMAL_POLICY_LABEL = "optimal policy"


class ActionHeatmap(NamedTuple):
    """A policy's action in each state of the grid, and its first evaluation episode."""

    actions: Array
    trajectory: Array
    shaped_return: Array


class ReferenceReturns(NamedTuple):
    """The evaluation of a task's reference policies."""

    returns: dict[str, float]  # by policy label
    method: str  # describes how the optimal policy was computed
    optimal_heatmap: ActionHeatmap

    @property
    def optimal_return(self) -> float:
        return self.returns[OPTIMAL_POLICY_LABEL]


def get_reference_returns(task: Task, metadata: TaskMetadata, n_episodes: int) -> ReferenceReturns:
    """Evaluate the reference policies on `n_episodes` of `task`, or load the cached result."""
    compute = partial(_evaluate_reference_policies, task, metadata, n_episodes)
    arrays = _load_or_compute(repr((task, n_episodes)), compute)
    returns = dict(zip(arrays["labels"].tolist(), arrays["returns"].tolist(), strict=True))
    heatmap = ActionHeatmap._make(arrays[name] for name in ActionHeatmap._fields)
    return ReferenceReturns(returns, arrays["method"].item(), heatmap)


def get_optimal_values(
    env: str, metadata: TaskMetadata, step_penalty: float, gamma: float
) -> Array:
    """Compute the optimal discounted value of each grid state, or load the cached result."""

    def compute_values() -> Arrays:
        policy = metadata.solve_discounted(step_penalty, gamma)
        return {"values": policy.get_values_and_actions(get_grid_states(metadata.state_grid))[:, 0]}

    return _load_or_compute(repr((env, step_penalty, gamma)), compute_values)["values"]


def compute_action_heatmap(policy: Policy, task: Task, grid: StateGrid) -> ActionHeatmap:
    """Compute the deterministic actions of `policy` on `grid`, and run one episode of `task`."""
    actions, _ = policy.predict(get_grid_states(grid), deterministic=True)
    states: list[Array] = []
    with task.make() as env:
        (episode,) = run_episodes(
            policy,
            [env],
            EVALUATION_SEED,
            on_observations=lambda batch: states.append(batch[0].copy()),
        )
    return ActionHeatmap(actions, np.array(states), np.array(episode.shaped_return))


def get_grid_states(grid: StateGrid) -> Array:
    """Return the states of `grid` in row-major order, with shape (RESOLUTION ** 2, 2)."""
    left, right, bottom, top = grid.extent
    xs, ys = np.meshgrid(np.linspace(left, right, RESOLUTION), np.linspace(bottom, top, RESOLUTION))
    return np.column_stack([xs.ravel(), ys.ravel()])


def _evaluate_reference_policies(task: Task, metadata: TaskMetadata, n_episodes: int) -> Arrays:
    optimal_policy = metadata.solve(task)
    policies = {OPTIMAL_POLICY_LABEL: optimal_policy, **metadata.simple_policies}
    returns = [
        evaluate_policy(policy, task, n_episodes).shaped_return for policy in policies.values()
    ]
    return compute_action_heatmap(optimal_policy, task, metadata.state_grid)._asdict() | {
        "labels": np.array(list(policies)),
        "returns": np.array(returns),
        "method": np.array(optimal_policy.describe()),
    }


def _load_or_compute(key: str, compute: Callable[[], Arrays]) -> Arrays:
    """Load the arrays cached under `key`. Compute them if the file is missing or corrupt."""
    packages = Path(__file__).parents[1] / "envs", Path(wrappers.__file__).parent
    sources = [Path(__file__)]
    sources += [path for package in packages for path in sorted(package.rglob("*.py"))]
    checksum = zlib.crc32(b"".join(map(Path.read_bytes, sources)) + gym.__version__.encode())
    key_hash = sha256(key.encode()).hexdigest()[:16]
    path = CACHE_DIRECTORY / f"references_{checksum:08x}_{key_hash}.npz"
    with suppress(InputError):
        return read_arrays(path)
    arrays: dict[str, Any] = compute()
    with suppress(OSError):  # The installation may be read-only.
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        np.savez(path, allow_pickle=False, **arrays)
    return arrays
