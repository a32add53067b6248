"""Policy evaluation: the episode loop and its statistics."""

import gc
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple, Protocol

import numpy as np

from mountaincar_ppo.config.run_config import (
    CUSTOM_ENV_EVALUATION_EPISODES,
    EVALUATION_EPISODES,
    MAX_SEED,
    RunConfig,
)
from mountaincar_ppo.envs.info_metrics import wrap_info_metrics
from mountaincar_ppo.envs.subproc_env import AsyncStepDispatcher, EnvFactory, EnvWorkerPool
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.numerics.arrays import Array
from wrappers import TOTALS
from wrappers.types import Env

# Episode i starts from seed + i. The best model is selected and evaluated on different episodes.
SELECTION_SEED = 2 * MAX_SEED + 2
EVALUATION_SEED = 3 * MAX_SEED + 3
MAX_STORED_RETURNS = 100
MAX_CONCURRENT_ENVS = 100  # instances of a built-in environment that run concurrently
NO_METRICS: Mapping[str, float] = {}


class Policy(Protocol):
    """The interface of every policy that can be evaluated."""

    def predict(
        self, observation: Array, state: Any = None, *, deterministic: bool = False
    ) -> tuple[Array, Any]:
        """Return one action per row of `observation`, and the `state` for the next call."""


class FunctionPolicy(NamedTuple):
    """A policy defined by a function from a batch of observations to a batch of actions."""

    function: Callable[[Array], Array]

    def predict(
        self, observation: Array, state: Any = None, *, deterministic: bool = False
    ) -> tuple[Array, Any]:
        """Return the actions, and `state` unchanged."""
        return self.function(observation).astype(np.float32), state


class Episode(NamedTuple):
    """The totals of one episode. The field names and their order are a stored format."""

    shaped_return: float
    raw_return: float
    length: int
    success: bool | None
    info: Mapping[str, float] = NO_METRICS  # the values of the `info_keywords`

    @classmethod
    def from_totals(cls, totals: Mapping[str, Any]) -> Episode:
        """Create an episode from the wrappers' `info["totals"]`."""
        return cls(**{name: totals[name] for name in cls._fields if name in totals})


class EvaluationResult(NamedTuple):
    """Means and standard deviations over evaluation episodes. The fields are a stored format."""

    shaped_return: float
    raw_return: float
    length: float
    success_rate: float | None
    shaped_return_std: float
    raw_return_std: float
    length_std: float
    episodes: int
    info: Mapping[str, float] = NO_METRICS  # the mean of each of the `info_keywords`
    first_returns: tuple[float, ...] = ()  # for a paired comparison with the random policy

    @classmethod
    def from_episodes(cls, episodes: Sequence[Episode]) -> EvaluationResult:
        """Compute the statistics of `episodes`."""
        values = np.array(
            [[episode.shaped_return, episode.raw_return, episode.length] for episode in episodes]
        )
        means = values.mean(axis=0).tolist()
        stds = values.std(axis=0).tolist()
        success_rate = compute_success_rate([episode.success for episode in episodes])
        info = {key: fmean(episode.info[key] for episode in episodes) for key in episodes[0].info}
        first_returns = tuple(episode.shaped_return for episode in episodes[:MAX_STORED_RETURNS])
        return cls._make([*means, success_rate, *stds, len(episodes), info, first_returns])

    def to_row(self) -> dict[str, Any]:
        """Return a flat dictionary, in which the keyword `cost` has the key `info.cost`."""
        row = self._asdict()
        info = row.pop("info")
        del row["first_returns"]
        return row | {f"info.{keyword}": mean for keyword, mean in info.items()}

    @property
    def standard_error(self) -> float:
        """The standard error of the mean shaped return."""
        return self.shaped_return_std / math.sqrt(max(1, self.episodes - 1))


def compute_success_rate(outcomes: Sequence[bool | None]) -> float | None:
    """Return the fraction of True, counting None as a failure, or None if all are None."""
    if outcomes.count(None) == len(outcomes):
        return None
    return outcomes.count(True) / len(outcomes)


def get_default_eval_episodes(env_id: str) -> int:
    """Return the default number of evaluation episodes. A custom environment may be slow."""
    is_builtin_env = Task(env_id, 0, None).is_builtin_env
    return EVALUATION_EPISODES if is_builtin_env else CUSTOM_ENV_EVALUATION_EPISODES


class FinalResults(NamedTuple):
    """The final evaluations of a run."""

    training_task: EvaluationResult
    preset_task: EvaluationResult | None  # None if it equals the training task


