"""Resuming after an interruption, a signal or a failure."""

import errno
import os
import re
import resource
import shutil
import signal
import subprocess

import psutil
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from mountaincar_ppo import InputError, TrainingError, resume, train
from mountaincar_ppo.runs.discovery import create_runs, find_runs
from mountaincar_ppo.runs.run import Run
from mountaincar_ppo.training.worker import train_run
from tests.helpers import (
    MOUNTAIN_CAR,
    ROOT,
    SMALL_SETTINGS,
    assert_same_result,
    contains_file,
    create_config,
    get_command_line,
    get_probe_env_id,
    has_exited,
    read_directory_tree,
    read_scalars,
    run_command,
    to_hyperparams_args,
    wait_until,
)
from tests.interruption import train_until

RESUME_SETTINGS = {
    "n_envs": 2,
    "n_steps": 32,
    "batch_size": 16,
    "net_arch": [8],
    "max_episode_steps": 25,
    "learning_rate": "lin_1e-2",
}


@pytest.mark.parametrize("algo", ["ppo", "inhouse", "trpo", "ppo_lstm"])
@pytest.mark.parametrize(
    ("env", "options"),
    [
        (MOUNTAIN_CAR, {"use_sde": False}),
        ("Pendulum-v1", {"use_sde": True, "sde_sample_freq": -1, "normalize": False}),
    ],
)
def test_resumed_run_equals_uninterrupted_run(tmp_path, algo, env, options):
    lstm_settings = {"lstm_hidden_size": 4} if algo == "ppo_lstm" else {}
    epochs = {"n_critic_updates": 2} if algo == "trpo" else {"n_epochs": 2}
    config = create_config(
        algo,
        env=env,
        n_timesteps=400,
        eval_freq=128,
        **RESUME_SETTINGS | options | lstm_settings | epochs,
    )
    uninterrupted, interrupted = create_runs(tmp_path, [config, config])
    assert train_run(uninterrupted.path) is None
    train_until(interrupted, checkpoint_step=64, crash_step=192)
    train_until(interrupted, checkpoint_step=256, crash_step=320)
    assert train_run(interrupted.path) is None

    assert_same_result(uninterrupted.path, interrupted.path)
    assert (uninterrupted.path / "best.npz").read_bytes() == (
        interrupted.path / "best.npz"
    ).read_bytes()
    assert read_scalars(uninterrupted.path) | {"time/fps": 0} == read_scalars(interrupted.path) | {
        "time/fps": 0
    }
    assert not {"checkpoint.npz", "error.txt"} & {path.name for path in interrupted.path.iterdir()}


def test_box2d_resume_counts_each_step_once(tmp_path):
    pytest.importorskip("Box2D")
    config = create_config(env="BipedalWalker-v3", n_timesteps=256, **RESUME_SETTINGS)
    # Without overrides, it is not also evaluated on the preset's episodes of 1,600 steps.
    config = config.model_copy(update={"overridden_preset_values": {}, "final_eval_episodes": 2})
    (interrupted,) = create_runs(tmp_path, [config])
    train_until(interrupted, checkpoint_step=128, crash_step=192)
    with pytest.warns(UserWarning, match="not exact"):
        resume(tmp_path)
    assert interrupted.read_updates()["step"].tolist() == [64, 128, 192, 256]


@pytest.fixture(scope="module")
def reference_runs(tmp_path_factory):
    """Uninterrupted runs, by algorithm. They are long enough for a signal to arrive in training."""
    directory = tmp_path_factory.mktemp("reference")
    options = {"hyperparams": SMALL_SETTINGS, "final_eval_episodes": 2, "log_folder": directory}
    return {
        "inhouse": train("inhouse", seed=[0, 1], n_timesteps=15_000, **options),
        "ppo": train("ppo", seed=0, n_timesteps=1_500, **options),
    }


def get_train_arguments(reference_paths, log_directory):
    """Return the arguments of train.py that repeat the runs in `reference_paths`."""
    configs = [Run(path).config for path in reference_paths]
    return [
        *("--algo", configs[0].algo, "--seed", *(config.seed for config in configs)),
        *("-n", configs[0].settings.n_timesteps, "--final-eval-episodes", 2),
        *("--jobs", 1, "-f", log_directory, *to_hyperparams_args(SMALL_SETTINGS)),
    ]


