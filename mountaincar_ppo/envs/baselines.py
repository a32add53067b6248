"""The baselines of a task: the random policy's return and the registered reward threshold."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from mountaincar_ppo import processes
from mountaincar_ppo.envs.caller_context import Definitions
from mountaincar_ppo.envs.file_redirection import import_env_for_evaluation
from mountaincar_ppo.envs.info_metrics import wrap_info_metrics
from mountaincar_ppo.envs.policy_evaluation import EvaluationResult, evaluate_policy
from mountaincar_ppo.envs.spaces import get_bounds, scale_uniform_samples
from mountaincar_ppo.envs.subproc_env import EnvWorkerPool
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.numerics.arrays import Array, require_finite
from wrappers.types import Env

ACTION_BLOCK_SIZE = 64  # steps of random actions that are sampled at once


class Baseline(NamedTuple):
    """The baselines of one task. An unknown value is None."""

    random: EvaluationResult | None = None
    threshold: float | None = None  # the registered `reward_threshold`
    registered_limit: int | None = None  # the registered `max_episode_steps`

    def get_threshold(self, time_limit: int | None) -> float | None:
        """Return the reward threshold, unless it was registered for another `time_limit`."""
        return self.threshold if self.registered_limit in (None, time_limit) else None


def measure_baseline(task: Task, n_episodes: int, workers: EnvWorkerPool | None = None) -> Baseline:
    """Evaluate uniformly random actions on the first evaluation episodes.

    :param task: The task.
    :param n_episodes: The number of episodes.
    :param workers: The processes to use. The default is the calling one.
    :return: The baselines. Their `random` is None if the evaluation fails.
    """
    try:
        result = _evaluate_random_policy(task, n_episodes, workers)
        require_finite(np.array(result.shaped_return), "its rewards")
    except Exception:  # A package may be missing, or random actions may break the environment.
        result = None
    return Baseline(result, task.spec.reward_threshold, task.spec.max_episode_steps)


@cache
def get_builtin_baseline(task: Task, n_episodes: int) -> Baseline:
    """Return the baseline of a built-in task, or an empty one if it would run untrusted code."""
    if task.is_custom or task.env_kwargs:
        return Baseline()
    with create_evaluation_workers(task) as workers:
        return measure_baseline(task, n_episodes, workers)


def create_evaluation_workers(task: Task, vec_env: str | None = None) -> EnvWorkerPool:
    """Return the processes that evaluate `task` outside a run: one, or one per core."""
    if vec_env == "subproc":  # Spawned, because this process has run the user's code.
        initializer = partial(
            _register_env, task.env, Definitions.capture(task.env, task.env_wrapper)
        )
        return EnvWorkerPool(processes.count_cores(), initializer, "spawn", finalize=True)
    can_fork = processes.get_start_method() == "fork"  # Spawning costs more than it saves.
    uses_spare_cores = vec_env is None and task.uses_spare_cores and can_fork
    return EnvWorkerPool(processes.count_cores() if uses_spare_cores else 1)


def _register_env(env_id: str, definitions: Definitions) -> None:
    definitions.load()
    import_env_for_evaluation(env_id)


def check_info_keywords(task: Task, keywords: Sequence[str]) -> None:
    """Raise `InputError` unless the last `info` of one random episode has all `keywords`."""
    _evaluate_random_policy(task, 1, keywords=keywords)


def _evaluate_random_policy(
    task: Task, n_episodes: int, workers: EnvWorkerPool | None = None, keywords: Sequence[str] = ()
) -> EvaluationResult:
    policy = _RandomPolicy()
    env_fn = partial(policy.make_env, task, keywords)
    return evaluate_policy(policy, task, n_episodes, workers=workers, env_fn=env_fn)


class _RandomPolicy:
    """Uniformly random actions. Each episode has its own generator, so batching changes nothing."""

    def __init__(self) -> None:
        self._n_episodes = 0

    def make_env(self, task: Task, keywords: Sequence[str]) -> Env:
        """Create an instance with a constant observation, so that any observation space works."""
        env = wrap_info_metrics(task.make(), keywords)
        self._action_space: Any = env.action_space
        observation = np.zeros(1, np.float32)
        return gym.wrappers.TransformObservation(env, lambda _: observation, gym.spaces.Box(-1, 1))

    def predict(
        self, observation: Array, state: Any = None, *, deterministic: bool = False
    ) -> tuple[Array, Any]:
        """Draw one action per episode. The state is an iterator over batches of actions."""
        if state is None:
            state = self._iter_actions(range(self._n_episodes, self._n_episodes + len(observation)))
            self._n_episodes += len(observation)
        return next(state), state

    def _iter_actions(self, episode_indices: range) -> Iterator[Array]:
        low, high = get_bounds(self._action_space)
        rngs = [np.random.default_rng(index) for index in episode_indices]
        while True:
            samples = np.stack(
                [rng.random((ACTION_BLOCK_SIZE, *low.shape)) for rng in rngs], axis=1
            )
            yield from scale_uniform_samples(samples, low, high)
