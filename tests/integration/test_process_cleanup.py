"""Signals and crashes end every process of a command."""

import os
import signal
from contextlib import closing, contextmanager, suppress
from multiprocessing.connection import Connection

import psutil
import pytest

from mountaincar_ppo.training.pool import Job, JobResult, LocalPool
from tests.helpers import (
    ROOT,
    SMALL_SETTINGS,
    contains_file,
    get_command_line,
    get_nonconforming_env_id,
    has_exited,
    run_command,
    train_in_process,
    wait_until,
)


@contextmanager
def start_command(script, *arguments):
    """Start a command in a new process group, and kill it on exit if it is still running."""
    process = psutil.Popen(get_command_line(script, *arguments), cwd=ROOT, process_group=0)
    try:
        yield process
    finally:
        with suppress(psutil.NoSuchProcess):
            process.kill()
        process.wait()


def assert_all_exit(processes):
    try:
        wait_until(lambda: all(map(has_exited, processes)), 20)
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_stopping_train_closes_env(tmp_path, stop_signal):
    env_id = get_nonconforming_env_id("SubprocessEnv")
    arguments = ["--algo", "inhouse", "--env", env_id, "-n", 10**9, "-f", tmp_path]
    with start_command("train", *arguments) as command:
        wait_until(lambda: contains_file(tmp_path, "checkpoint.npz"))
        descendants = command.children(recursive=True)
        (simulator,) = (process for process in descendants if process.name() == "sleep")
        worker = simulator.parent()

        os.killpg(command.pid, signal.SIGTSTP)  # Ctrl-Z, then `fg`
        wait_until(lambda: {worker.status(), command.status()} == {psutil.STATUS_STOPPED})
        os.killpg(command.pid, signal.SIGCONT)
        wait_until(lambda: worker.status() != psutil.STATUS_STOPPED)
        os.killpg(command.pid, stop_signal)
        assert_all_exit([command, *descendants])


@pytest.mark.parametrize("vec_env", ["dummy", "subproc"])
def test_sigterm_to_evaluate_ends_simulator_that_close_leaves_running(tmp_path, vec_env):
    env_id = get_nonconforming_env_id("UnclosedSubprocessEnv")
    run = train_in_process(tmp_path / "logs", env=env_id, n_timesteps=64, **SMALL_SETTINGS)
    pid_directory = tmp_path / "pids"
    pid_directory.mkdir()
    arguments = [run.path, "--trust", "--episodes", 10**6, "--vec-env", vec_env]
    arguments += ["--hyperparams", f"env_kwargs:{{pid_directory: '{pid_directory}'}}"]
    n_simulators = os.process_cpu_count() if vec_env == "subproc" else 1
    with start_command("evaluate", *arguments) as command:
        wait_until(lambda: len(list(pid_directory.iterdir())) == n_simulators)
        simulators = [psutil.Process(int(path.name)) for path in pid_directory.iterdir()]
        assert not any(map(has_exited, simulators))
        command.terminate()
        assert_all_exit([command, *simulators])
        assert command.wait() == 128 + signal.SIGTERM


def test_worker_crash_is_detected_while_its_child_holds_pipe(tmp_path):
    env_id = get_nonconforming_env_id("OrphanProcessEnv")
    process = run_command("train", "--algo", "inhouse", "--env", env_id, "-f", tmp_path, status=1)
    assert "died (3)" in process.stdout


def exit_with_status_3(_pipe):
    os._exit(3)


def return_constant(_pipe):
    return 42


def test_windows_broken_pipe_fails_only_crashed_job(monkeypatch):
    original_recv = Connection.recv

    def recv(pipe):
        try:
            return original_recv(pipe)
        except EOFError:
            raise BrokenPipeError(109, "The pipe has been ended") from None

    monkeypatch.setattr(Connection, "recv", recv)
    jobs = [Job(exit_with_status_3), Job(return_constant)]
    results = []
    with closing(LocalPool(1)) as pool:
        pool.run(jobs, lambda _, result: results.append(result))
    assert results == [JobResult(exit_reason="3"), JobResult(42)]
