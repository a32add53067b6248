"""Each run imports the user's code in a clean process, with one set of instances open."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from mountaincar_ppo import conclude, train
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.planning import plan_training
from mountaincar_ppo.training.worker import train_run
from tests.helpers import ROOT, assert_same_result, read_scalars, run_command, train_in_process
from tests.stateful_envs import ClassCounterEnv

TINY_SETTINGS = {"n_timesteps": 64, "n_steps": 32, "batch_size": 32, "n_epochs": 1, "net_arch": [4]}
SUBPROCESS_OPTIONS = {"env": os.environ | {"PYTHONPATH": str(ROOT)}}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def get_env_id(name):
    return f"tests.stateful_envs:{name}-v0"


def train_tiny(name, algo="inhouse", overrides=None, **options):
    return train(
        algo, env=get_env_id(name), hyperparams=TINY_SETTINGS | (overrides or {}), **options
    )


@pytest.fixture(scope="module")
def reference_runs(tmp_path_factory):
    return train_tiny("PointEnv", seed=[0, 1], log_folder=tmp_path_factory.mktemp("reference"))


@pytest.mark.parametrize("name", ["ScratchFileEnv", "ThreadPoolEnv", "SqliteEnv", "NoCudaEnv"])
def test_env_with_external_state_matches_reference(reference_runs, name):
    paths = train_tiny(name, seed=[0, 1])
    for path, expected in zip(paths, reference_runs, strict=True):
        assert_same_result(path, expected)
        assert Run(path).summary.eval == Run(expected).summary.eval
        assert Run(path).baseline == Run(expected).baseline
    assert len(conclude(paths).tables[0].rows) == 1


def test_sb3_releases_training_instance_before_evaluation():
    (path,) = train_tiny("ScratchFileEnv", "ppo")
    assert Run(path).baseline.random.episodes == Run(path).summary.eval.episodes == 20


@pytest.mark.parametrize("vec_env", ["dummy", "subproc"])
def test_buffered_logs_have_each_step_once(vec_env):
    train_tiny("BufferedLogEnv", overrides={"n_envs": 2}, vec_env=vec_env, final_eval_episodes=2)
    expected, *logs = (Path(f"{name}.log").read_text().split() for name in ("expected", "a", "b"))
    assert len(expected) > 64
    assert [sorted(lines) for lines in logs] == [sorted(expected)] * 2


def test_training_log_of_env_is_copied_before_evaluation_truncates_it():
    (path,) = train_tiny("ConstructorLogEnv")
    assert len((path / "training_outputs/env.log").read_text().split()) == 64


@pytest.mark.filterwarnings("ignore:.*curriculum")
def test_class_state_is_shared_by_all_sub_environments_and_new_for_each_run():
    overrides = {"n_envs": 8, "n_steps": 16, "n_timesteps": 256}
    first, second = (train_tiny("ClassCounterEnv", overrides=overrides)[0] for _ in range(2))
    assert_same_result(first, second)
    ClassCounterEnv.n_episodes = 0

    (in_process,) = create_runs(Path("in_process"), [Run(first).config])
    assert train_run(in_process.path) is None
    assert_same_result(first, in_process.path)


@pytest.mark.parametrize("env_id", ["Pendulum-v1", "logging_wrapper:Pendulum-v1"])
def test_log_that_wrapper_opens_at_import_survives_evaluation(env_id):
    source = """
        import gymnasium as gym
        LOG = open("wrapper.log", "w")

        class Logger(gym.ActionWrapper):
            def action(self, action):
                print("step", file=LOG)
                return action
    """
    Path("logging_wrapper.py").write_text(textwrap.dedent(source))
    settings = TINY_SETTINGS | {"env_wrapper": "logging_wrapper.Logger", "max_episode_steps": 64}
    train("inhouse", env=env_id, hyperparams=settings, final_eval_episodes=1)
    log = Path("wrapper.log").read_text()
    assert set(log.split()) == {"step"}
    assert len(log.split()) >= 64
    run_command("evaluate", "--trust", cwd=".")
    assert Path("wrapper.log").read_text() == log


def test_script_without_main_guard_trains_custom_env_and_wrapper():
    source = f"""
        lazy from operator import mul
        import gymnasium as gym
        from mountaincar_ppo import results, train
        from tests.stateful_envs import PointEnv

        class ScaledEnv(PointEnv):
            def compute_position(self, force):
                return super().compute_position(mul(SCALE, force))

        class Bonus(gym.RewardWrapper):
            def reward(self, reward):
                return reward + 1

        gym.register("Scaled-v0", ScaledEnv, max_episode_steps=8)
        settings = {TINY_SETTINGS} | {{"env_wrapper": "__main__.Bonus"}}
        for seed, SCALE in enumerate([1, 1, 2]):
            train("inhouse", env="Scaled-v0", seed=seed, hyperparams=settings)
        print([row["env_version"] for row in results()])
    """
    Path("script.py").write_text(textwrap.dedent(source))
    process = subprocess.run(
        [sys.executable, "script.py"], capture_output=True, text=True, **SUBPROCESS_OPTIONS
    )
    assert process.stdout == "[1, 1, 2]\n", process.stderr


def test_deferred_evaluations_equal_live_ones(tmp_path):
    """An evaluation takes 5 episodes of 8 steps, which is a fifth of the 200 steps between two."""
    settings = TINY_SETTINGS | {"env": get_env_id("PointEnv"), "n_timesteps": 2000, "n_steps": 200}
    deferred, live = (
        train_in_process(tmp_path, eval_freq=eval_freq, **settings) for eval_freq in (None, 200)
    )
    curve = read_scalars(deferred.path)["eval/mean_reward"]
    assert [step for step, _ in curve] == list(range(200, 2001, 200))
    assert curve == read_scalars(live.path)["eval/mean_reward"]
    assert (deferred.path / "best.npz").read_bytes() == (live.path / "best.npz").read_bytes()


def test_plan_suggests_parallelism_only_where_it_saves_time(monkeypatch):
    monkeypatch.setattr("mountaincar_ppo.training.planning.count_cores", lambda: 2)
    options = {"algo": "ppo", "env": get_env_id("PointEnv"), "seed": range(4)}
    assert "--jobs 2" in plan_training(**options).hints[0]
    assert plan_training(**options, jobs=2).hints == []
    assert plan_training(**options, n_timesteps=1).hints == []


@pytest.mark.usefixtures("in_process")
def test_run_stopped_by_callback_warns_and_is_not_diagnosed():
    source = """
        from stable_baselines3.common.callbacks import BaseCallback

        class MissingReturn(BaseCallback):
            def _on_step(self):
                self.logger.record("custom/step", self.n_calls)
    """
    Path("my_callback.py").write_text(textwrap.dedent(source))
    settings = TINY_SETTINGS | {"callback": "my_callback.MissingReturn", "max_episode_steps": 8}
    with pytest.warns(UserWarning, match="A callback stopped training at step 1 of 64"):
        paths = train("ppo", hyperparams=settings)
    assert conclude(paths).diagnoses == []
