"""Training on a real Dask scheduler and its workers, all on 127.0.0.1."""

import json
import os
import signal
import socket
import subprocess
import sys
import textwrap
from concurrent.futures import Future, ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from mountaincar_ppo import InputError, TrainingError, resume, train
from mountaincar_ppo.runs.discovery import create_runs, find_runs
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.dask_pool import DaskPool, pack_run, unpack_run
from tests.helpers import (
    EVAL_EPISODES,
    ROOT,
    SMALL_SETTINGS,
    assert_same_result,
    contains_file,
    create_config,
    get_command_line,
    get_probe_env_id,
    read_scalars,
    run_command,
    to_hyperparams_args,
    wait_until,
)
from tests.interruption import train_until

SETTINGS = SMALL_SETTINGS | {"env_wrapper": "examples.energy_shaping.EnergyShaping"}


@pytest.fixture
def cluster(request, tmp_path):
    """Yield the scheduler's address, and each worker's process and temporary directory."""
    n_workers = getattr(request, "param", 2)
    import_path = os.pathsep.join([str(ROOT), str(tmp_path / "modules")])
    processes = []

    def start_process(name, *arguments):
        directory = tmp_path / name
        directory.mkdir()
        environment = os.environ | {"PYTHONPATH": import_path, "TMPDIR": str(directory)}
        loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command_line = [sys.executable, "-m", "dask", *arguments, *loopback]
        processes.append(
            subprocess.Popen(
                command_line, cwd=directory, env=environment, stderr=subprocess.DEVNULL
            )
        )
        return processes[-1], directory

    try:
        scheduler_file = tmp_path / "scheduler.json"
        start_process("scheduler", "scheduler", "--port", "0", "--scheduler-file", scheduler_file)
        wait_until(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
        address = json.loads(scheduler_file.read_text())["address"]
        worker_arguments = "worker", address, "--no-nanny", "--nthreads", "2"
        yield address, [start_process(f"worker_{i}", *worker_arguments) for i in range(n_workers)]
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_cluster_results_equal_local_results_after_worker_is_killed(cluster, tmp_path):
    address, ((killed_worker, worker_directory), _) = cluster
    options = {"algo": "inhouse", "seed": range(2), "n_timesteps": 1000, "hyperparams": SETTINGS}
    options["final_eval_episodes"] = EVAL_EPISODES
    local = train(log_folder=tmp_path / "local", **options)
    with ThreadPoolExecutor(1) as pool:
        remote = pool.submit(train, log_folder=tmp_path / "remote", scheduler=address, **options)
        wait_until(lambda: contains_file(worker_directory, "checkpoint.npz"))
        killed_worker.kill()
        for expected, actual in zip(local, remote.result(timeout=150), strict=True):
            assert_same_result(expected, actual)

    (interrupted,) = create_runs(
        tmp_path / "interrupted", [create_config(seed=0, n_timesteps=1000, **SETTINGS)]
    )
    train_until(interrupted, checkpoint_step=256, crash_step=512)
    resume(interrupted.path, trust=True, scheduler=address)
    assert_same_result(interrupted.path, local[0])
    assert (
        read_scalars(interrupted.path)["episode/raw_return"]
        == read_scalars(local[0])["episode/raw_return"]
    )
    assert not (interrupted.path / "checkpoint.npz").exists()


def test_crash_fails_one_run_and_sigint_fetches_checkpoint(cluster, tmp_path):
    address, workers = cluster
    options = {
        "env": get_probe_env_id("Dies"),
        "n_timesteps": 128,
        "hyperparams": SMALL_SETTINGS,
        "scheduler": address,
    }
    with pytest.raises(TrainingError, match=r"^[^\n]*seed1: its worker process died [^\n]*$"):
        train("inhouse", seed=range(1, 4), log_folder=tmp_path / "crash", **options)
    assert [run.finished for run in find_runs(tmp_path / "crash")] == [False] + [True] * 2

    arguments = (
        "--algo",
        "inhouse",
        "-n",
        10**9,
        *to_hyperparams_args(SMALL_SETTINGS),
        "-f",
        tmp_path / "stop",
    )
    worker_directories = [directory for _, directory in workers]
    with subprocess.Popen(get_command_line("train", *arguments, "--scheduler", address)) as process:
        wait_until(
            lambda: any(
                contains_file(directory, "checkpoint.npz") for directory in worker_directories
            )
        )
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    (stopped,) = find_runs(tmp_path / "stop")
    assert stopped.read_checkpoint()[0]["counters"][0] >= 64
    wait_until(
        lambda: (
            not any(contains_file(directory, "episodes.csv") for directory in worker_directories)
        )
    )
    assert all(worker.poll() is None for worker, _ in workers)


@pytest.mark.parametrize("cluster", [1], indirect=True)  # Both commands use the same worker.
def test_worker_trains_current_code_after_edit(cluster, tmp_path, monkeypatch):
    source = """
        import gymnasium as gym
        from tests.stateful_envs import PointEnv

        class ConstantRewardEnv(PointEnv):
            def step(self, action):
                return super().step(action)[0], {reward}, False, False, {{}}

        gym.register("ConstantReward-v0", ConstantRewardEnv, max_episode_steps=8)
    """
    address, _ = cluster
    (tmp_path / "modules").mkdir()
    monkeypatch.syspath_prepend(tmp_path / "modules")
    for reward in (1.0, 2.0):
        module_source = textwrap.dedent(source).format(reward=reward)
        (tmp_path / "modules/edited_env.py").write_text(module_source)
        (path,) = train(
            "inhouse",
            env="edited_env:ConstantReward-v0",
            n_timesteps=64,
            hyperparams=SMALL_SETTINGS | {"max_episode_steps": 8},
            final_eval_episodes=1,
            log_folder=tmp_path / "logs",
            scheduler=address,
        )
        assert list(Run(path).read_episodes()["raw_return"]) == [8 * reward] * 8
        assert Run(path).summary.eval.raw_return == 8 * reward


def test_pack_run_round_trip_includes_subdirectories(tmp_path):
    remote_run, local_run = Run(tmp_path / "remote"), Run(tmp_path / "local")
    files = {"ckpt/deep/model 1.zip": b"1", "summary.json": b"2", f"{'long' * 30}.csv": b"3"}
    unpack_run(files, remote_run)
    unpack_run(pack_run(remote_run), local_run)
    assert pack_run(local_run) == files
    with pytest.raises(InputError, match="outside the run directory"):
        unpack_run({"../thesis.txt": b""}, local_run)


def test_unreachable_scheduler_is_input_error(tmp_path):
    with socket.socket() as unused_socket:  # bound, but not listening
        unused_socket.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}"
        error = run_command(
            "train", "--scheduler", address, "-f", tmp_path / "logs", status=2
        ).stderr
    assert f"cannot reach a Dask scheduler at {address}" in error
    assert not (tmp_path / "logs").exists()


@pytest.mark.parametrize(("status", "is_canceled"), [("running", False), ("connecting", True)])
def test_job_is_canceled_when_scheduler_disconnects(monkeypatch, status, is_canceled):
    monkeypatch.setattr("distributed.Client", lambda *_, **__: SimpleNamespace(status=status))
    job_result = DaskPool("nowhere")._poll_job(Future(), None, 0)
    assert bool(job_result and job_result.cancel_reason) == is_canceled
