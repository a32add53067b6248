"""The task is what Gymnasium defines: its time limit, its registered wrappers and its bounds."""

import random

import gymnasium as gym
import numpy as np
import pytest

from mountaincar_ppo import InputError, conclude, evaluate, results, train
from mountaincar_ppo.envs.policy_evaluation import evaluate_policy
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.training.worker import train_run
from tests.envs.helpers import TINY_SETTINGS, ZERO_POLICY
from tests.helpers import (
    SMALL_SETTINGS,
    create_config,
    get_nonconforming_env_id,
    run_command,
    to_hyperparams_args,
    train_in_process,
)

pytestmark = pytest.mark.usefixtures("in_process")


def get_env_id(name):
    return f"tests.stateful_envs:{name}-v0"


def evaluate_function(name, function=lambda _: 0.0, episodes=1):
    (row,) = evaluate(policy=function, env=get_env_id(name), episodes=episodes, log_folder="none")
    return row


def test_episode_without_time_limit_runs_to_its_end():
    row = evaluate_function("LongEpisodeEnv")
    assert (row["raw_return"], row["length"], row["max_episode_steps"]) == (1000, 35_040, None)


def test_endless_episode_fails_and_keeps_trained_model(tmp_path, monkeypatch):
    monkeypatch.setattr("mountaincar_ppo.envs.task.MAX_UNLIMITED_EPISODE_STEPS", 100)
    (run,) = create_runs(
        tmp_path, [create_config(env=get_env_id("LongEpisodeEnv"), **TINY_SETTINGS)]
    )
    assert "within 100 steps" in (cause := train_run(run.path))
    assert "max_episode_steps" in cause
    (row,) = evaluate(run.path, trust=True, hyperparams={"max_episode_steps": 7})
    assert row["length"] == 7


def test_registered_wrappers_are_outside_time_limit():
    row = evaluate_function("RepeatedActionEnv")
    env = gym.make(get_env_id("RepeatedActionEnv"))
    env.reset()
    truncations = [env.step(np.zeros(1, np.float32))[3] for _ in range(12)]
    assert row["length"] == truncations.index(True) + 1 == 12


def test_policy_that_draws_random_numbers_gets_same_episodes():
    expected = evaluate_function("GlobalRngEnv", episodes=3)
    actual = evaluate_function("GlobalRngEnv", lambda _: 0 * random.random() * np.random.rand(), 3)
    assert actual["raw_return"] == expected["raw_return"]


@pytest.mark.parametrize("bound", [1e6, 1e10, float(np.finfo(np.float32).max)])
def test_huge_bounds_are_not_rescaled_and_random_policy_stays_in_unit_range(tmp_path, bound):
    options = {"env": get_env_id("HugeBoundsEnv"), "env_kwargs": {"bound": bound}}
    run = train_in_process(tmp_path, **options, **TINY_SETTINGS)
    unit_bounds_run = train_in_process(tmp_path, env=get_env_id("PointEnv"), **TINY_SETTINGS)
    assert not run.config.settings.rescale_actions
    assert run.baseline.random == unit_bounds_run.baseline.random
    assert run.summary.eval.raw_return > -8 * 3  # An untrained policy stays near its start.
    assert create_config(**options, rescale_actions=True).settings.rescale_actions
    with pytest.raises(InputError, match="add rescale_actions:true"):
        create_config(**options, tanh_mean=True)


def test_footnote_does_not_claim_that_given_time_limit_is_left_out(tmp_path):
    options = {"env": get_env_id("LongEpisodeEnv"), "max_episode_steps": 5, "step_penalty": 1}
    (table,) = conclude([train_in_process(tmp_path, **options, **TINY_SETTINGS)]).tables
    assert table.title.endswith("time limit 5")
    assert "on the task in the title" in table.note


def test_custom_env_is_evaluated_on_one_instance():
    # One step from each of 0.01, 0.02, … 1.00. With 100 instances, all would start at 0.01.
    task = Task(get_nonconforming_env_id("ResetCounterEnv"), 0, 1)
    assert evaluate_policy(ZERO_POLICY, task, 100).raw_return == pytest.approx(-0.505)


def test_env_kwargs_reach_env_and_define_separate_task(tmp_path):
    arguments = ["--env", "Pendulum-v1", "--algo", "inhouse", "-n", 64, "-f", tmp_path]
    arguments += ["--final-eval-episodes", 2, *to_hyperparams_args(SMALL_SETTINGS)]
    output = run_command("train", *arguments, "--env-kwargs", "g:0").stdout
    assert "Pendulum-v1 {g: 0}, time limit" in output
    assert "--trust --render" in output
    (stored_row,) = results(tmp_path)
    (zero_gravity_row,) = evaluate(stored_row["run"], trust=True)
    (default_row,) = evaluate(stored_row["run"], trust=True, hyperparams={"env_kwargs": {}})
    assert zero_gravity_row["raw_return"] == stored_row["raw_return"] != default_row["raw_return"]


def test_train_rejects_unknown_env_kwarg_before_creating_run(tmp_path):
    with pytest.raises(InputError, match="'gravity'"):
        train(hyperparams={"env_kwargs": {"gravity": 1}}, log_folder=tmp_path / "logs")
    assert not (tmp_path / "logs").exists()
