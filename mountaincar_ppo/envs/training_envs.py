"""The environments that a run trains on, and their episodes in progress."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.config.values import format_value
from mountaincar_ppo.envs.import_utils import RUN_PLACEHOLDER
from mountaincar_ppo.envs.info_metrics import wrap_info_metrics
from mountaincar_ppo.envs.spaces import RescaleAction
from mountaincar_ppo.envs.subproc_env import EnvWorkerPool
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.numerics.arrays import Array, Arrays
from wrappers import EpisodeReplay
from wrappers.types import Env

EPISODE_SEED_ATTRIBUTE = "_episode_seed"  # an attribute of `IsolateGlobalRng`


@contextmanager
def open_training_envs(
    config: RunConfig,
    output_directory: Path | None = None,
    workers: EnvWorkerPool | None = None,
) -> Iterator[list[EpisodeReplay]]:
    """Create the sub-environments of a run, and close them on exit.

    :param config: The run's configuration.
    :param output_directory: Replaces `{run}`. With None, the wrappers' files are discarded.
    :param workers: The processes to use. The default is the calling one.
    :return: A context manager for the `n_envs` sub-environments.
    """
    env_fns = [
        partial(_make_env, config, index, output_directory)
        for index in range(config.settings.n_envs)
    ]
    full_info = bool(config.settings.callback)
    with (workers or EnvWorkerPool()).open_envs(env_fns, full_info) as envs:
        yield [EpisodeReplay(env) for env in envs]


def _make_env(config: RunConfig, index: int, output_directory: Path | None) -> Env:
    settings = config.settings
    task = Task.from_config(config)
    directory = _create_env_directory(index, output_directory, task)
    env = task.make_training_env(directory, settings.timeout_is_terminal, settings.timeout_bonus)
    env = wrap_info_metrics(env, settings.info_keywords)
    # SB3's policy rescales its actions itself, so that callbacks see the environment's units.
    if settings.rescale_actions and config.algorithm.is_inhouse:
        return RescaleAction(env)
    return env


def _create_env_directory(index: int, output_directory: Path | None, task: Task) -> Path | None:
    """Create a directory per sub-environment, so that wrappers do not overwrite each other."""
    if output_directory and RUN_PLACEHOLDER in format_value(task.env_wrapper):
        if index > 0:
            output_directory = output_directory / f"env_{index}"
        output_directory.mkdir(parents=True, exist_ok=True)
    return output_directory


def record_episodes(envs: Sequence[EpisodeReplay]) -> Arrays:
    """Return the episodes in progress as arrays for a checkpoint."""
    arrays = {}
    starts = []
    for index, env in enumerate(envs):
        start, arrays[f"actions.{index}"] = env.save_episode_so_far()
        starts.append(start)
    arrays["starts"] = np.array(starts)
    if envs[0].has_wrapper_attr(EPISODE_SEED_ATTRIBUTE):
        arrays["seeds"] = np.array([env.get_wrapper_attr(EPISODE_SEED_ATTRIBUTE) for env in envs])
    return arrays


def replay_episodes(envs: Sequence[EpisodeReplay], arrays: Arrays) -> Array:
    """Restore the episodes that `record_episodes` saved, and return the current observations."""
    observations = []
    for index, env in enumerate(envs):
        if "seeds" in arrays:
            seed, n_resets = arrays["seeds"][index].tolist()
            env.set_wrapper_attr(
                EPISODE_SEED_ATTRIBUTE, (seed, n_resets - 1)
            )  # The replay resets once.
        start = str(arrays["starts"][index])
        observations.append(env.replay_episode_so_far(start, arrays[f"actions.{index}"]))
    return np.array(observations)