def evaluate_final_policy(
    policy: Policy, config: RunConfig, workers: EnvWorkerPool | None = None
) -> FinalResults:
    """Evaluate a run's final policy on its training task and, if that differs, on its preset's.

    :param policy: The final policy.
    :param config: The run's configuration.
    :param workers: The processes to use. The default is the calling one.
    :return: One result for each task.
    """
    task = Task.from_config(config)
    evaluation_task = Task.from_preset(config).with_evaluation_wrappers(task.env_wrapper)
    evaluate_task = partial(
        evaluate_policy,
        policy,
        episodes=config.final_eval_episodes,
        workers=workers,
        keywords=config.settings.info_keywords,
    )
    result = evaluate_task(task)
    return FinalResults(result, None if evaluation_task == task else evaluate_task(evaluation_task))


def evaluate_policy(
    policy: Policy,
    task: Task,
    episodes: int = EVALUATION_EPISODES,
    seed: int = EVALUATION_SEED,
    deterministic: bool = True,
    workers: EnvWorkerPool | None = None,
    keywords: Sequence[str] = (),
    sequential: bool = False,
    env_fn: EnvFactory | None = None,
) -> EvaluationResult:
    """Run `policy` for some episodes, and return their statistics.

    A custom environment gets one instance per process of `workers`, and a built-in one gets many.

    :param policy: The policy.
    :param task: The task.
    :param episodes: The number of episodes.
    :param seed: Episode i starts from `seed` + i.
    :param deterministic: Whether to use the mean action instead of a sample.
    :param workers: The processes to use. The default is the calling one.
    :param keywords: The `info_keywords` to average.
    :param sequential: Whether to use a single instance, for a policy that keeps its own state.
    :param env_fn: A substitute for `make_evaluation_env`, which creates an instance.
    :return: The means and standard deviations.
    """
    workers = workers or EnvWorkerPool()
    env_fn = env_fn or partial(make_evaluation_env, task, keywords)
    if sequential or task.is_custom:
        batch_size = 1 if sequential else workers.n_processes
        episodes_per_batch = episodes
    else:  # New instances for each batch, because Box2D's state survives a reset.
        batch_size = episodes_per_batch = MAX_CONCURRENT_ENVS
    results: list[Episode] = []
    while n_episodes := min(episodes_per_batch, episodes - len(results)):
        if task.is_custom:
            gc.collect()  # An instance without `close` holds its resources until it is collected.
        with workers.open_envs([env_fn] * min(batch_size, n_episodes)) as envs:
            results += run_episode_batches(
                policy, envs, n_episodes, seed + len(results), deterministic
            )
    return EvaluationResult.from_episodes(results)


def make_evaluation_env(task: Task, keywords: Sequence[str]) -> Env:
    """Create an evaluation instance that reports the `info` values of `keywords`."""
    return wrap_info_metrics(task.make(), keywords)


def run_episode_batches(
    policy: Policy, envs: Sequence[Env], episodes: int, seed: int, deterministic: bool = True
) -> list[Episode]:
    """Run `episodes` episodes on `envs`, one batch after another."""
    results = []
    for first_index in range(0, episodes, len(envs)):
        batch = envs[: episodes - first_index]
        results += run_episodes(policy, batch, seed + first_index, deterministic)
    return results


def run_episodes(
    policy: Policy,
    envs: Sequence[Env],
    seed: int,
    deterministic: bool = True,
    on_observations: Callable[[Array], object] | None = None,
) -> list[Episode]:
    """Run one episode in each environment, with one batched `predict` call per step.

    :param policy: The policy.
    :param envs: The environments.
    :param seed: Environment i is reset with `seed` + i.
    :param deterministic: Whether to use the mean action instead of a sample.
    :param on_observations: Called with the batch of observations after the reset and each step.
    :return: The totals of each episode, in the order of `envs`.
    """
    dispatcher = AsyncStepDispatcher(envs)
    dispatcher.reset_async(seed)
    observations = np.array([env.reset(seed=seed + i)[0] for i, env in enumerate(envs)])
    running_envs = dict(enumerate(envs))
    finished: dict[int, Episode] = {}
    state = None
    if on_observations:
        on_observations(observations)
    while running_envs:
        actions, state = policy.predict(observations, state, deterministic=deterministic)
        dispatcher.step_async(actions, running_envs)
        for i, env in list(running_envs.items()):
            observations[i], _, terminated, truncated, info = env.step(actions[i])
            if terminated or truncated:
                finished[i] = Episode.from_totals(info[TOTALS])
                del running_envs[i]
        if on_observations:
            on_observations(observations)
    return [finished[i] for i in range(len(envs))]
