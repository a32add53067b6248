"""Environments that draw from `random` and `np.random`."""

import random

import numpy as np

from mountaincar_ppo.envs.policy_evaluation import evaluate_policy
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.training.worker import train_run
from tests.envs.helpers import TINY_SETTINGS, ZERO_POLICY, parametrize_algorithms
from tests.helpers import (
    assert_same_result,
    create_config,
    get_nonconforming_env_id,
    train_in_process,
)
from tests.interruption import train_until

ENV_ID = get_nonconforming_env_id("GlobalRngEnv")


@parametrize_algorithms
def test_run_is_reproducible_across_evaluations_and_resume(tmp_path, algo):
    settings = TINY_SETTINGS | {"env": ENV_ID, "n_envs": 2, "n_timesteps": 256}
    uninterrupted = train_in_process(tmp_path, algo, eval_freq=0, **settings)
    random.seed()
    np.random.seed()
    (interrupted,) = create_runs(tmp_path, [create_config(algo, eval_freq=64, **settings)])
    train_until(interrupted, checkpoint_step=128, crash_step=192)
    assert train_run(interrupted.path) is None

    assert_same_result(uninterrupted.path, interrupted.path)
    assert interrupted.summary.eval == uninterrupted.summary.eval
    assert interrupted.read_notes() == []
    distinct_returns = set(uninterrupted.read_episodes()["raw_return"])
    assert len(distinct_returns) == uninterrupted.summary.episodes


def test_evaluation_preserves_caller_rng_state():
    random.seed(1)
    np.random.seed(1)
    evaluate_policy(ZERO_POLICY, Task(ENV_ID, 0, 3), 4)
    assert random.random() == random.Random(1).random()
    assert np.random.rand() == np.random.RandomState(1).rand()
