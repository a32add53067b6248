"""Sub-environments in worker processes. A single-process run is the reference."""

import os
import signal
import subprocess

import psutil
import pytest
from stable_baselines3.common.callbacks import BaseCallback

from mountaincar_ppo import processes
from mountaincar_ppo.envs.baselines import measure_baseline
from mountaincar_ppo.envs.subproc_env import EnvWorkerPool
from mountaincar_ppo.envs.task import Task
from mountaincar_ppo.runs.discovery import create_runs
from mountaincar_ppo.training.pool import LocalPool
from mountaincar_ppo.training.worker import train_run
from tests.helpers import (
    MOUNTAIN_CAR,
    ROOT,
    assert_same_result,
    create_config,
    get_command_line,
    get_nonconforming_env_id,
    has_exited,
    read_scalars,
    wait_until,
)
from tests.interruption import train_until

VEC_ENVS = ("dummy", "subproc")
SETTINGS = {"n_timesteps": 240, "n_envs": 5, "n_steps": 16, "n_epochs": 1, "net_arch": [4]}
SETTINGS |= {"max_episode_steps": 7, "batch_size": 40}


def create_vec_env_config(algo="inhouse", vec_env="subproc", **options):
    update = {"vec_env": vec_env, "final_eval_episodes": 7}
    return create_config(algo, **options, **SETTINGS).model_copy(update=update)


@pytest.mark.parametrize("algo", ["inhouse", "ppo"])
@pytest.mark.parametrize(
    "env",
    [
        MOUNTAIN_CAR,
        get_nonconforming_env_id("GlobalRngEnv"),
        get_nonconforming_env_id("ThermostatEnv"),
    ],
)
def test_subproc_matches_dummy_with_and_without_resume(tmp_path, algo, env):
    configs = [create_vec_env_config(algo, vec_env, env=env, eval_freq=80) for vec_env in VEC_ENVS]
    dummy_run, subproc_run, resumed_run = create_runs(tmp_path, [*configs, configs[1]])
    assert train_run(dummy_run.path) is None
    assert train_run(subproc_run.path, n_cores=3) is None
    train_until(resumed_run, 80, 160, n_cores=3)
    assert train_run(resumed_run.path, n_cores=3) is None
    for run in (subproc_run, resumed_run):
        assert_same_result(dummy_run.path, run.path)
        assert run.summary.score[:3] == pytest.approx(dummy_run.summary.score[:3], rel=1e-5)
        assert run.read_notes() == dummy_run.read_notes()
    assert (
        read_scalars(subproc_run.path)["eval/mean_reward"]
        == read_scalars(dummy_run.path)["eval/mean_reward"]
    )


def test_random_baseline_is_independent_of_process_count():
    task = Task(get_nonconforming_env_id("GlobalRngEnv"), 0, 5)
    with EnvWorkerPool(3) as workers:
        assert measure_baseline(task, 8, workers) == measure_baseline(task, 8)


class SetStateCallback(BaseCallback):
    def _on_step(self):
        assert all("step_info" in info for info in self.locals["infos"])
        self.training_env.env_method("move_to", 2.0)
        assert self.training_env.get_attr("position") == [2.0] * 5
        return True


def test_callback_reaches_every_sub_environment(tmp_path):
    options = {
        "env": get_nonconforming_env_id("MovableEnv"),
        "callback": f"{__name__}.SetStateCallback",
    }
    runs = create_runs(
        tmp_path, [create_vec_env_config("ppo", vec_env, **options) for vec_env in VEC_ENVS]
    )
    assert [train_run(run.path, n_cores=3) for run in runs] == [None, None]
    assert_same_result(*(run.path for run in runs))


@pytest.mark.parametrize(
    ("failure_mode", "expected_cause", "expected_kind"),
    [
        (
            "raise",
            "RuntimeError: the solver did not converge (in FailsInSubprocessEnv.compute_reward)",
            "exception",
        ),
        ("crash", "an environment subprocess died (7)", "infrastructure"),
    ],
)
def test_sub_environment_failure_fails_run_with_cause(
    tmp_path, monkeypatch, failure_mode, expected_cause, expected_kind
):
    config = create_vec_env_config(
        env=get_nonconforming_env_id("FailsInSubprocessEnv"),
        env_kwargs={"failure_mode": failure_mode},
    )
    monkeypatch.setenv("MAIN_PID", str(os.getpid()))
    (run,) = create_runs(tmp_path, [config])
    previous_children = psutil.Process().children()
    assert train_run(run.path, n_cores=3) == expected_cause
    assert run.failure_kind == expected_kind
    assert set(psutil.Process().children()) <= set(previous_children)


@pytest.mark.parametrize("vec_env", VEC_ENVS)
def test_at_most_n_envs_instances_are_open(tmp_path, instance_directory, vec_env):
    config = create_vec_env_config(
        vec_env=vec_env, env=get_nonconforming_env_id("ThreeInstanceEnv")
    )
    (run,) = create_runs(tmp_path, [config.with_settings({"n_envs": 3})])
    assert train_run(run.path, n_cores=8) is None
    assert run.baseline.random.episodes == 7
    assert not list(instance_directory.iterdir())


def test_cores_are_divided_among_concurrent_runs(monkeypatch):
    monkeypatch.setattr(processes, "count_cores", lambda: 8)
    assert [LocalPool().get_cores_per_job(n_runs) for n_runs in (1, 2, 3, 20)] == [8, 4, 2, 1]
    assert LocalPool(2).get_cores_per_job(20) == 4


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGKILL])
def test_stop_signal_closes_sub_environments_in_all_processes(
    tmp_path, instance_directory, stop_signal
):
    arguments = ["--algo", "inhouse", "--env", get_nonconforming_env_id("SlowStepEnv")]
    arguments += ["--hyperparams", "n_envs:2", "n_steps:8", "--vec-env", "subproc", "-f", tmp_path]
    command = subprocess.Popen(get_command_line("train", *arguments), cwd=ROOT)
    wait_until(lambda: list(tmp_path.glob("*/*/*/checkpoint.npz")))
    wait_until(lambda: len(list(instance_directory.iterdir())) >= 2)
    descendants = psutil.Process(command.pid).children(recursive=True)
    command.send_signal(stop_signal)
    command.wait()
    wait_until(lambda: all(map(has_exited, descendants)), 20)
    assert not list(instance_directory.iterdir())


@pytest.mark.parametrize(
    ("eval_freq", "expected"),
    [(None, [300, 500, 800, 1000]), (100, list(range(100, 1001, 100)))],
)
def test_default_evaluation_uses_at_most_one_fifth_of_training_steps(tmp_path, eval_freq, expected):
    """An evaluation is 5 episodes of 10 steps, so one is due every 250 training steps."""
    settings = {"n_timesteps": 1000, "n_steps": 100, "max_episode_steps": 10, "net_arch": [4]}
    (run,) = create_runs(tmp_path, [create_config(eval_freq=eval_freq, **settings)])
    train_run(run.path)
    assert [step for step, _ in read_scalars(run.path)["eval/mean_reward"]] == expected
