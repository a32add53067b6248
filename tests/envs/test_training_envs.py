"""The sub-environments of a run: their output directories and their replay on resume."""

import pytest

from mountaincar_ppo import resume
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.training.worker import train_run
from tests.envs.helpers import TINY_SETTINGS, parametrize_algorithms
from tests.helpers import (
    SMALL_SETTINGS,
    assert_same_result,
    create_config,
    get_nonconforming_env_id,
)
from tests.interruption import train_until


def create_interrupted_run(log_directory, algo, env_name):
    config = create_config(algo, env=get_nonconforming_env_id(env_name), **TINY_SETTINGS)
    (run,) = create_runs(log_directory, [config])
    train_until(run, checkpoint_step=64, crash_step=96)
    return run


@parametrize_algorithms
@pytest.mark.parametrize("env_name", ["ResetCounterEnv", "LateDriftEnv"])
def test_inexact_resume_adds_run_note(tmp_path, algo, env_name):
    run = create_interrupted_run(tmp_path, algo, env_name)
    assert train_run(run.path) is None
    assert any("resume at step 64 is not exact" in note for note in run.read_notes())


def test_resume_warns_if_it_is_inexact(tmp_path):
    run = create_interrupted_run(tmp_path, "inhouse", "ResetCounterEnv")
    with pytest.warns(UserWarning, match="resume at step 64 is not exact"):
        resume(tmp_path, env=run.config.env)


@parametrize_algorithms
def test_run_with_wrapper_resumes_exactly(tmp_path, algo):
    wrapper = "examples.energy_shaping.EnergyShaping"
    settings = SMALL_SETTINGS | {"n_timesteps": 256, "env_wrapper": wrapper}
    config = create_config(algo, final_eval_episodes=1, **settings)
    uninterrupted, interrupted = create_runs(tmp_path, [config, config])
    train_until(interrupted, checkpoint_step=128, crash_step=192)
    assert [train_run(run.path) for run in (uninterrupted, interrupted)] == [None, None]
    assert_same_result(interrupted.path, uninterrupted.path)


def test_each_sub_environment_and_resume_gets_separate_output_directory(tmp_path):
    config = create_config(
        env=get_nonconforming_env_id("SliderEnv"),
        env_wrapper={"stable_baselines3.common.monitor.Monitor": {"filename": "{run}/monitor.csv"}},
        **TINY_SETTINGS | {"n_timesteps": 96, "n_envs": 2, "n_steps": 24, "batch_size": 48},
    )
    (run,) = create_runs(tmp_path, [config])
    train_until(run, checkpoint_step=48, crash_step=48)
    assert train_run(run.path) is None
    episode_counts = {
        path.parent.relative_to(run.path).as_posix(): len(path.read_text().splitlines()) - 2
        for path in run.path.rglob("monitor.csv")
    }
    assert episode_counts == {".": 2, "env_1": 2, "resumed": 2, "resumed/env_1": 2}