@pytest.mark.parametrize(
    ("algo", "signal_number", "trigger_filename"),
    [
        ("inhouse", signal.SIGKILL, "checkpoint.npz"),
        ("inhouse", signal.SIGINT, "checkpoint.npz"),
        ("inhouse", signal.SIGKILL, "episodes.csv"),
        ("ppo", signal.SIGTERM, "checkpoint.npz"),
    ],
)
def test_resume_after_signal_equals_uninterrupted_run(
    tmp_path, reference_runs, algo, signal_number, trigger_filename
):
    arguments = get_command_line("train", *get_train_arguments(reference_runs[algo], tmp_path))
    with subprocess.Popen(
        arguments, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as process:
        wait_until(lambda: contains_file(tmp_path, trigger_filename))
        workers = psutil.Process(process.pid).children()
        # Ctrl-C signals the entire process group.
        send_signal = os.killpg if signal_number == signal.SIGINT else os.kill
        send_signal(process.pid, signal_number)
        stderr = process.communicate(timeout=60)[1]  # Waits until the workers close the pipe.
    assert workers
    wait_until(lambda: all(map(has_exited, workers)))  # A process closes its pipes before it exits.
    if signal_number != signal.SIGKILL:
        assert process.returncode == 128 + signal_number
        assert f"--resume {tmp_path}" in stderr
        assert "Traceback" not in stderr
    assert not any(tmp_path.rglob("summary.json"))

    resume(tmp_path)
    for resumed, expected in zip(find_runs(tmp_path), reference_runs[algo], strict=True):
        assert_same_result(resumed.path, expected)


def test_resume_leaves_finished_run_unchanged(copy_run):
    directory = copy_run("inhouse")
    before = read_directory_tree(directory)
    assert "is finished" in run_command("train", "--resume", directory).stdout
    assert read_directory_tree(directory) == before


def test_resume_rejects_locked_run(tmp_path):
    (run,) = create_runs(tmp_path, [create_config()])
    with run.lock(), pytest.raises(InputError, match="being written by another process"):
        resume(tmp_path)


@pytest.mark.parametrize("name", ["checkpoint.npz", "episodes.csv"])
def test_resume_rejects_corrupt_file_and_keeps_logs(tmp_path, name):
    (interrupted,) = create_runs(tmp_path, [create_config(n_timesteps=400, **RESUME_SETTINGS)])
    train_until(interrupted, checkpoint_step=128, crash_step=192)
    os.truncate(interrupted.path / name, 60)
    original_updates = (interrupted.path / "updates.csv").read_bytes()
    with pytest.raises((InputError, TrainingError), match=name):
        resume(tmp_path)
    assert (interrupted.path / "updates.csv").read_bytes() == original_updates


@pytest.mark.parametrize("source", ["current", "format_1"])
def test_resume_rejects_settings_changed_after_checkpoint(tmp_path, source):
    if source == "current":
        (interrupted,) = create_runs(tmp_path, [create_config(n_timesteps=400, **RESUME_SETTINGS)])
        train_until(interrupted, checkpoint_step=128, crash_step=192)
    else:
        shutil.copytree(ROOT / "tests/fixtures/format_1/inhouse_interrupted", tmp_path / "run")
    (path,) = tmp_path.rglob("config.yml")
    original_config = path.read_text()
    path.write_text(original_config.replace("step_penalty: 0.1", "step_penalty: 0.5"))
    before = read_directory_tree(tmp_path)
    with pytest.raises(InputError, match=r"changed after the checkpoint: step_penalty was 0\.1"):
        resume(tmp_path)
    assert before.items() <= read_directory_tree(tmp_path).items()

    path.write_text(re.sub("numpy: .*", "numpy: 1.0.0", original_config) + "# comment\n")
    with pytest.warns(UserWarning, match=r"numpy 1\.0\.0, now"):
        (directory,) = resume(tmp_path)
    assert "numpy 1.0.0" in (directory / "notes.txt").read_text()


@pytest.mark.parametrize("first_checkpoint", [0, 64])
def test_running_tensorboard_shows_each_episode_once(tmp_path, first_checkpoint):
    (interrupted,) = create_runs(tmp_path, [create_config(n_timesteps=512, **RESUME_SETTINGS)])
    running = EventAccumulator(str(interrupted.path), size_guidance={"tensors": 0})
    for checkpoint, crash in ((first_checkpoint, 192), (0, 128), (256, 384)):
        train_until(interrupted, checkpoint, crash)
        running.Reload()
    assert train_run(interrupted.path) is None
    reopened = EventAccumulator(str(interrupted.path), size_guidance={"tensors": 0})
    for accumulator in (running.Reload(), reopened.Reload()):
        steps = [point.step for point in accumulator.Tensors("episode/length")]
        assert steps == interrupted.read_episodes()["step"].tolist()
        assert len(accumulator.Tensors("settings")) == 1


def test_unsupported_lock_error_suggests_local_disk(tmp_path, monkeypatch):
    def raise_no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    create_runs(tmp_path, [create_config()])
    monkeypatch.setattr("fcntl.flock", raise_no_locks)
    with pytest.raises(InputError, match=r"cannot lock .*\.lock.*local disk"):
        resume(tmp_path)


def test_resume_rejects_symlinked_log(tmp_path):
    (run,) = create_runs(tmp_path, [create_config()])
    (tmp_path / "external.txt").write_text("original")
    (run.path / "episodes.csv").symlink_to(tmp_path / "external.txt")
    assert "symbolic link" in train_run(run.path)
    assert (tmp_path / "external.txt").read_text() == "original"


@pytest.mark.parametrize("algo", ["ppo", "inhouse"])
@pytest.mark.parametrize(
    ("env", "expected_message"),
    [
        ("Raises", "injected step failure"),
        ("NanReward", "NaN or infinity in the environment's rewards"),
        ("NanObservation", "NaN or infinity in the environment's observations"),
    ],
)
def test_failed_run_reports_cause_and_keeps_checkpoint(tmp_path, algo, env, expected_message):
    config = create_config(
        algo, env=get_probe_env_id(env), seed=1, n_timesteps=128, **SMALL_SETTINGS
    )
    (run,) = create_runs(tmp_path, [config])
    assert expected_message in train_run(run.path)
    assert run.status == "failed"
    assert run.read_arrays("checkpoint.npz")["trainer.counters"][0] == 64


@pytest.mark.parametrize(
    ("env", "expected_message"),
    [("Raises", "injected step failure"), ("Dies", r"worker process died \(Killed")],
)
def test_other_runs_finish_after_run_fails(tmp_path, env, expected_message):
    with pytest.raises(TrainingError, match=f"seed1: .*{expected_message}"):
        train(
            "inhouse",
            env=get_probe_env_id(env),
            seed=[1, 2],
            n_timesteps=128,
            hyperparams=SMALL_SETTINGS,
            log_folder=tmp_path,
            final_eval_episodes=2,
            jobs=1,
        )
    failed, finished = find_runs(tmp_path)
    assert failed.status == "failed"
    assert finished.finished
    assert not failed.finished
    assert failed.read_arrays("checkpoint.npz")["trainer.counters"][0] == 64


@pytest.mark.usefixtures("in_process")
@pytest.mark.parametrize("algo", ["ppo", "inhouse"])
def test_divergence_fails_run(tmp_path, algo):
    with pytest.raises(TrainingError, match=r"NaN or infinity in .*learning_rate"):
        train(
            algo,
            n_timesteps=512,
            hyperparams=SMALL_SETTINGS | {"learning_rate": 1e30},
            log_folder=tmp_path,
        )


def test_resume_after_full_disk_equals_uninterrupted_run(tmp_path, reference_runs):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    arguments = get_train_arguments(reference_runs["inhouse"][:1], tmp_path)
    output = run_command("train", *arguments, status=1, preexec_fn=limit_file_size).stdout
    assert "File too large" in output
    assert "--resume" in output
    assert_same_result(*resume(tmp_path), reference_runs["inhouse"][0])
