"""Entry points that run SB3 PPO and the in-house PPO in lockstep."""

import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from mountaincar_ppo.config.algorithms import INHOUSE_PPO, SB3_PPO
from mountaincar_ppo.config.presets import DEFAULT_ENV
from mountaincar_ppo.config.run_config import RunConfig
from mountaincar_ppo.envs.custom_wrappers import iter_wrappers
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.file_tracking import FileTracker
from mountaincar_ppo.envs.global_rng import SeededResets
from mountaincar_ppo.envs.mountain_car import get_task_metadata
from mountaincar_ppo.envs.spaces import RescaleAction
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.envs.training_envs import open_training_envs
from mountaincar_ppo.inhouse.trainer import InhouseTrainer
from mountaincar_ppo.lockstep.comparison import TOLERANCES, LockstepResult, summarize_results
from mountaincar_ppo.lockstep.replay import InhouseReplayer
from mountaincar_ppo.lockstep.sb3_recorder import Sb3Recorder
from mountaincar_ppo.reports.lockstep_results import (
    LOCKSTEP_DIRECTORY,
    StoredLockstepResult,
    get_compared_settings,
)
from mountaincar_ppo.runs.code_version import capture_definitions, compute_trainer_checksums
from mountaincar_ppo.runs.discovery import StrPath, wrap_write_errors
from mountaincar_ppo.runs.provenance import get_installed_versions
from mountaincar_ppo.sb3.trainer import SB3Trainer
from mountaincar_ppo.training.base_configs import load_preset_configs, merge_env_kwargs
from mountaincar_ppo.training.run_configs import plan_runs
from wrappers import EpisodeReplay

MIN_UPDATES = 3
# Covers code that a preset may not use: several environments, and minibatches of unequal size.
STRESS_OVERRIDES = {"n_envs": 3, "n_steps": 128, "batch_size": 100, "n_epochs": 2}
# Computed on import, because a later edit does not change the code that this process runs.
_TRAINER_CHECKSUMS = compute_trainer_checksums(True) | compute_trainer_checksums(False)


