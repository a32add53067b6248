"""Loading a stored run's policy, and evaluating it again on the current environment."""

import math
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from mountaincar_ppo.envs.baselines import create_evaluation_workers, measure_baseline
from mountaincar_ppo.envs.env_checker import EnvChecker
from mountaincar_ppo.envs.observations import is_flat_box
from mountaincar_ppo.envs.policy_evaluation import EvaluationResult, evaluate_final_policy
from mountaincar_ppo.envs.spaces import get_model_spaces
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.errors import InputError
from mountaincar_ppo.numerics.arrays import require_finite
from mountaincar_ppo.policies.adapters import FlatteningPolicy, TrainedPolicy
from mountaincar_ppo.policies.factory import create_policy
from mountaincar_ppo.policies.numpy_policy import has_matching_spaces
from mountaincar_ppo.runs.file_utils import wrap_read_errors
from mountaincar_ppo.runs.run import (
    BEST,
    FINAL,
    Reevaluation,
    Run,
    get_evaluation_task,
    get_snapshot_filename,
)
from mountaincar_ppo.runs.trust import POLICY_CODE_KEYS, require_trust

MAX_LISTED_SNAPSHOTS = 6


def load_policy(
    run_folder: str | PathLike[str],
    best: bool = False,
    seed: int | None = None,
    checkpoint: int | None = None,
    trust: bool = False,
) -> TrainedPolicy:
    """Load a policy from a run directory of any algorithm.

    :param run_folder: The run directory.
    :param best: Load the best model of the periodic evaluations instead of the final one.
    :param seed: The seed for stochastic actions.
    :param checkpoint: Load the snapshot at this step instead of the final model.
    :param trust: Allow importing the classes that the run names for its algorithm and its policy.
    :return: A policy whose `predict` has SB3's signature, and takes single or batched observations
        as the environment returns them.
    :raises InputError: If the model is missing, corrupt or untrusted, or both `best` and
        `checkpoint` are set.
    """
    run = Run(Path(run_folder))
    if best and checkpoint is not None:
        raise InputError(f"best={best} and checkpoint={checkpoint} are mutually exclusive")
    require_trust(run.path, run.config, POLICY_CODE_KEYS, trust, run.config.env)
    name = BEST if best else FINAL
    if checkpoint is not None:
        name = get_snapshot_filename(find_snapshot(run, checkpoint))
    policy: TrainedPolicy = load_run_policy(run, name, seed)
    source_space = get_model_spaces(policy.model).source_space
    if source_space is None or is_flat_box(source_space):
        return policy
    return FlatteningPolicy(policy, source_space)


def list_snapshot_steps(run: Run) -> list[int]:
    """Return the steps of the snapshots of `run`. Raise `InputError` if it has none."""
    if steps := run.list_snapshot_steps():
        return steps
    if run.config.save_freq:
        raise InputError(
            f"{run.path} has no snapshot; the first is at {run.config.save_freq:,} steps"
        )
    raise InputError(f"{run.path} has no snapshots; train with --save-freq N to save them")


def find_snapshot(run: Run, step: int) -> int:
    """Return the step of the first snapshot at `step`, or less than one rollout later.

    Snapshots are saved after an update, so their steps are multiples of the rollout size.
    """
    steps = list_snapshot_steps(run)
    for snapshot_step in steps:
        if step <= snapshot_step < step + run.config.settings.rollout_size:
            return snapshot_step
    by_distance = sorted(steps, key=lambda snapshot_step: abs(snapshot_step - step))
    nearest = ", ".join(map(str, sorted(by_distance[:MAX_LISTED_SNAPSHOTS])))
    raise InputError(f"{run.path} has no snapshot at step {step}; the nearest are at {nearest}")


def load_run_policy(run: Run, name: str = FINAL, seed: int | None = None) -> Any:
    """Load and validate the model file `name` of `run`, as a policy for flattened observations.

    This may import the classes that the run names, so the caller checks `POLICY_CODE_KEYS`.
    """
    config = run.config
    if not (run.finished or (run.path / name).exists()):
        raise InputError(f"{run.path} is unfinished and has no {name}; finish it with --resume")
    model = run.read_arrays(name)
    with wrap_read_errors(run.path / name):
        for key, array in model.items():
            require_finite(array, key)
        observation = np.zeros(get_model_spaces(model).n_observations, np.float32)
        policy = create_policy(model, config, seed)
        policy.predict(observation, deterministic=True)  # Validates shapes.
    return policy


def reevaluate_runs(runs: list[Run]) -> list[Run]:
    """Evaluate the runs again on the current code, with the same episodes for each environment.

    This runs the code that their settings name, so it needs the user's trust.
    """
    checker = EnvChecker()
    get_baseline = cache(measure_baseline)
    finished = [run for run in runs if run.finished]
    n_episodes: dict[str, set[int]] = {run.config.env: set() for run in finished}
    for run in finished:
        n_episodes[run.config.env].add(run.n_eval_episodes)
    replacements = {}
    for run in finished:
        task = Task.from_config(run.config)
        counts = n_episodes[task.env]
        if not (task.is_custom or task.env_kwargs or len(counts) > 1):
            continue
        properties = checker.check(task)
        policy = load_run_policy(run)
        if has_matching_spaces(policy.model, properties.spaces):
            config = run.config.model_copy(update={"final_eval_episodes": max(counts)})
            with create_evaluation_workers(task) as workers:
                result, preset_result = evaluate_final_policy(policy, config, workers)
            evaluation_task = get_evaluation_task(config, properties.wrappers_modify_env)
            update = {"eval": result, "eval_on_preset_task": preset_result}
            baseline = get_baseline(evaluation_task, max(counts))
            summary = run.summary.model_copy(update={**update, "baseline": baseline})
            replacements[run] = Run(run.path, Reevaluation(summary, properties.wrappers_modify_env))
    return [replacements.get(run, run) for run in runs]


def is_different_result(current: EvaluationResult, stored: EvaluationResult) -> bool:
    """Return whether two evaluations on the same episodes differ by more than rounding explains.

    On another CPU, rounding can change an unstable episode, so the tolerance is half a standard
    error.
    """
    tolerance = stored.standard_error / 2
    return not math.isclose(
        current.shaped_return, stored.shaped_return, rel_tol=1e-4, abs_tol=tolerance
    )