def check_lockstep(
    preset: str = "default",
    env: str = DEFAULT_ENV,
    seed: int = 0,
    *,
    hyperparams: Mapping[str, Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    conf_file: StrPath | None = None,
    log_folder: StrPath = "logs",
) -> list[LockstepResult]:
    """Compare SB3 PPO and the in-house PPO at every stage, given the same random numbers.

    :param preset: Name of the preset.
    :param env: Gymnasium environment ID.
    :param seed: Seed of both trainers.
    :param hyperparams: Settings that override the preset.
    :param env_kwargs: Keyword arguments for the environment's constructor.
    :param conf_file: YAML file to read the preset from.
    :param log_folder: The result is stored in its subdirectory `lockstep`, for `compare_runs`.
    :return: Results of two cases: the given settings, and the same with `STRESS_OVERRIDES` and a
        linear learning rate schedule.
    :raises InputError: If the preset, the environment or a setting is invalid, or `log_folder` is
        not writable.
    """
    result_directory = Path(log_folder, LOCKSTEP_DIRECTORY)
    with FileTracker(result_directory) as tracker:  # Planning already imports the user's code.
        tracker.add_package(env)
        configs = _plan_cases(preset, env, seed, hyperparams, env_kwargs, conf_file)
        with wrap_write_errors(result_directory):  # Fail before the comparison, not after it.
            pass
        results = list(map(run_lockstep, configs))
        checksums = _get_custom_checksums(configs[0], tracker) | _TRAINER_CHECKSUMS
    summary = summarize_results(results)
    StoredLockstepResult(
        env=configs[0].env,
        settings=get_compared_settings(configs[0]),
        seed=seed,
        checksums=checksums,
        versions=get_installed_versions(),
        passed=summary.passed,
        message=summary.message,
        stages={stage: (summary.max_differences[stage], TOLERANCES[stage]) for stage in TOLERANCES},
    ).save(Path(log_folder))
    return results


def _plan_cases(
    preset: str,
    env: str,
    seed: int,
    hyperparams: Mapping[str, Any] | None,
    env_kwargs: Mapping[str, Any] | None,
    conf_file: StrPath | None,
) -> list[RunConfig]:
    """Return the configurations of the two cases that `check_lockstep` describes."""
    base_configs = load_preset_configs(env, [preset], [SB3_PPO], conf_file).configs
    overrides = merge_env_kwargs(hyperparams or {}, env_kwargs, base_configs)
    env_checker = EnvChecker()
    (config,) = plan_runs(base_configs, [overrides], [seed], env_checker)
    linear_schedule = config.settings.learning_rate._replace(is_linear=True).serialize()
    stress_overrides = overrides | STRESS_OVERRIDES | {"learning_rate": linear_schedule}
    if Task.from_config(config).is_custom:  # It may not support more than `n_envs` instances.
        stress_overrides["n_envs"] = config.settings.n_envs
    (stress_config,) = plan_runs(base_configs, [stress_overrides], [seed], env_checker)
    return [config, stress_config]


def _get_custom_checksums(config: RunConfig, tracker: FileTracker) -> dict[str, str]:
    """Return the checksums of the user's code and data, under the names that a run records."""
    task = Task.from_config(config)
    if not (task.is_custom or task.env_kwargs):
        return {}
    for value in {**task.spec.kwargs, **task.env_kwargs}.values():
        if isinstance(value, str | Path):  # It may name a file that native code opens.
            tracker.add_file(value)
    definitions = capture_definitions(config)
    checksums = tracker.get_checksums(is_env_file=True)
    return {**checksums, **definitions.env_checksums, **definitions.training_checksums}


def run_lockstep(config: RunConfig) -> LockstepResult:
    """Compare the trainers for at least `MIN_UPDATES` updates, and until an episode can truncate.

    :param config: Configuration of an SB3 PPO run. Its `n_timesteps` is ignored.
    :return: The differences at each stage.
    """
    settings = config.settings
    min_steps_per_env = (settings.max_episode_steps or 0) + 10
    n_updates = max(MIN_UPDATES, math.ceil(min_steps_per_env / settings.n_steps))
    n_timesteps = n_updates * settings.rollout_size
    if settings.learning_rate.is_linear:
        # Overshoot the budget, to check that the schedule stops at 0.
        n_timesteps += settings.rollout_size // 2
    settings = settings.model_copy(update={"n_timesteps": n_timesteps})
    sb3_config = config.model_copy(update={"settings": settings})
    inhouse_config = sb3_config.model_copy(update={"algo": INHOUSE_PPO})

    result = LockstepResult(sb3_config)
    with TemporaryFile() as spool_file, threadpool_limits(1), warnings.catch_warnings():
        # `STRESS_OVERRIDES` deliberately has a `batch_size` that does not divide the rollout.
        warnings.filterwarnings("ignore", "You have specified a mini-batch size")
        with _open_envs(sb3_config) as envs:
            traces = Sb3Recorder(SB3Trainer(sb3_config, envs), spool_file).record_training()
        with _open_envs(inhouse_config) as envs:
            InhouseReplayer(InhouseTrainer(inhouse_config, envs), traces, result).replay_training()
            result.check_condition("seeding", _is_init_seeded(inhouse_config, envs))
    return result


@contextmanager
def _open_envs(config: RunConfig) -> Iterator[list[EpisodeReplay]]:
    """Open the training environments, wrapped to force some terminations if the task allows it."""
    with open_training_envs(config) as envs:
        if Task.from_config(config).is_custom:  # Both trainers must get the same episodes.
            for env in envs:
                wrapper = env.env if isinstance(env.env, RescaleAction) else env
                wrapper.env = SeededResets(wrapper.env)
        if metadata := get_task_metadata(Task.from_config(config)):
            for env in envs:
                *_, innermost_wrapper = iter_wrappers(env)
                innermost_wrapper.env = metadata.wrap_to_force_termination(innermost_wrapper.env)
        yield envs


def _is_init_seeded(config: RunConfig, envs: list[EpisodeReplay]) -> bool:
    """Check that the seed determines the initial weights: the replay bypasses the generator."""
    weights, same_seed_weights, other_seed_weights = (
        InhouseTrainer(config.model_copy(update={"seed": seed}), envs).ppo.policy.parameters
        for seed in (config.seed, config.seed, config.seed + 1)
    )
    is_reproducible = np.array_equal(weights, same_seed_weights)
    return is_reproducible and not np.array_equal(weights, other_seed_weights)
